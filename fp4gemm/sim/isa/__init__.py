"""The instruction set. Each family turns a decoded instruction into a closure, once."""

from fp4gemm.sim.decode import Instruction
from fp4gemm.sim.errors import UnsupportedInstruction
from fp4gemm.sim.isa import cross_lane, data_share, fp4, fp8, matrix, packed, scalar, vector, vector_memory
from fp4gemm.sim.isa.registry import Step, Stop, model_for

__all__ = [
    "Step",
    "Stop",
    "build_step",
    "cross_lane",
    "data_share",
    "fp4",
    "fp8",
    "matrix",
    "packed",
    "scalar",
    "vector",
    "vector_memory",
]


def build_step(instruction: Instruction) -> Step:
    step = model_for(instruction)
    if instruction.modifiers:
        raise UnsupportedInstruction(f"unknown modifier {', '.join(instruction.modifiers)}")
    return step
