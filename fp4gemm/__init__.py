"""MXFP4 linear and MoE layers, routed to the best kernel for each GPU and shape."""

import importlib
from types import ModuleType

import fp4gemm.format.pickling  # noqa: F401  (lets torch.load open an MXFP4Tensor)
from fp4gemm.activation import GeGLU, ReLU2, SwiGLU
from fp4gemm.backends.route import Choice
from fp4gemm.estimation.calls import estimate
from fp4gemm.format.rounding import Rounding
from fp4gemm.format.tensor import MXFP4Tensor, quantize
from fp4gemm.ops.public import linear, moe
from fp4gemm.ops.resolving import reload_routes, resolve
from fp4gemm.ops.warming import warm_up
from fp4gemm.problem import LinearProblem, MoeProblem

__all__ = [
    "Choice",
    "GeGLU",
    "LinearProblem",
    "MXFP4Tensor",
    "MoeProblem",
    "ReLU2",
    "Rounding",
    "SwiGLU",
    "estimate",
    "linear",
    "moe",
    "quantize",
    "reload_routes",
    "resolve",
    "warm_up",
]


def __getattr__(name: str) -> ModuleType:
    """`fp4gemm.nn` and `fp4gemm.sim` are imported on first use."""
    if name in ("nn", "sim"):
        return importlib.import_module(f"fp4gemm.{name}")
    raise AttributeError(f"module 'fp4gemm' has no attribute {name!r}")
