"""Quantises whole activations once, to plain codes and scales. One program takes one run of blocks."""

import torch
import triton
import triton.language as tl

from fp4gemm.backends.gfx950.kernels.convert import quantize_tile
from fp4gemm.backends.gfx950.kernels.specs import QuantizerSpec
from fp4gemm.format.layouts import Packed, ceil_div
from fp4gemm.format.rounding import BLOCK

RUN_BLOCKS = tl.constexpr(64)


@triton.jit
def quantize_run(
    x: tl.tensor, packed: tl.tuple, run: tl.tensor, blocks: tl.tensor, spec: tl.constexpr
) -> None:
    """x is contiguous and K a multiple of 32, so rows play no part."""
    first = run.to(tl.int64) * RUN_BLOCKS
    block = tl.arange(0, RUN_BLOCKS)[:, None]
    present = block < tl.minimum(blocks - first, RUN_BLOCKS).to(tl.int32)
    codes, scales = quantize_tile(tl.load(x + first * 32 + (block * 32 + tl.arange(0, 32)), present), spec)
    tl.store(
        packed[0] + first * 16 + (block * 16 + tl.arange(0, 16)), tl.where(scales == 255, 0, codes), present
    )
    tl.store(packed[1] + first + block, scales, present)


@triton.jit(do_not_specialize=["blocks"])
def fp4gemm_quantize_blocks(x: tl.tensor, packed: tl.tuple, blocks: tl.int64, spec: tl.constexpr) -> None:
    quantize_run(x, packed, tl.program_id(0), blocks, spec)


def empty_packed(like: torch.Tensor, rows: int, k: int) -> Packed:
    return like.new_empty(rows, k // 2, dtype=torch.uint8), like.new_empty(
        rows, k // BLOCK, dtype=torch.uint8
    )


def quantize_with_triton(x: torch.Tensor, spec: QuantizerSpec) -> Packed:
    packed, blocks = empty_packed(x, *x.shape), x.numel() // BLOCK
    fp4gemm_quantize_blocks[(ceil_div(blocks, RUN_BLOCKS.value),)](x, packed, blocks, spec)
    return packed
