"""Packed instructions, which work on both halves of a register or a register pair."""

from dataclasses import replace

import numpy as np

from fp4gemm.sim.decode import Instruction, Operand
from fp4gemm.sim.errors import UnsupportedInstruction
from fp4gemm.sim.isa import numerics
from fp4gemm.sim.isa.operands import F32, TYPES, U32, Reader, as_words, reader, then, writer
from fp4gemm.sim.isa.operations import OPERATIONS
from fp4gemm.sim.isa.registry import Step, models, one_of
from fp4gemm.sim.isa.vector import clamped
from fp4gemm.sim.waves import Waves

_PACKED = [name for name in OPERATIONS if name.endswith("16")] + ["add_f32", "mul_f32", "fma_f32"]


def _half_reader(operand: Operand, dtype: np.dtype, high: int, negate: int = 0) -> Reader:
    operand = replace(operand, negate=bool(negate))
    if dtype.itemsize == 2:
        return reader(operand, dtype, f"WORD_{high}")
    if operand.kind == "constant" and high:
        if operand.value != 0:
            raise UnsupportedInstruction("the high half of a constant")
        return reader(operand, dtype)
    return reader(replace(operand, first=operand.first + high, count=1), dtype)


@models(f"v_pk_{one_of(_PACKED)}")
def calculate(instruction: Instruction, name: str) -> Step:
    destination, *operands = instruction.operands
    operation, count = OPERATIONS[name], len(operands)
    function, dtype = clamped(instruction, name, operation), operation.result

    def sources(selection: str, default: int, negation: str) -> list[Reader]:
        halves, signs = (
            instruction.take(selection, [default] * count),
            instruction.take(negation, [0] * count),
        )
        return [_half_reader(each, dtype, *how) for each, *how in zip(operands, halves, signs, strict=True)]

    both = sources("op_sel", 0, "neg_lo"), sources("op_sel_hi", 1, "neg_hi")

    def step(waves: Waves) -> None:
        low, high = (as_words(function(*[read(waves) for read in half]).astype(dtype)) for half in both)
        if dtype.itemsize == 2:
            waves.set_vector(destination.first, low | high << 16)
        else:
            waves.set_vector(destination.first, low)
            waves.set_vector(destination.first + 1, high)

    return step


@models("v_pk_mov_b32")
def move(instruction: Instruction) -> Step:
    destination, *operands = instruction.operands
    halves = instruction.take("op_sel", [0, 0])
    instruction.take("op_sel_hi")  # has no effect on this instruction
    read_low, read_high = (_half_reader(each, U32, high) for each, high in zip(operands, halves, strict=True))

    def step(waves: Waves) -> None:
        high = read_high(waves).copy()
        waves.set_vector(destination.first, read_low(waves))
        waves.set_vector(destination.first + 1, high)

    return step


@models("v_fma_mix(_f32|lo_f16|hi_f16)")
def mixed_multiply_add(instruction: Instruction, result: str) -> Step:
    """op_sel_hi marks the sources that are f16, and op_sel picks their half."""
    destination, *operands = instruction.operands
    halves, is_f16 = instruction.take("op_sel", [0] * 3), instruction.take("op_sel_hi", [0] * 3)
    read_a, read_b, read_c = (
        reader(operand, TYPES["f16"], f"WORD_{half}") if narrow else reader(operand, F32)
        for operand, half, narrow in zip(operands, halves, is_f16, strict=True)
    )
    if result == "_f32":
        write = writer(destination, F32)
    else:
        write = writer(destination, TYPES["f16"], f"WORD_{int(result == 'hi_f16')}", keep_rest=True)
    return lambda waves: write(
        waves, numerics.fused_multiply_add(read_a(waves), read_b(waves), read_c(waves)).astype(F32)
    )


@models("v_dot2(c?)_f32_(bf16|f16)")
def dot_product(instruction: Instruction, accumulates: str, type_name: str) -> Step:
    destination, a, b = instruction.operands[:3]
    if isinstance(a.value, float) or isinstance(b.value, float):
        raise UnsupportedInstruction("an inline constant as a packed pair")
    split = numerics.bf16_halves if type_name == "bf16" else numerics.f16_halves
    read_a, read_b = (then(reader(each), lambda x: np.array(split(x), np.float64)) for each in (a, b))
    read_c = reader(destination if accumulates else instruction.operands[3], F32)
    write = writer(destination, F32)
    return lambda waves: write(waves, (read_a(waves) * read_b(waves)).sum(0) + read_c(waves))
