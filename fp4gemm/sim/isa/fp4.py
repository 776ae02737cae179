"""The hardware's conversions to and from FP4 (e2m1). They use only the exponent field of their scale."""

import numpy as np

from fp4gemm.sim.decode import Instruction
from fp4gemm.sim.errors import UnsupportedInstruction
from fp4gemm.sim.isa import numerics
from fp4gemm.sim.isa.operands import F32, U32, reader, writer
from fp4gemm.sim.isa.registry import Step, models
from fp4gemm.sim.waves import Waves

_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], F32)
FP4_VALUES = np.concatenate([_MAGNITUDES, -_MAGNITUDES])
SCALE_VALUES = np.append(2.0 ** np.arange(-127, 128), np.nan)  # of each e8m0 byte


def _code_table() -> np.ndarray:
    """A float32's code, by its sign, exponent, top two mantissa bits, and whether any other is set."""
    keys = np.arange(1 << 12, dtype=U32)
    with np.errstate(invalid="ignore"):
        size = np.abs((keys << 20).view(F32))
        codes = keys >> 11 << 3
        for below, midpoint in enumerate((_MAGNITUDES[:-1] + _MAGNITUDES[1:]) / 2):
            codes += ~(size < midpoint) if below % 2 else ~(size <= midpoint)  # ties go to the even code
    return codes


_CODES = _code_table()
_INVERSE_SCALES = (1 / SCALE_VALUES).astype(F32)


def _encode(values: np.ndarray, inverse_scale: np.ndarray) -> np.ndarray:
    # The product is exact unless it is far too small or too large to matter. The sign is kept even for a NaN.
    bits = np.copysign(values * inverse_scale, values).view(U32)
    return _CODES.take(bits >> 20 | (bits & 0xFFFFF != 0))


@models("v_cvt_scalef32_pk_fp4_(f32|bf16|f16)")
def to_fp4(instruction: Instruction, type_name: str) -> Step:
    """Two values divided by the scale, to nearest even and saturating, into one byte of the destination."""
    destination, *operands, scale = instruction.operands
    *unused, low_bit, high_bit = instruction.take("op_sel", [0] * 4)
    if any(unused) or (type_name != "f32" and isinstance(operands[0].value, float)):
        raise UnsupportedInstruction("op_sel on a source, or an inline constant as a packed pair")
    write = writer(destination, U32, f"BYTE_{low_bit + 2 * high_bit}", keep_rest=True)
    read_scale, sources = (
        reader(scale, F32),
        [reader(each, F32 if type_name == "f32" else U32) for each in operands],
    )
    split = {"bf16": numerics.bf16_halves, "f16": numerics.f16_halves}.get(type_name)

    def step(waves: Waves) -> None:
        low, high = split(sources[0](waves)) if split else (read(waves) for read in sources)
        inverse = _INVERSE_SCALES.take(numerics.exponent_field(read_scale(waves)))
        write(waves, _encode(low, inverse) | _encode(high, inverse) << 4)

    return step


def _decoded_table(type_name: str) -> np.ndarray:
    """The bits of every code under every scale, indexed by 16 * scale byte + code."""
    with np.errstate(over="ignore"):
        values = (SCALE_VALUES[:, None] * FP4_VALUES).astype(F32).ravel()
        if type_name == "f16":
            return values.astype(np.float16).view(np.uint16).astype(U32)
    return numerics.to_bf16(values) if type_name == "bf16" else values.view(U32)


_DECODED = {type_name: _decoded_table(type_name) for type_name in ("f32", "bf16", "f16")}


@models("v_cvt_scalef32_pk_(f32|bf16|f16)_fp4")
def from_fp4(instruction: Instruction, type_name: str) -> Step:
    """One byte of the source, times the scale, as two values."""
    destination, source, scale = instruction.operands
    low_bit, high_bit, *unused = instruction.take("op_sel", [0] * 3)
    if any(unused):
        raise UnsupportedInstruction("op_sel on the destination")
    read_byte, read_scale = reader(source, U32, f"BYTE_{low_bit + 2 * high_bit}"), reader(scale)
    table = _DECODED[type_name]

    def step(waves: Waves) -> None:
        byte, row = read_byte(waves), read_scale(waves) >> 19 & 0xFF0
        low, high = table.take(row | byte & 15), table.take(row | byte >> 4)
        if type_name == "f32":
            waves.set_vector(destination.first, low)
            waves.set_vector(destination.first + 1, high)
        else:
            waves.set_vector(destination.first, low | high << 16)

    return step
