"""Quantises whole activations once, or only rotates them. One program takes one run of blocks."""

import torch
import triton
import triton.language as tl

from fp4gemm.backends.gfx950.kernels.convert import quantize_tile
from fp4gemm.backends.gfx950.kernels.specs import QuantizerSpec
from fp4gemm.format.layouts import ceil_div, round_up
from fp4gemm.format.rounding import BLOCK

RUN_BLOCKS = tl.constexpr(64)


@triton.jit
def quantize_run(
    x: tl.tensor,
    packed: tl.tuple,
    run: tl.tensor,
    blocks: tl.tensor,
    spec: tl.constexpr,
    shuffled_k: tl.constexpr,
) -> None:
    """x is contiguous. Its rows, of `shuffled_k` values, matter only to scales in aiter's shuffle."""
    first = run.to(tl.int64) * RUN_BLOCKS
    block = tl.arange(0, RUN_BLOCKS)[:, None]
    present = block < tl.minimum(blocks - first, RUN_BLOCKS).to(tl.int32)
    parts = quantize_tile(tl.load(x + first * 32 + (block * 32 + tl.arange(0, 32)), present), spec)
    width: tl.constexpr = parts[0].shape[1]
    codes = tl.where(parts[1] == 255, 0, parts[0]) if spec.bits < 16 else parts[0]
    tl.store(packed[0] + first * width + (block * width + tl.arange(0, width)), codes, present)
    if shuffled_k:
        columns: tl.constexpr = shuffled_k // 32
        strip_bytes: tl.constexpr = (columns + 7) // 8 * 256
        block += (first % (32 * columns)).to(tl.int32)
        row, column = block // columns, block % columns
        first = first // (32 * columns) * strip_bytes
        block = row // 32 * strip_bytes + column // 8 * 256
        block += column % 4 * 64 + row % 16 * 4 + column // 4 % 2 * 2 + row // 16 % 2
    if spec.bits < 16:
        tl.store(packed[1] + first + block, parts[1], present)


@triton.jit(do_not_specialize=["blocks"])
def fp4gemm_quantize_blocks(
    x: tl.tensor, packed: tl.tuple, blocks: tl.int64, spec: tl.constexpr, shuffled_k: tl.constexpr
) -> None:
    quantize_run(x, packed, tl.program_id(0), blocks, spec, shuffled_k)


def empty_packed(
    like: torch.Tensor, rows: int, k: int, bits: int, shuffled: bool = False
) -> tuple[torch.Tensor, ...]:
    """(codes, scales), or for 16 bits (values,)."""
    if bits == 16:
        return (like.new_empty(rows, k),)
    codes = like.new_empty(rows, k * bits // 8, dtype=torch.uint8)
    return codes, codes.new_empty(
        (round_up(rows, 32), round_up(k // BLOCK, 8)) if shuffled else (rows, k // BLOCK)
    )


def quantize_with_triton(
    x: torch.Tensor, spec: QuantizerSpec, shuffled: bool = False
) -> tuple[torch.Tensor, ...]:
    (rows, k), blocks = x.shape, x.numel() // BLOCK
    packed = empty_packed(x, rows, k, spec.bits, shuffled)
    fp4gemm_quantize_blocks[(ceil_div(blocks, RUN_BLOCKS.value),)](x, packed, blocks, spec, k * shuffled)
    return packed
