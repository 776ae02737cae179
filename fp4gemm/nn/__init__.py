"""MXFP4 layers for whole models: modules, conversion, checkpoints and parallel styles."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from fp4gemm.nn import old_pickles
from fp4gemm.nn.calibration.options import SelfCalibration
from fp4gemm.nn.conversion import ConversionReport, ConvertedLayer
from fp4gemm.nn.modules import MXFP4Experts, MXFP4Linear
from fp4gemm.nn.warming import warm_up

if TYPE_CHECKING:
    from fp4gemm.integrations.converting import convert
    from fp4gemm.integrations.transformers.saving import save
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
    "SelfCalibration",
    "TensorParallelExperts",
    "convert",
    "load",
    "load_config",
    "save",
    "warm_up",
]
_NEED_TRANSFORMERS = {
    "Fp4GemmConfig": "integrations.transformers.quantizing",
    "load": "integrations.transformers.loading",
    "load_config": "integrations.transformers.loading",
    "save": "integrations.transformers.saving",
}
_IMPORTED_LATE = _NEED_TRANSFORMERS | {"convert": "integrations.converting"}
sys.modules.update(dict.fromkeys(old_pickles.OLD_MODULES, old_pickles))


def __getattr__(name: str) -> Any:
    """Checkpoints need transformers and the styles need torch.distributed, so both load on first use."""
    if name not in __all__:
        raise AttributeError(f"module 'fp4gemm.nn' has no attribute {name!r}")
    module = _IMPORTED_LATE.get(name, "nn.parallel")
    try:
        return getattr(importlib.import_module(f"fp4gemm.{module}"), name)
    except ModuleNotFoundError as error:
        if name in _NEED_TRANSFORMERS:
            error.add_note(f"fp4gemm.nn.{name} needs the models extra: pip install 'fp4gemm[models]'")
        raise
