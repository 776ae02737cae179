"""Rounds activations straight to the nearest value, with no codes in between.

It works on 32-bit words. Each holds two bf16 values where the GPU has such arithmetic, and else one of fp32.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from fp4gemm.backends.portable.kernels.pairs import (
    fp32_fma,
    from_pairs,
    pair_abs,
    pair_fma,
    pair_max,
    pair_min,
    to_pairs,
)
from fp4gemm.format.kernels.dequantize import rotate_tile
from fp4gemm.format.mxfp8 import MXFP8_SCALE_OFFSET

_MXFP8_SCALE_OFFSET = tl.constexpr(MXFP8_SCALE_OFFSET)
# The bits of bf16 values, which are also the top half of fp32's.
_SIGN, _EXPONENT, _NAN, _SIX = (tl.constexpr(bits) for bits in (0x8000, 0x7F80, 0x7FC0, 0x40C0))


@triton.jit
def seen_tile(tile: tl.tensor, quantizer: tl.constexpr) -> tl.tensor:
    """`reference.seen_activations`: bf16 if they are quantised, and otherwise in their own dtype."""
    blocks: tl.constexpr = tile.numel // 32
    if quantizer.rotates:
        tile = rotate_tile(tile.to(tl.float32)).to(tile.dtype)
    if quantizer.bits < 16:
        if tile.dtype == tl.bfloat16 and cuda_capability_geq(8):
            values = from_pairs(_round_words(to_pairs(tile.reshape(blocks, 16, 2)), quantizer, True))
        else:
            words = tile.to(tl.float32).to(tl.uint32, bitcast=True).reshape(blocks, 32)
            values = _round_words(words, quantizer, False).to(tl.float32, bitcast=True).to(tl.bfloat16)
        tile = values.reshape(tile.shape)
    return tile


@triton.jit
def _round_words(words: tl.tensor, quantizer: tl.constexpr, paired: tl.constexpr) -> tl.tensor:
    """Each row is a block."""
    # Times a bf16's bits, this fills a word with that value.
    each: tl.constexpr = 0x10001 if paired else 0x10000
    fma: tl.constexpr = pair_fma if paired else fp32_fma
    if paired:
        both = tl.reduce(pair_abs(words), 1, pair_max, keep_dims=True)
        largest = tl.maximum(both << 16, both & 0xFFFF0000)
    else:
        largest = tl.max(words & 0x7FFFFFFF, 1, keep_dims=True)
    top = (largest + quantizer.scale_carry) >> 23
    scale = tl.maximum(top, 2) - 2 if quantizer.bits == 4 else tl.minimum(top + _MXFP8_SCALE_OFFSET, 254)
    scaled = fma(words, _powers(254 - scale, each), _SIGN * each)
    if quantizer.scale_carry == 0:  # Only the floor rule leaves values that would round past 6.
        magnitudes = scaled & (_SIGN - 1) * each if paired else scaled & 0x7FFFFFFF
        scaled = (pair_min if paired else tl.minimum)(magnitudes, _SIX * each) | scaled & _SIGN * each
    if quantizer.ties_away:  # A tie's last bit is clear, so setting it tips ties alone.
        scaled |= each if paired else 1

    # Beside 1.5 * 2^spare times its binade, a value keeps exactly the bits that e2m1 or e4m3 has.
    spare: tl.constexpr = (7 if paired else 23) - (1 if quantizer.bits == 4 else 3)
    ratio: tl.constexpr = ((127 + spare) << 7 | 0x40) * each
    lowest_binade: tl.constexpr = ((127 if quantizer.bits == 4 else 127 - 6) << 7) * each
    binade = (pair_max if paired else tl.maximum)(scaled & _EXPONENT * each, lowest_binade)
    rounded = fma(binade, ratio | _SIGN * each, fma(binade, ratio, scaled))
    return fma(rounded, tl.where(largest < _EXPONENT << 16, _powers(scale, each), _NAN * each), _SIGN * each)


@triton.jit
def _powers(scale: tl.tensor, each: tl.constexpr) -> tl.tensor:
    """Words of 2^(scale - 127), which is subnormal for 0."""
    return tl.maximum(scale * (0x80 * each), 0x40 * each)
