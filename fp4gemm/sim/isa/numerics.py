"""Arithmetic that numpy lacks, or does differently from the chip."""

from collections.abc import Callable

import numpy as np

from fp4gemm.sim.isa.operands import F32, I64, U32, U64

_SMALLEST_NORMAL = 2.0**-126

COMPARISONS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "lg": lambda a, b: (a < b) | (a > b),
    "o": lambda a, b: (a == a) & (b == b),
    "u": lambda a, b: (a != a) | (b != b),
    "neq": np.not_equal,
    "nlt": lambda a, b: ~(a < b),
    "nle": lambda a, b: ~(a <= b),
    "ngt": lambda a, b: ~(a > b),
    "nge": lambda a, b: ~(a >= b),
    "nlg": lambda a, b: ~((a < b) | (a > b)),
}


# Integers


def unsigned(x: np.ndarray) -> np.ndarray:
    return x.view(f"u{x.itemsize}")


def bits_of(x: np.ndarray) -> np.ndarray:
    """[...] integers -> [..., bits], lowest first."""
    return np.unpackbits(np.ascontiguousarray(x)[..., None].view(np.uint8), axis=-1, bitorder="little")


def count_ones(x: np.ndarray) -> np.ndarray:
    return bits_of(x).sum(-1, dtype=U32)


def reverse_bits(x: np.ndarray) -> np.ndarray:
    return np.packbits(bits_of(x)[..., ::-1], axis=-1, bitorder="little").view(x.dtype)[..., 0]


def trailing_zeros(x: np.ndarray) -> np.ndarray:
    return np.where(x == 0, -1, bits_of(x).argmax(-1))


def leading_zeros(x: np.ndarray) -> np.ndarray:
    return np.where(x == 0, -1, bits_of(x)[..., ::-1].argmax(-1))


def leading_sign_bits(x: np.ndarray) -> np.ndarray:
    return leading_zeros(np.where(x < 0, ~x, x))


def shift_count(count: np.ndarray, shifted: np.ndarray) -> np.ndarray:
    """The hardware reads only as many bits of a count as the shifted value needs."""
    return (count & 8 * shifted.itemsize - 1).astype(shifted.dtype, copy=False)


def bit_field(x: np.ndarray, first: np.ndarray, width: np.ndarray) -> np.ndarray:
    """Sign-extended when x is signed."""
    spare = (8 * x.itemsize - np.minimum(width, 8 * x.itemsize)).astype(x.dtype)
    return np.where(width == 0, 0, (x >> shift_count(first, x) << spare) >> spare)


