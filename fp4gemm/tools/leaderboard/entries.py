"""From a board's input tuple to one call of the library."""

from typing import Any

import torch

from fp4gemm.format.rounding import Rounding
from fp4gemm.format.tensor import MXFP4Tensor
from fp4gemm.ops.linear import eager_linear
from fp4gemm.ops.moe import eager_moe

BoardInput = tuple[Any, ...]

GEMM_ROUNDING = Rounding(scale="even", ties="even")
# The board's reference rounds ties away from zero in both stages. Ties to even miss its tolerance.
MOE_ROUNDING = Rounding(scale="even", ties="away")


def gemm_entry(data: BoardInput) -> torch.Tensor:
    a, _, _, b_shuffled, b_scales_shuffled = data
    return eager_linear(a, MXFP4Tensor.from_aiter(b_shuffled, b_scales_shuffled), rounding=GEMM_ROUNDING)


def moe_entry(data: BoardInput) -> torch.Tensor:
    # Items 1 to 4 are the same weights and scales, not shuffled.
    gate_up, down, gate_up_scales, down_scales, topk_weights, topk_ids = data[5:11]
    return eager_moe(
        data[0],
        MXFP4Tensor.from_aiter(gate_up, gate_up_scales),
        MXFP4Tensor.from_aiter(down, down_scales),
        topk_weights,
        topk_ids,
        rounding=MOE_ROUNDING,
    )
