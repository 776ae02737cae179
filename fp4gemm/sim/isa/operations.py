"""What each plain vector ALU instruction computes in one lane."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fp4gemm.sim.isa import numerics
from fp4gemm.sim.isa.numerics import low_24, shift_count, to_integer, transcendental
from fp4gemm.sim.isa.operands import TYPES, U32, U64
from fp4gemm.sim.waves import LANE

Function = Callable[..., np.ndarray]


class Operation(NamedTuple):
    function: Function
    result: np.dtype  # the function's value is cast to this
    sources: list[np.dtype]


OPERATIONS: dict[str, Operation] = {}  # by mnemonic, without the `v_`


def _define(signature: str, **functions: Function) -> None:
    *sources, _arrow, result = signature.split()
    for name, function in functions.items():
        OPERATIONS[name] = Operation(function, TYPES[result], [TYPES[source] for source in sources])


def _define_for(type_names: str, arity: int, **functions: Function) -> None:
    """The same functions in several types, each taking and giving that type."""
    for each in type_names.split():
        _define(f"{each} " * arity + f"-> {each}", **{f"{name}_{each}": f for name, f in functions.items()})


def _of_three(pick: Function) -> Function:
    return lambda a, b, c: pick(pick(a, b), c)


def _same(a: np.ndarray) -> np.ndarray:
    return a


def _shift_left(count: np.ndarray, a: np.ndarray) -> np.ndarray:
    return a << shift_count(count, a)


def _shift_right(count: np.ndarray, a: np.ndarray) -> np.ndarray:
    return a >> shift_count(count, a)


_LOWER_LANES = (np.uint64(1) << LANE.astype(U64)) - np.uint64(1)

# Bits
_define_for("b32", 1, bfrev=numerics.reverse_bits, ffbl=numerics.trailing_zeros, **{"not": operator.invert})
_define_for(
    "b32", 2, xor=operator.xor, xnor=lambda a, b: ~(a ^ b), **{"and": operator.and_, "or": operator.or_}
)
_define_for("b16 b32", 2, lshlrev=_shift_left, lshrrev=_shift_right)
_define_for("i16 i32", 2, ashrrev=_shift_right)
_define("u64 -> u64", mov_b64=_same)
_define("u32 u64 -> u64", lshlrev_b64=_shift_left, lshrrev_b64=_shift_right)
_define("u32 i64 -> i64", ashrrev_i64=_shift_right)
_define("u32 -> u32", mov_b32=_same, accvgpr_read_b32=_same, accvgpr_write_b32=_same, accvgpr_mov_b32=_same)
_define("u32 -> u32", ffbh_u32=numerics.leading_zeros)
_define("i32 -> i32", ffbh_i32=numerics.leading_sign_bits)
_define_for("u32 i32", 3, bfe=lambda a, first, width: numerics.bit_field(a, first, width & 31))
_define_for(
    "b32",
    3,
    or3=lambda a, b, c: a | b | c,
    and_or=lambda a, b, c: a & b | c,
    lshl_or=lambda a, count, c: a << (count & 31) | c,
    bfi=lambda mask, a, b: mask & a | ~mask & b,
    perm=numerics.permute_bytes,
    alignbit=lambda high, low, count: (high.astype(U64) << 32 | low) >> (count & 31),
    alignbyte=lambda high, low, count: (high.astype(U64) << 32 | low) >> 8 * (count & 3),
)
_define(
    "u32 u32 -> u32",
    bfm_b32=lambda width, first: (1 << (width & 31)) - 1 << (first & 31),
    bcnt_u32_b32=lambda a, b: numerics.count_ones(a) + b,
    mbcnt_lo_u32_b32=lambda mask, b: numerics.count_ones(mask & _LOWER_LANES.astype(U32)) + b,
    mbcnt_hi_u32_b32=lambda mask, b: numerics.count_ones(mask & (_LOWER_LANES >> 32).astype(U32)) + b,
    cvt_pk_u16_u32=lambda low, high: np.minimum(low, 0xFFFF) | np.minimum(high, 0xFFFF) << 16,
)

# Integers
_INTEGERS = "u16 i16 u32 i32"
_define_for(_INTEGERS, 2, add=operator.add, sub=operator.sub, subrev=lambda a, b: b - a)
_define_for(_INTEGERS, 2, min=np.minimum, max=np.maximum, mul_lo=operator.mul)
_define_for(_INTEGERS, 3, min3=_of_three(np.minimum), max3=_of_three(np.maximum), med3=numerics.median)
_define_for("u16 i16", 3, mad=lambda a, b, c: a * b + c, mad_legacy=lambda a, b, c: a * b + c)
_define_for("u32 i32", 2, mul_hi=numerics.multiply_high)
_define_for(
    "u32",
    3,
    add3=lambda a, b, c: a + b + c,
    xad=lambda a, b, c: (a ^ b) + c,
    add_lshl=lambda a, b, count: a + b << (count & 31),
    lshl_add=lambda a, count, c: (a << (count & 31)) + c,
)
_define("u64 u32 u64 -> u64", lshl_add_u64=lambda a, count, c: (a << (count & 7)) + c)
for _sign in "ui":
    _word, _short = f"{_sign}32", f"{_sign}32_{_sign}24"
    _define(
        f"{_word} {_word} -> {_word}",
        **{
            f"mul_{_short}": lambda a, b: low_24(a) * low_24(b),
            f"mul_hi_{_short}": lambda a, b: numerics.multiply_high(low_24(a), low_24(b)),
        },
    )
    _define(
        f"{_word} {_word} {_word} -> {_word}", **{f"mad_{_short}": lambda a, b, c: low_24(a) * low_24(b) + c}
    )
_define("u16 u16 u32 -> u32", mad_u32_u16=lambda a, b, c: a.astype(U32) * b + c)
_define("i16 i16 i32 -> i32", mad_i32_i16=lambda a, b, c: a.astype(np.int32) * b + c)

# Floats
_define_for("f16 f32", 1, floor=np.floor, ceil=np.ceil, trunc=np.trunc, rndne=np.rint)
_define_for("f16 f32 f64", 2, add=operator.add, mul=operator.mul)
_define_for("f16 f32", 2, sub=operator.sub, subrev=lambda a, b: b - a)
_define_for("f16 f32", 2, min=numerics.min_number, max=numerics.max_number)
_define_for(
    "f16 f32",
    3,
    fma=numerics.fused_multiply_add,
    min3=_of_three(numerics.min_number),
    max3=_of_three(numerics.max_number),
    minimum3=_of_three(numerics.min_or_nan),
    maximum3=_of_three(numerics.max_or_nan),
    med3=numerics.median,
)
_define_for(
    "f32",
    3,
    fmac=numerics.fused_multiply_add,  # the destination is the third source
    fmaak=numerics.fused_multiply_add,
    fmamk=numerics.fused_multiply_add,
    div_fixup=numerics.division_fixup,
)
_define_for(
    "f32",
    1,
    exp=transcendental(np.exp2),
    log=transcendental(np.log2),
    rcp=transcendental(np.reciprocal),
    rcp_iflag=transcendental(np.reciprocal),
    sqrt=transcendental(np.sqrt),
    rsq=transcendental(lambda a: 1 / np.sqrt(a)),
    frexp_mant=lambda a: np.frexp(a)[0],
)
_define("f32 i32 -> f32", ldexp_f32=np.ldexp)
_define("f32 -> i32", frexp_exp_i32_f32=lambda a: np.where(np.isfinite(a), np.frexp(a)[1], 0))

# Conversions
for _name in ("f32_u32", "f32_i32", "f32_f16", "f16_f32", "f32_f64", "f64_f32", "f16_u16", "f16_i16"):
    _define(f"{_name[4:]} -> {_name[:3]}", **{f"cvt_{_name}": _same})
for _byte in range(4):
    _define("u32 -> f32", **{f"cvt_f32_ubyte{_byte}": lambda a, shift=8 * _byte: a >> shift & 0xFF})
_define("f32 -> u32", cvt_u32_f32=lambda a: to_integer(a, np.uint32))
_define("f32 -> i32", cvt_i32_f32=lambda a: to_integer(a, np.int32))
_define("u16 -> u32", cvt_f32_bf16=lambda a: a.astype(U32) << 16)
_define("f32 f32 -> u32", cvt_pk_bf16_f32=numerics.pack_bf16, cvt_pk_f16_f32=numerics.pack_f16)
_define("f16 f16 -> u32", pack_b32_f16=numerics.pack_f16)
