"""Reading and writing operands as typed arrays.

A vector operand reads as [waves, 64], a scalar one as [waves, 1] and a constant as [1, 1]; numpy's
broadcasting does the rest.
"""

from collections.abc import Callable

import numpy as np

from fp4gemm.sim.decode import Instruction, Operand
from fp4gemm.sim.errors import UnsupportedInstruction
from fp4gemm.sim.waves import Waves

Reader = Callable[[Waves], np.ndarray]
Writer = Callable[[Waves, np.ndarray], None]

# By the names that mnemonics give them.
TYPES: dict[str, np.dtype] = {
    f"{letter}{bits}": np.dtype(f"{kind}{bits // 8}")
    for letter, kind in zip("buif", "uuif", strict=True)
    for bits in (16, 32, 64)
}
U16, U32, U64, I32, I64, F32 = (TYPES[name] for name in ("u16", "u32", "u64", "i32", "i64", "f32"))

# SDWA's parts of a register: (first bit, bits).
_FIELDS = {
    **{f"BYTE_{byte}": (8 * byte, 8) for byte in range(4)},
    **{f"WORD_{word}": (16 * word, 16) for word in range(2)},
    "DWORD": (0, 32),
}


def bits_reader(operand: Operand, dtype: np.dtype = U32) -> Reader:
    """The operand's raw bits: uint64 for a 64-bit type, otherwise uint32."""
    first, wide = operand.first, dtype.itemsize == 8
    if operand.kind == "constant":
        constant = _constant_bits(operand.value, dtype)
        return lambda waves: constant
    if operand.kind == "scalar":
        if wide:
            return lambda waves: waves.scalars(first, 2).view(U64)
        return lambda waves: waves.scalars(first)
    if operand.kind == "vector":
        if wide:
            return lambda waves: waves.vector(first + 1).astype(U64) << 32 | waves.vector(first)
        if operand.indexable:
            return lambda waves: waves.vector(first + waves.source_index)
        return lambda waves: waves.vector(first)
    raise UnsupportedInstruction("`off` where a value is needed")


def _constant_bits(value: float, dtype: np.dtype) -> np.ndarray:
    container = U64 if dtype.itemsize == 8 else U32
    if isinstance(value, float):
        size = dtype.itemsize if dtype.kind == "f" else container.itemsize
        return np.full((1, 1), value, f"f{size}").view(f"u{size}").astype(container)
    if dtype.itemsize == 8 and 64 < value < 1 << 32:  # a 32-bit literal, not an inline constant
        if dtype.kind == "f":
            value <<= 32
        elif dtype.kind == "i":
            value = (value ^ 1 << 31) - (1 << 31)
    return np.full((1, 1), value % (1 << 8 * container.itemsize), container)


def then(read: Reader, change: Callable[[np.ndarray], np.ndarray]) -> Reader:
    return lambda waves: change(read(waves))


def reader(operand: Operand, dtype: np.dtype = U32, field: str = "DWORD") -> Reader:
    """The operand's value, or one SDWA field of it, with its sign modifiers applied."""
    read = bits_reader(operand, dtype)
    if field != "DWORD":
        first_bit, width = _FIELDS[field]
        if operand.sign_extend:
            read = then(read, lambda x: ((x << 32 - width - first_bit).view(I32) >> 32 - width).view(U32))
        else:
            read = then(read, lambda x: x >> first_bit & (1 << width) - 1)
    if dtype.itemsize == 2:
        read = then(read, lambda x: x.astype(U16))
    sign = 1 << 8 * dtype.itemsize - 1
    if operand.absolute:
        read = then(read, lambda x: x & sign - 1)
    if operand.negate:
        read = then(read, lambda x: x ^ sign)
    return read if dtype.kind == "u" else then(read, lambda x: x.view(dtype))


def source_readers(instruction: Instruction, sources: list[Operand], types: list[np.dtype]) -> list[Reader]:
    """Readers for a vector ALU instruction's sources, honouring its SDWA selections."""
    return [
        reader(operand, dtype, instruction.take(f"src{position}_sel", "DWORD"))
        for position, (operand, dtype) in enumerate(zip(sources, types, strict=True))
    ]


def mask_reader(operand: Operand) -> Reader:
    """A lane mask as bools."""
    if operand.kind == "scalar":
        return lambda waves: waves.mask(operand.first)
    bits = np.unpackbits(_constant_bits(operand.value, U64).view(np.uint8), axis=1, bitorder="little")
    return lambda waves: bits.view(bool)


def as_words(values: np.ndarray) -> np.ndarray:
    """The bits of 16- or 32-bit values as uint32."""
    return values.view(U32) if values.itemsize == 4 else values.view(U16).astype(U32)


def writer(operand: Operand, dtype: np.dtype = U32, field: str = "DWORD", keep_rest: bool = False) -> Writer:
    """Writes values of `dtype` to the active lanes of a vector register, or of one field of it."""
    register = operand.first
    first_bit, width = _FIELDS[field]
    field_bits = (1 << width) - 1 << first_bit

    def write_pair(waves: Waves, values: np.ndarray) -> None:
        bits = values.astype(dtype, copy=False).view(U64)
        waves.set_vector(register, bits.astype(U32))
        waves.set_vector(register + 1, (bits >> 32).astype(U32))

    def write_whole(waves: Waves, values: np.ndarray) -> None:
        waves.set_vector(register, as_words(values.astype(dtype, copy=False)))

    def write_field(waves: Waves, values: np.ndarray) -> None:
        words = as_words(values.astype(dtype, copy=False)) << first_bit & field_bits
        if keep_rest:
            words = words | waves.vector(register) & (field_bits ^ 0xFFFFFFFF)
        waves.set_vector(register, words)

    return write_pair if dtype.itemsize == 8 else write_whole if width == 32 else write_field


def result_writer(instruction: Instruction, dtype: np.dtype) -> Writer:
    """The writer for a vector ALU instruction's result, honouring its SDWA selection."""
    unused = instruction.take("dst_unused", "UNUSED_PAD")
    if unused not in ("UNUSED_PAD", "UNUSED_PRESERVE"):
        raise UnsupportedInstruction(f"unknown modifier dst_unused:{unused}")
    field = instruction.take("dst_sel", "DWORD")
    return writer(instruction.operands[0], dtype, field, keep_rest=unused == "UNUSED_PRESERVE")


def scalar_writer(operand: Operand) -> Writer:
    """Writes [waves, 1] integers, truncated to the operand's one or two registers."""
    container = U64 if operand.count == 2 else U32
    return lambda waves, values: waves.set_scalars(operand.first, values.astype(container).view(U32))
