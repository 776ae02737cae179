"""MXFP4 layers for whole models: modules, conversion, checkpoints and parallel styles."""

import importlib
from typing import TYPE_CHECKING, Any

from fp4gemm.nn.adapters import prepare_for_peft
from fp4gemm.nn.conversion import ConversionReport, ConvertedLayer, convert
from fp4gemm.nn.modules import MXFP4Experts, MXFP4Linear
from fp4gemm.nn.warming import warm_up

if TYPE_CHECKING:
    from fp4gemm.integrations.transformers.checkpoints.saving import save
    from fp4gemm.nn.parallel import ColumnParallel, ExpertParallel, RowParallel, TensorParallelExperts

__all__ = [
    "ColumnParallel",
    "ConversionReport",
    "ConvertedLayer",
    "ExpertParallel",
    "Fp4GemmConfig",
    "MXFP4Experts",
    "MXFP4Linear",
    "RowParallel",
    "TensorParallelExperts",
    "convert",
    "load",
    "load_config",
    "prepare_for_peft",
    "save",
    "warm_up",
]
_NEED_TRANSFORMERS = {
    "Fp4GemmConfig": "integrations.transformers.quantizing",
    "load": "integrations.transformers.loading",
    "load_config": "integrations.transformers.loading",
    "save": "integrations.transformers.checkpoints.saving",
}


def __getattr__(name: str) -> Any:
    """Checkpoints need transformers and the styles need torch.distributed, so both load on first use."""
    if name not in __all__:
        raise AttributeError(f"module 'fp4gemm.nn' has no attribute {name!r}")
    module = _NEED_TRANSFORMERS.get(name, "nn.parallel")
    try:
        return getattr(importlib.import_module(f"fp4gemm.{module}"), name)
    except ModuleNotFoundError as error:
        if name in _NEED_TRANSFORMERS:
            error.add_note(f"fp4gemm.nn.{name} needs the models extra: pip install 'fp4gemm[models]'")
        raise
