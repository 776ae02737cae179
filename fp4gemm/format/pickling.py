"""How `torch.save` stores an MXFP4Tensor, so that a default `torch.load` opens it on any device.

Saved files name `restore_tensor` and pass it these arguments: both must stay as they are.
"""

import copyreg
from typing import Any

import torch

from fp4gemm.format.tensor import MXFP4Tensor

FORMAT_VERSION = 1


def restore_tensor(version: int, data: torch.Tensor, scales: torch.Tensor, layout: str) -> MXFP4Tensor:
    """`layout` is "plain", "aiter", or "prepared" for plain bytes that are prepared again on loading."""
    if version != FORMAT_VERSION:
        raise ValueError(
            f"this MXFP4Tensor was saved in format {version}, and this fp4gemm reads format "
            f"{FORMAT_VERSION}; upgrade fp4gemm"
        )
    if layout == "aiter":
        return MXFP4Tensor.from_aiter(data, scales)
    weight = MXFP4Tensor.from_packed(data, scales)
    return weight.prepare() if layout == "prepared" else weight


def _reduce_tensor(weight: MXFP4Tensor) -> tuple[Any, ...]:
    public_aiter = weight.layout == "aiter" and weight.shape[-2] % 16 == weight.shape[-1] % 64 == 0
    if public_aiter and not weight.prepared:
        return restore_tensor, (FORMAT_VERSION, weight.data, weight.scales, "aiter")
    layout = "prepared" if weight.prepared or weight.layout != "plain" else "plain"
    return restore_tensor, (FORMAT_VERSION, *weight.to_packed(), layout)


copyreg.pickle(MXFP4Tensor, _reduce_tensor)
torch.serialization.add_safe_globals([restore_tensor])
