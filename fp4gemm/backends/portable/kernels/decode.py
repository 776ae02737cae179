"""Words of eight codes to bf16, two values at a time, in the order in which the GPU's MMA wants them.

Codes i and i + 4 of a word lie 16 bits apart, so they are decoded as a pair. That shuffles each block of 32,
which does not change a product so long as x is shuffled alike. Between them, the four lanes that hold a row
of an MMA's operand take one word each, so the weights never leave their registers.
"""

import triton
import triton.language as tl

_NEGATIVE_ZEROS, _TWO_TO_126 = tl.constexpr(0x80008000), tl.constexpr(0x7E807E80)


@triton.jit
def decode_tile(words: tl.tensor, scales: tl.tensor, mma: tl.constexpr) -> tl.tensor:
    """[R, B * 4] words and [R, B] scales -> [R, B * 32] exact values, in decode order."""
    rows: tl.constexpr = scales.shape[0]
    blocks: tl.constexpr = scales.shape[1]
    # Scale 0 is the subnormal 2^-127. Scale 255 comes out as Inf, which times zero is NaN.
    factors = tl.maximum(scales.to(tl.uint32)[:, :, None] * 0x00800080, 0x00400040)
    factors = _pair_fma(factors, _NEGATIVE_ZEROS, factors, mma)
    words = words.reshape(rows, blocks, 4)
    pairs: tl.tuple = ()
    for index in tl.static_range(4):
        # The product copies a code to bits 6 and 12, and the mask keeps its magnitude from the first copy and
        # its sign from the second. In bf16 that is its value times 2^-126.
        codes = words >> index // 2 * 8 & 0x000F000F << index % 2 * 4
        tiny = codes * (0x1040 >> index % 2 * 4) & 0x81C081C0
        values = _pair_fma(tiny, _TWO_TO_126, _NEGATIVE_ZEROS, mma)
        pairs += (_pair_fma(values, factors, _NEGATIVE_ZEROS, mma),)
    joined = tl.join(tl.join(pairs[0], pairs[2]), tl.join(pairs[1], pairs[3])).reshape(rows, blocks, 4, 4)
    values = tl.join(joined.to(tl.uint16), (joined >> 16).to(tl.uint16)).to(tl.bfloat16, bitcast=True)
    if mma.warpgroups:  # wgmma gives a lane two neighbouring values, where the others give it eight
        values = values.permute(0, 1, 3, 2, 4)
    return values.reshape(rows, blocks * 32)


@triton.jit
def to_decode_order(tile: tl.tensor, mma: tl.constexpr) -> tl.tensor:
    parts = tile.reshape(tile.shape[0], tile.shape[1] // 32, 4, 2, 4)
    return (parts.permute(0, 1, 4, 2, 3) if mma.warpgroups else parts.permute(0, 1, 2, 4, 3)).reshape(
        tile.shape
    )


@triton.jit
def from_decode_order(tile: tl.tensor, mma: tl.constexpr) -> tl.tensor:
    parts = tile.reshape(tile.shape[0], tile.shape[1] // 32, 4, 4, 2)
    return (parts.permute(0, 1, 3, 4, 2) if mma.warpgroups else parts.permute(0, 1, 2, 4, 3)).reshape(
        tile.shape
    )


@triton.jit
def _pair_fma(a: tl.tensor, b: tl.tensor, c: tl.tensor, mma: tl.constexpr) -> tl.tensor:
    """a * b + c on words of two bf16 values, where bf16 holds the result exactly."""
    b, c = tl.cast(b, tl.uint32), tl.cast(c, tl.uint32)
    if mma.packed_bf16:
        result = tl.inline_asm_elementwise(
            "fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.uint32, is_pure=True, pack=1
        )
    else:
        low = tl.fma(_as_fp32(a << 16), _as_fp32(b << 16), _as_fp32(c << 16))
        high = tl.fma(_as_fp32(a & 0xFFFF0000), _as_fp32(b & 0xFFFF0000), _as_fp32(c & 0xFFFF0000))
        result = low.to(tl.uint32, bitcast=True) >> 16 | high.to(tl.uint32, bitcast=True) & 0xFFFF0000
    return result


@triton.jit
def _as_fp32(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)
