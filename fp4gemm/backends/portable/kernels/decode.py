"""Words of eight codes to bf16, two values at a time, in the order in which the GPU's MMA wants them.

Codes i and i + 4 of a word lie 16 bits apart, so they are decoded as a pair. That shuffles each block of 32,
which does not change a product so long as x is shuffled alike. Between them, the four lanes that hold a row
of an MMA's operand take one word each, so the weights never leave their registers.
"""

import triton
import triton.language as tl

from fp4gemm.backends.portable.kernels.pairs import NEGATIVE_ZEROS, from_pairs, pair_fma

_TWO_TO_126 = tl.constexpr(0x7E807E80)


@triton.jit
def decode_tile(words: tl.tensor, scales: tl.tensor, wgmma: tl.constexpr) -> tl.tensor:
    """[R, B * 4] words and [R, B] scales -> [R, B * 32] exact values, in decode order."""
    rows: tl.constexpr = scales.shape[0]
    blocks: tl.constexpr = scales.shape[1]
    # Scale 0 is the subnormal 2^-127. Scale 255 comes out as Inf, which times zero is NaN.
    factors = tl.maximum(scales.to(tl.uint32)[:, :, None] * 0x00800080, 0x00400040)
    factors = pair_fma(factors, NEGATIVE_ZEROS, factors)
    words = words.reshape(rows, blocks, 4)
    pairs: tl.tuple = ()
    for index in tl.static_range(4):
        # The product copies a code to bits 6 and 12, and the mask keeps its magnitude from the first copy and
        # its sign from the second. In bf16 that is its value times 2^-126.
        codes = words >> index // 2 * 8 & 0x000F000F << index % 2 * 4
        tiny = codes * (0x1040 >> index % 2 * 4) & 0x81C081C0
        values = pair_fma(tiny, _TWO_TO_126, NEGATIVE_ZEROS)
        pairs += (pair_fma(values, factors, NEGATIVE_ZEROS),)
    joined = tl.join(tl.join(pairs[0], pairs[2]), tl.join(pairs[1], pairs[3])).reshape(rows, blocks, 4, 4)
    values = from_pairs(joined)
    if wgmma:  # wgmma gives a lane two neighbouring values, where the others give it eight
        values = values.permute(0, 1, 3, 2, 4)
    return values.reshape(rows, blocks * 32)


@triton.jit
def to_decode_order(tile: tl.tensor, wgmma: tl.constexpr) -> tl.tensor:
    parts = tile.reshape(tile.shape[0], tile.shape[1] // 32, 4, 2, 4)
    return (parts.permute(0, 1, 4, 2, 3) if wgmma else parts.permute(0, 1, 2, 4, 3)).reshape(tile.shape)


@triton.jit
def from_decode_order(tile: tl.tensor, wgmma: tl.constexpr) -> tl.tensor:
    parts = tile.reshape(tile.shape[0], tile.shape[1] // 32, 4, 4, 2)
    return (parts.permute(0, 1, 3, 4, 2) if wgmma else parts.permute(0, 1, 2, 4, 3)).reshape(tile.shape)