def multiply_high(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a.astype(I64 if a.dtype.kind == "i" else U64) * b >> 32


def low_24(x: np.ndarray) -> np.ndarray:
    return x << 8 >> 8


def permute_bytes(high: np.ndarray, low: np.ndarray, selectors: np.ndarray) -> np.ndarray:
    """v_perm_b32: selectors 0-7 pick a byte, 8-11 the sign of a half, 12 gives 0x00 and above it 0xFF."""
    if selectors.min() == selectors.max():
        selectors = selectors[:1, :1]  # nearly always so, and then the choices below cost nothing
    pair = high.astype(U64) << 32 | low
    result = np.zeros((1, 1), U32)
    for position in range(0, 32, 8):
        selector = selectors >> position & 0xFF
        byte = (pair >> 8 * (selector & 7)).astype(U32) & 0xFF
        if (selector > 7).any():
            sign = (pair >> 16 * (selector & 3) + 15).astype(U32) & 1
            byte = np.where(
                selector < 8, byte, np.where(selector < 12, sign, selector > 12) * np.uint32(0xFF)
            )
        result = result | byte << position
    return result


def truth_table(table: int, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    result = np.zeros((1, 1), a.dtype)
    for row in range(8):
        if table >> row & 1:
            result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


# Floats


def to_bf16(x: np.ndarray) -> np.ndarray:
    """float32 -> bf16 bits in uint32, to nearest even."""
    bits = x.view(U32)
    return np.where(x != x, bits >> 16 | 0x40, bits + 0x7FFF + (bits >> 16 & 1) >> 16)


def bf16_halves(words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return (words << 16).view(F32), (words & 0xFFFF0000).view(F32)


def f16_halves(words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return words.astype(np.uint16).view(np.float16), (words >> 16).astype(np.uint16).view(np.float16)


def pack_bf16(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return to_bf16(low) | to_bf16(high) << 16


def pack_f16(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    low, high = (half.astype(np.float16).view(np.uint16).astype(U32) for half in (low, high))
    return low | high << 16


def to_integer(x: np.ndarray, dtype: type[np.integer]) -> np.ndarray:
    """Towards zero, saturating, and NaN gives 0."""
    limits = np.iinfo(dtype)
    return np.clip(np.nan_to_num(x.astype(np.float64)), limits.min, limits.max).astype(dtype)


def fused_multiply_add(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """a * b + c as a float64 that rounds correctly to any narrower type."""
    product = a.astype(np.float64) * b  # exact
    total = product + c
    # Only a sum that looks like a tie can round differently the second time. Move it towards the truth.
    suspect = total.view(U64) & 0x0FFFFFFF == 0
    if suspect.any():
        part = total - product
        error = (product - (total - part)) + (c - part)
        inexact = suspect & (np.abs(error) > 0)
        if inexact.any():
            total = np.where(inexact, np.nextafter(total, np.copysign(np.inf, error)), total)
    return total


def _order_zeros(pick: Callable[..., np.ndarray], signs: np.ufunc) -> Callable[..., np.ndarray]:
    """-0 counts as less than +0, which numpy leaves open."""

    def ordered(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.where(a == b, signs(unsigned(a), unsigned(b)).view(a.dtype), pick(a, b))

    return ordered


max_number = _order_zeros(np.fmax, np.bitwise_and)
min_number = _order_zeros(np.fmin, np.bitwise_or)
max_or_nan = _order_zeros(np.maximum, np.bitwise_and)
min_or_nan = _order_zeros(np.minimum, np.bitwise_or)


def median(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    middle = np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))
    return np.where(middle != middle, np.fmin(np.fmin(a, b), c), middle)


def transcendental(function: Callable[[np.ndarray], np.ndarray]) -> Callable[[np.ndarray], np.ndarray]:
    """Correctly rounded, where the chip promises 1 ulp. Like the chip, it flushes subnormals in and out."""

    def flush(x: np.ndarray) -> np.ndarray:
        return np.where(np.abs(x) < _SMALLEST_NORMAL, x * 0, x)

    return lambda x: flush(function(flush(x).astype(np.float64)).astype(F32))


def float_class(x: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """v_cmp_class: bits 0 and 1 are the NaNs, and bits 2 to 9 run from -inf to +inf."""
    info, size = np.finfo(x.dtype), np.abs(x)
    rank = (size > 0).astype(U32) + (size >= info.smallest_normal) + (size == np.inf)
    quiet = (unsigned(x) >> info.nmant - 1 & 1).astype(U32)
    return classes >> np.where(x != x, quiet, np.where(np.signbit(x), 5 - rank, 6 + rank)) & 1 == 1


def exponent_field(x: np.ndarray) -> np.ndarray:
    return (x.view(U32) >> 23 & 0xFF).view(np.int32)


def division_scale(x: np.ndarray, below: np.ndarray, above: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """v_div_scale_f32: x, one side of above / below, scaled so that Newton's method meets no subnormals.

    The flag says that only one side was scaled, which v_div_fmas_f32 must undo.
    """
    huge_quotient = exponent_field(above) - exponent_field(below) >= 96
    tiny_quotient = np.abs(above.astype(np.float64) / below) < _SMALLEST_NORMAL
    tiny_reciprocal = np.abs(below) > 1 / _SMALLEST_NORMAL
    cases = [  # (condition, power of two, flag)
        (huge_quotient, 64 * (x == below), True),
        (np.abs(below) < _SMALLEST_NORMAL, 64, False),
        (tiny_reciprocal & tiny_quotient, -64 * (x == below), True),
        (tiny_reciprocal, -64, False),
        (tiny_quotient, 64 * (x == above), True),
        (exponent_field(above) <= 23, 64, False),
    ]
    conditions, powers, flags = map(list, zip(*cases, strict=True))
    has_zero = (above == 0) | (below == 0)
    scaled = np.ldexp(x, np.select(conditions, powers, 0).astype(np.int32))
    return np.where(has_zero, np.float32(np.nan), scaled), np.select(conditions, flags, False) & ~has_zero


def division_finish(a: np.ndarray, b: np.ndarray, quotient: np.ndarray, rescale: np.ndarray) -> np.ndarray:
    """v_div_fmas_f32."""
    factor = np.where(exponent_field(quotient) > 127, 2.0**64, 2.0**-64)
    return fused_multiply_add(a, b, quotient) * np.where(rescale, factor, 1)


def division_fixup(quotient: np.ndarray, below: np.ndarray, above: np.ndarray) -> np.ndarray:
    """v_div_fixup_f32: the IEEE result for zeros, infinities, NaNs, overflow and underflow."""
    exact = above / below
    special = ~np.isfinite(exact) | ~np.isfinite(below) | (above == 0)
    special |= exponent_field(above) - exponent_field(below) < -150
    return np.where(special, exact, np.copysign(quotient, exact))
