"""Quantised normal weights, drawn at the speed of a copy."""

import torch

from fp4gemm.format.layouts import row_chunks
from fp4gemm.format.rounding import BLOCK, DEFAULT_ROUNDING, Rounding, encode_blocks
from fp4gemm.format.tensor import MXFP4Tensor

_POOL_BLOCKS = 1 << 16


def random_weight(
    shape: tuple[int, ...], deviation: float, random: torch.Generator, rounding: Rounding = DEFAULT_ROUNDING
) -> MXFP4Tensor:
    data = torch.empty(*shape[:-1], shape[-1] // 2, dtype=torch.uint8, device=random.device)
    weight = MXFP4Tensor.from_packed(data, data.new_empty(*shape[:-1], shape[-1] // BLOCK))
    fill_normal(weight.data, weight.scales, deviation, random, rounding)
    return weight


def fill_normal(
    data: torch.Tensor, scales: torch.Tensor, deviation: float, random: torch.Generator, rounding: Rounding
) -> None:
    """Fills plain codes and scales. Blocks are independent, so a large weight picks each from a pool."""
    blocks, device = scales.numel(), random.device
    values = torch.randn(min(blocks, _POOL_BLOCKS), BLOCK, generator=random, device=device)
    pool_codes, pool_scales = encode_blocks(values.mul_(deviation), rounding)
    # A block's codes as one 16-byte item.
    pairs = [
        (target.view(torch.uint8).view(-1).view(dtype), pool.view(-1).view(dtype))
        for target, pool, dtype in ((data, pool_codes, torch.complex128), (scales, pool_scales, torch.uint8))
    ]
    for chunk in row_chunks(blocks, BLOCK, 1 << 25):
        count = chunk.stop - chunk.start
        if blocks > _POOL_BLOCKS:
            picks = torch.randint(_POOL_BLOCKS, (count,), generator=random, device=device)
        else:
            picks = torch.arange(count, device=device)
        for target, pool in pairs:
            torch.index_select(pool, 0, picks, out=target[chunk])
