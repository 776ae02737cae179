"""Quantises whole activations once, or only rotates them. One program takes one run of blocks."""

import torch
import triton
import triton.language as tl

from fp4gemm.backends.common.quantizer_spec import QuantizerSpec
from fp4gemm.backends.gfx950.kernels.convert import quantize_tile
from fp4gemm.backends.gfx950.kernels.loads import scale_offsets, scale_row_bytes
from fp4gemm.format.layouts import ceil_div, round_up
from fp4gemm.format.rounding import BLOCK

RUN_WARPS = 8
RUN_OPTIONS = {"num_warps": RUN_WARPS, "enable_fp_fusion": False}
RUN_BLOCKS = tl.constexpr(16 * RUN_WARPS)


@triton.jit
def quantize_run(
    x: tl.tensor, packed: tl.tuple, run: tl.tensor, blocks: tl.tensor, k: tl.constexpr, spec: tl.constexpr
) -> None:
    """x is contiguous, so its rows of k values matter only to the scales."""
    first = run.to(tl.int64) * RUN_BLOCKS
    block = tl.arange(0, RUN_BLOCKS)[:, None]
    mask = block < tl.minimum(blocks - first, RUN_BLOCKS).to(tl.int32)
    parts = quantize_tile(tl.load(x + first * 32 + (block * 32 + tl.arange(0, 32)), mask), spec)
    width: tl.constexpr = parts[0].shape[1]
    codes = tl.where(parts[1] == 255, 0, parts[0]) if spec.bits < 16 else parts[0]
    tl.store(packed[0] + first * width + (block * width + tl.arange(0, width)), codes, mask)
    if spec.bits < 16:
        # 32 rows have k blocks.
        strip, block = (
            packed[1] + first // k * (32 * scale_row_bytes(k, True)),
            (first % k).to(tl.int32) + block,
        )
        tl.store(strip + scale_offsets(block // (k // 32), block % (k // 32), k), parts[1], mask)


@triton.jit(do_not_specialize=["blocks"])
def fp4gemm_quantize_blocks(
    x: tl.tensor, packed: tl.tuple, blocks: tl.int64, k: tl.constexpr, spec: tl.constexpr
) -> None:
    quantize_run(x, packed, tl.program_id(0), blocks, k, spec)


def empty_packed(like: torch.Tensor, rows: int, k: int, spec: QuantizerSpec) -> tuple[torch.Tensor, ...]:
    """(codes, scales), or for 16 bits (values,)."""
    if spec.bits == 16:
        return (like.new_empty(rows, k),)
    codes = like.new_empty(rows, k * spec.bits // 8, dtype=torch.uint8)
    return codes, codes.new_empty(round_up(rows, 32), round_up(k // BLOCK, 8))


def quantize_with_triton(x: torch.Tensor, spec: QuantizerSpec) -> tuple[torch.Tensor, ...]:
    (rows, k), blocks = x.shape, x.numel() // BLOCK
    packed = empty_packed(x, rows, k, spec)
    fp4gemm_quantize_blocks[(ceil_div(blocks, RUN_BLOCKS.value),)](x, packed, blocks, k, spec, **RUN_OPTIONS)
    return packed
