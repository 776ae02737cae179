"""Vector ALU instructions: how operands, modifiers and results surround the operations."""

import functools
import re
from collections.abc import Callable

import numpy as np

from fp4gemm.sim.decode import VCC, Instruction
from fp4gemm.sim.errors import UnsupportedInstruction
from fp4gemm.sim.isa import numerics
from fp4gemm.sim.isa.cross_lane import data_parallel
from fp4gemm.sim.isa.numerics import COMPARISONS
from fp4gemm.sim.isa.operands import (
    F32,
    I64,
    TYPES,
    U32,
    U64,
    mask_reader,
    reader,
    result_writer,
    source_readers,
    writer,
)
from fp4gemm.sim.isa.operations import OPERATIONS, Operation
from fp4gemm.sim.isa.registry import Step, models, one_of
from fp4gemm.sim.waves import Waves

# These 16-bit instructions write one half of a register and keep the other. The rest clear the top half.
_KEEP_OTHER_HALF = re.compile(r"v_(mad_[ui]16|add_i16|sub_i16|fma_|bitop3_|min3_|max3_|med3_)")
_SATURATING = ("add_", "sub_", "subrev_", "mad_u16", "mad_i16")


def clamped(instruction: Instruction, name: str, operation: Operation) -> Callable[..., np.ndarray]:
    """The operation's function under `clamp`: floats are held to [0, 1], and integers saturate."""
    function, result, _ = operation
    if not instruction.take("clamp"):
        return function
    if result.kind == "f":
        return lambda *values: np.fmin(np.fmax(function(*values), 0), 1)
    if not name.startswith(_SATURATING):
        raise UnsupportedInstruction("unknown modifier clamp")
    limits = np.iinfo(result)
    return lambda *values: np.clip(function(*(each.astype(I64) for each in values)), limits.min, limits.max)


def _apply(instruction: Instruction, name: str, operation: Operation) -> Step:
    destination, *operands = instruction.operands
    if name.startswith("fmac"):
        operands.append(destination)
    function = clamped(instruction, name, operation)

    sixteen_bit = any(dtype.itemsize == 2 for dtype in operation.sources)
    *high_halves, high_result = instruction.take("op_sel", [0]) if sixteen_bit else [0]
    instruction.modifiers |= {f"src{at}_sel": "WORD_1" for at, high in enumerate(high_halves) if high}
    sources = source_readers(instruction, operands, operation.sources)
    if operation.result.itemsize == 2 and _KEEP_OTHER_HALF.match(instruction.mnemonic):
        write = writer(destination, operation.result, f"WORD_{high_result}", keep_rest=True)
    else:
        write = result_writer(instruction, operation.result)
    if "row_mask" in instruction.modifiers:
        return data_parallel(instruction, function, sources, write)
    return lambda waves: write(waves, function(*[read(waves) for read in sources]))


@models(f"v_{one_of(OPERATIONS)}")
def calculate(instruction: Instruction, name: str) -> Step:
    return _apply(instruction, name, OPERATIONS[name])


@models("v_bitop3_(b16|b32)")
def bit_operation(instruction: Instruction, type_name: str) -> Step:
    function, dtype = functools.partial(numerics.truth_table, instruction.take("bitop3")), TYPES[type_name]
    return _apply(instruction, "bitop3", Operation(function, dtype, [dtype] * 3))


@models("v_swap_b32")
def swap(instruction: Instruction) -> Step:
    first, second = (operand.first for operand in instruction.operands)

    def step(waves: Waves) -> None:
        saved = waves.vector(first).copy()
        waves.set_vector(first, waves.vector(second))
        waves.set_vector(second, saved)

    return step


@models("v_cndmask_b32")
def choose(instruction: Instruction) -> Step:
    _, *operands, condition = instruction.operands
    if_clear, if_set = source_readers(instruction, operands, [U32, U32])
    read_mask, write = mask_reader(condition), result_writer(instruction, U32)

    def step(waves: Waves) -> None:
        otherwise = if_clear(waves)
        write(waves, otherwise ^ (otherwise ^ if_set(waves)) * read_mask(waves))  # np.where is much slower

    return step


@models(f"v_cmp_{one_of([*COMPARISONS, 'class'])}_([iuf](?:16|32|64))")
def compare(instruction: Instruction, relation: str, type_name: str) -> Step:
    destination, *operands = instruction.operands
    dtype, function = TYPES[type_name], COMPARISONS.get(relation, numerics.float_class)
    read_a, read_b = source_readers(instruction, operands, [dtype, U32 if relation == "class" else dtype])
    return lambda waves: waves.set_mask(destination.first, function(read_a(waves), read_b(waves)))


@models("v_(add|sub)[cb]?(rev)?_co_u32")
def add_with_carry(instruction: Instruction, name: str, reverse: str | None) -> Step:
    _, carry_out, a, b, *carry_in = instruction.operands
    sources = source_readers(instruction, [a, b], [U32, U32])[:: -1 if reverse else 1]
    sources += [mask_reader(operand) for operand in carry_in]
    combine, write = np.add if name == "add" else np.subtract, result_writer(instruction, U32)

    def step(waves: Waves) -> None:
        exact = functools.reduce(combine, (read(waves).astype(I64) for read in sources))
        write(waves, exact)
        waves.set_mask(carry_out.first, exact >> 32 != 0)

    return step


@models("v_mad_([ui])64_[ui]32")
def multiply_add_wide(instruction: Instruction, sign: str) -> Step:
    destination, carry_out, a, b, c = instruction.operands
    narrow, wide = TYPES[f"{sign}32"], TYPES[f"{sign}64"]
    read_a, read_b, read_c = reader(a, narrow), reader(b, narrow), reader(c, wide)
    write = writer(destination, U64)

    def step(waves: Waves) -> None:
        product, addend = read_a(waves).astype(wide) * read_b(waves), read_c(waves)
        total = product + addend
        # Bit 64 of the exact sum: the carry, or for signed numbers the true sign.
        top_bit = (
            total < addend if sign == "u" else (product >> 1) + (addend >> 1) + (product & addend & 1) < 0
        )
        write(waves, total)
        waves.set_mask(carry_out.first, top_bit)

    return step


@models("v_div_scale_f32")
def division_scale(instruction: Instruction) -> Step:
    destination, flag, *operands = instruction.operands
    sources, write = [reader(operand, F32) for operand in operands], writer(destination, F32)

    def step(waves: Waves) -> None:
        scaled, one_sided = numerics.division_scale(*[read(waves) for read in sources])
        write(waves, scaled)
        waves.set_mask(flag.first, one_sided)

    return step


@models("v_div_fmas_f32")
def division_finish(instruction: Instruction) -> Step:
    read_a, read_b, read_c = (reader(operand, F32) for operand in instruction.operands[1:])
    write = writer(instruction.operands[0], F32)
    return lambda waves: write(
        waves, numerics.division_finish(read_a(waves), read_b(waves), read_c(waves), waves.mask(VCC))
    )


@models("v_nop")
def no_operation(_instruction: Instruction) -> Step:
    return lambda waves: None
