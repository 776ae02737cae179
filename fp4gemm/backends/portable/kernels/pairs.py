"""Arithmetic on 32-bit words of two bf16 values, which NVIDIA's GPUs do in one instruction from sm_80 on."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

# Adding this changes nothing, not even the sign of a zero.
NEGATIVE_ZEROS = tl.constexpr(0x80008000)


@triton.jit
def to_pairs(values: tl.tensor) -> tl.tensor:
    """[..., 2] values -> [...] words."""
    low, high = values.to(tl.uint16, bitcast=True).to(tl.uint32).split()
    return low | high << 16


@triton.jit
def from_pairs(words: tl.tensor, dtype: tl.constexpr = tl.bfloat16) -> tl.tensor:
    return tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16)).to(dtype, bitcast=True)


@triton.jit
def pair_fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """a * b + c. Before sm_80, and on AMD, it is right only where bf16 holds the result exactly."""
    b, c = tl.cast(b, tl.uint32), tl.cast(c, tl.uint32)
    if cuda_capability_geq(8):
        result = tl.inline_asm_elementwise(
            "fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.uint32, is_pure=True, pack=1
        )
    else:
        low = fp32_fma(a << 16, b << 16, c << 16)
        result = low >> 16 | fp32_fma(a & 0xFFFF0000, b & 0xFFFF0000, c & 0xFFFF0000) & 0xFFFF0000
    return result


@triton.jit
def fp32_fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """a * b + c on words that each hold one fp32 value."""
    return tl.fma(_as_fp32(a), _as_fp32(b), _as_fp32(c)).to(tl.uint32, bitcast=True)


@triton.jit
def _as_fp32(bits: tl.tensor) -> tl.tensor:
    return tl.cast(bits, tl.uint32).to(tl.float32, bitcast=True)


@triton.jit
def pair_max(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """NaN is the largest. Like the two below, it needs sm_80."""
    operands = a, tl.cast(b, tl.uint32)
    return tl.inline_asm_elementwise(
        "max.NaN.bf16x2 $0, $1, $2;", "=r,r,r", operands, tl.uint32, is_pure=True, pack=1
    )


@triton.jit
def pair_min(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    operands = a, tl.cast(b, tl.uint32)
    return tl.inline_asm_elementwise(
        "min.bf16x2 $0, $1, $2;", "=r,r,r", operands, tl.uint32, is_pure=True, pack=1
    )


@triton.jit
def pair_abs(a: tl.tensor) -> tl.tensor:
    """A mask would do, but on the integer pipe, which decoding keeps busy."""
    return tl.inline_asm_elementwise("abs.bf16x2 $0, $1;", "=r,r", [a], tl.uint32, is_pure=True, pack=1)
