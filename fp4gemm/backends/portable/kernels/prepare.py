"""Rounds activations once, and stores the 16-bit values that a GEMM multiplies. A program takes one run."""

import torch
import triton
import triton.language as tl

from fp4gemm.backends.gfx950.kernels.specs import QuantizerSpec
from fp4gemm.backends.portable.chips import MmaSpec
from fp4gemm.backends.portable.kernels.decode import to_decode_order
from fp4gemm.format.kernels.dequantize import rotate_tile
from fp4gemm.format.layouts import ceil_div
from fp4gemm.format.mxfp8 import MXFP8_SCALE_OFFSET

RUN = tl.constexpr(1024)
_MXFP8_SCALE_OFFSET = tl.constexpr(MXFP8_SCALE_OFFSET)


@triton.jit
def seen_tile(tile: tl.tensor, quantizer: tl.constexpr) -> tl.tensor:
    """`reference.seen_activations`: bf16 if they are quantised, and otherwise in their own dtype."""
    if quantizer.rotates:
        tile = rotate_tile(tile.to(tl.float32)).to(tile.dtype)
    if quantizer.bits < 16:
        tile = _round_blocks(
            tile.to(tl.float32).reshape(tile.shape[0], tile.shape[1] // 32, 32), quantizer
        ).reshape(tile.shape)
    return tile


@triton.jit
def _round_blocks(values: tl.tensor, quantizer: tl.constexpr) -> tl.tensor:
    """Straight to the nearest value, with no codes in between."""
    largest = tl.max(_bits(values) & 0x7FFFFFFF, 2, keep_dims=True)
    top = (largest + quantizer.scale_carry) >> 23
    scale = tl.maximum(top - 2, 0) if quantizer.bits == 4 else tl.minimum(top + _MXFP8_SCALE_OFFSET, 254)
    scaled = values * _power(254 - scale)
    if quantizer.ties_away:  # A tie's last bit is clear, so setting it tips ties alone.
        scaled = (_bits(scaled) | 1).to(tl.float32, bitcast=True)
    # Beside this many times its binade, a value keeps exactly the bits that e2m1 or e4m3 has.
    ratio: tl.constexpr = 1.5 * 2.0 ** (22 if quantizer.bits == 4 else 20)
    lowest_binade: tl.constexpr = 1.0 if quantizer.bits == 4 else 2.0**-6
    binade = tl.maximum((_bits(scaled) & 0x7F800000).to(tl.float32, bitcast=True), lowest_binade)
    rounded = tl.fma(binade, -ratio, tl.fma(binade, ratio, scaled))
    if quantizer.scale_carry == 0:  # Only the floor rule leaves values that round past 6.
        rounded = tl.clamp(rounded, -6.0, 6.0)
    return (rounded * tl.where(largest < 0x7F800000, _power(scale), float("nan"))).to(tl.bfloat16)


@triton.jit
def _bits(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def _power(scale: tl.tensor) -> tl.tensor:
    """2^(scale - 127), which is subnormal for 0."""
    return tl.maximum(scale << 23, 1 << 22).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["blocks"])
def fp4gemm_prepare_tokens(
    x: tl.tensor, out: tl.tensor, blocks: tl.int64, quantizer: tl.constexpr, mma: tl.constexpr
) -> None:
    block = tl.program_id(0).to(tl.int64) * (RUN // 32) + tl.arange(0, RUN // 32)[:, None]
    offsets = block * 32 + tl.arange(0, 32)
    values = seen_tile(tl.load(x + offsets, block < blocks), quantizer)
    tl.store(out + offsets, values if mma is None else to_decode_order(values, mma), block < blocks)


def empty_tokens(x: torch.Tensor, rows: int, k: int, quantizer: QuantizerSpec) -> torch.Tensor:
    return x.new_empty(rows, k, dtype=torch.bfloat16 if quantizer.bits < 16 else x.dtype)


def prepare_tokens(x: torch.Tensor, quantizer: QuantizerSpec, mma: MmaSpec | None) -> torch.Tensor:
    """In the decode order of that MMA, or with None in x's own."""
    out = empty_tokens(x, len(x), x.shape[1], quantizer)
    grid = (ceil_div(x.numel(), RUN.value),)
    fp4gemm_prepare_tokens[grid](x, out, x.numel() // 32, quantizer, mma, enable_fp_fusion=False)
    return out
