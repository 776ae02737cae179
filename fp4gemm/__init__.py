"""MXFP4 linear and MoE layers, routed to the best kernel for each GPU and shape."""

import importlib
from typing import TYPE_CHECKING, Any

import fp4gemm.format.pickling  # noqa: F401  (lets torch.load open an MXFP4Tensor)
from fp4gemm.activation import GeGLU, ReLU2, SiTU, SwiGLU
from fp4gemm.backends.route import Choice
from fp4gemm.format.rounding import Rounding
from fp4gemm.format.tensor import MXFP4Tensor, quantize
from fp4gemm.ops.public import linear, moe
from fp4gemm.ops.resolving import reload_routes, resolve
from fp4gemm.ops.warming import warm_up
from fp4gemm.problem import LinearProblem, MoeProblem

if TYPE_CHECKING:
    from fp4gemm.tools.estimate.calls import estimate

__all__ = [
    "Choice",
    "GeGLU",
    "LinearProblem",
    "MXFP4Tensor",
    "MoeProblem",
    "ReLU2",
    "Rounding",
    "SiTU",
    "SwiGLU",
    "estimate",
    "linear",
    "moe",
    "quantize",
    "reload_routes",
    "resolve",
    "warm_up",
]


def __getattr__(name: str) -> Any:
    """`nn`, `sim` and `estimate` are imported on first use, so that serving loads no tooling."""
    if name in ("nn", "sim"):
        return importlib.import_module(f"fp4gemm.{name}")
    if name == "estimate":
        return importlib.import_module("fp4gemm.tools.estimate.calls").estimate
    raise AttributeError(f"module 'fp4gemm' has no attribute {name!r}")
