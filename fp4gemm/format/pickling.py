"""How `torch.save` stores an MXFP4Tensor, so that a default `torch.load` opens it on any device.

Saved files name `restore_tensor` and pass it these arguments: both must stay as they are.
"""

import copyreg
from typing import Any

import torch

from fp4gemm.format.layer_weight import restore_weight
from fp4gemm.format.tensor import MXFP4Tensor

FORMAT_VERSIONS = (1, 2)


def restore_tensor(version: int, data: torch.Tensor, scales: torch.Tensor, form: Any) -> MXFP4Tensor:
    """`form` is a layout in format 1, and (layout, rotation) in format 2.

    The layout is "plain", "aiter", or "prepared" for plain bytes that are prepared again on loading.
    """
    if version not in FORMAT_VERSIONS:
        raise ValueError(
            f"this MXFP4Tensor was saved in format {version}, and this fp4gemm reads formats up to "
            f"{FORMAT_VERSIONS[-1]}; upgrade fp4gemm"
        )
    layout, rotation = (form, None) if version == 1 else form
    if layout == "aiter":
        return MXFP4Tensor.from_aiter(data, scales, rotation=rotation)
    weight = MXFP4Tensor.from_packed(data, scales, rotation=rotation)
    return weight.prepare() if layout == "prepared" else weight


def _reduce_tensor(weight: MXFP4Tensor) -> tuple[Any, ...]:
    public_aiter = weight.layout == "aiter" and weight.shape[-2] % 16 == weight.shape[-1] % 64 == 0
    if public_aiter and not weight.prepared:
        stored, layout = (weight.data, weight.scales), "aiter"
    else:
        stored = weight.to_packed()
        layout = "prepared" if weight.prepared or weight.layout != "plain" else "plain"
    return restore_tensor, (2, *stored, (layout, weight.rotation))


copyreg.pickle(MXFP4Tensor, _reduce_tensor)
torch.serialization.add_safe_globals([restore_tensor, restore_weight])
