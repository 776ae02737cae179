"""MXFP4 layers for whole models: modules, conversion, checkpoints and parallel styles."""

import importlib
from typing import TYPE_CHECKING, Any

from fp4gemm.nn.conversion import ConversionReport, ConvertedLayer, convert
from fp4gemm.nn.modules import MXFP4Experts, MXFP4Linear
from fp4gemm.nn.warming import warm_up

if TYPE_CHECKING:
    from fp4gemm.nn.checkpoints.loading import load
    from fp4gemm.nn.checkpoints.saving import save
    from fp4gemm.nn.parallel import ColumnParallel, ExpertParallel, RowParallel, TensorParallelExperts

__all__ = [
    "ColumnParallel",
    "ConversionReport",
    "ConvertedLayer",
    "ExpertParallel",
    "MXFP4Experts",
    "MXFP4Linear",
    "RowParallel",
    "TensorParallelExperts",
    "convert",
    "load",
    "save",
    "warm_up",
]


def __getattr__(name: str) -> Any:
    """Checkpoints need transformers and the styles need torch.distributed, so both load on first use."""
    if name not in __all__:
        raise AttributeError(f"module 'fp4gemm.nn' has no attribute {name!r}")
    module = {"load": "checkpoints.loading", "save": "checkpoints.saving"}.get(name, "parallel")
    try:
        return getattr(importlib.import_module(f"fp4gemm.nn.{module}"), name)
    except ModuleNotFoundError as error:
        if module != "parallel":
            error.add_note(f"fp4gemm.nn.{name} needs the models extra: pip install 'fp4gemm[models]'")
        raise
