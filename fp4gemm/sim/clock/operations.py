"""What an instruction is to the clock: its unit, its cycles, and the registers that its result needs."""

import enum
import functools
import math
import re
from dataclasses import dataclass, field

from fp4gemm.sim.code_object import Kernel
from fp4gemm.sim.decode import Instruction, Line, Operand
from fp4gemm.sim.isa import Step, build_step
from fp4gemm.sim.isa.vector_memory import Locator, access_locator, address_operands

ISSUE_CYCLES = 4  # a SIMD takes a wave's 64 lanes 16 at a time

_QUARTER_RATE = re.compile(r"v_(exp|log|rcp|rsq|sqrt|sin|cos|mul_lo_u32|mul_hi|mad_[ui]64)|s_c?branch")
_MFMA_SHAPE = re.compile(r"_(\d+)x(\d+)x(\d+)")
# A matrix core's multiply-adds in a cycle, by the end of the mnemonic.
_MFMA_RATES = {"f32": 32, "f64": 16, "f16": 512, "i8": 1024, "f8": 1024, "fp8": 1024, "f8f6f4": 2048}
_LANE_EXCHANGES = ("ds_bpermute", "ds_permute", "ds_swizzle")


class Unit(enum.Enum):
    SALU = enum.auto()
    VALU = enum.auto()
    MFMA = enum.auto()
    LDS = enum.auto()
    VECTOR_MEMORY = enum.auto()
    SCALAR_MEMORY = enum.auto()
    WAIT = enum.auto()
    BARRIER = enum.auto()


@dataclass
class Operation:
    line: Line
    unit: Unit
    cycles: int = ISSUE_CYCLES
    operands: list[Operand] = field(default_factory=list)
    reads: int = 0  # sets of vector registers. Of an access to memory, only the address is counted
    writes: int = 0
    flops: int = 0  # of an MFMA
    counts: dict[str, int] = field(default_factory=dict)  # of an s_waitcnt

    @functools.cached_property
    def step(self) -> Step:
        return build_step(Instruction(self.line))

    @functools.cached_property
    def access(self) -> tuple[Locator, int]:
        return access_locator(Instruction(self.line))

    @functools.cached_property
    def addresses_lds(self) -> bool:
        return self.unit is Unit.LDS and not self.line.mnemonic.startswith(_LANE_EXCHANGES)

    @functools.cached_property
    def loads_to_lds(self) -> bool:
        return "_load" in self.line.mnemonic and not self.writes


@functools.cache
def operations_of(kernel: Kernel) -> list[Operation]:
    return [_describe(line) for line in kernel.lines]


def _describe(line: Line) -> Operation:
    name = line.mnemonic
    cycles = ISSUE_CYCLES * (4 if _QUARTER_RATE.match(name) else 1)
    if name.startswith("s_"):
        return _describe_scalar(line, cycles)
    instruction = Instruction(line)
    operands = instruction.operands
    if name.startswith("v_mfma"):
        products = math.prod(map(int, _MFMA_SHAPE.findall(name)[0]))
        cycles = _mfma_cycles(instruction, products)
        return Operation(line, Unit.MFMA, cycles, writes=_vector_set(operands[:1]), flops=2 * products)
    if name.startswith("v_"):
        unit, results = Unit.VALU, 2 if "swap" in name else 1
    elif name.startswith("ds_"):
        unit, results = Unit.LDS, int("read" in name or "rtn" in name or name.startswith(_LANE_EXCHANGES))
    else:
        to_registers = "_load" in name and "lds" not in name and "lds" not in instruction.modifiers
        returns = "atomic" in name and "sc0" in instruction.modifiers
        unit, results = Unit.VECTOR_MEMORY, int(to_registers or returns)
    needed = address_operands(instruction) if unit is Unit.VECTOR_MEMORY else operands[results % 2 :]
    # Of a pair only the low half counts: the compiler leaves a high half undefined where it has no use.
    sources = [Operand(each.kind, each.first, 1) for each in needed]
    return Operation(line, unit, cycles, operands, _vector_set(sources), _vector_set(operands[:results]))


def _describe_scalar(line: Line, cycles: int) -> Operation:
    if line.mnemonic == "s_waitcnt":
        return Operation(line, Unit.WAIT, counts=Instruction(line).modifiers)
    if line.mnemonic == "s_nop":
        return Operation(line, Unit.WAIT, cycles * (1 + int(line.arguments, 0)))
    if line.mnemonic == "s_barrier":
        return Operation(line, Unit.BARRIER)
    is_load = line.mnemonic.startswith(("s_load_", "s_buffer_load_", "s_mem"))
    return Operation(line, Unit.SCALAR_MEMORY if is_load else Unit.SALU, cycles)


def _mfma_cycles(instruction: Instruction, products: int) -> int:
    name = instruction.mnemonic
    rate = next((rate for suffix, rate in _MFMA_RATES.items() if name.endswith(suffix)), _MFMA_RATES["f16"])
    has_fp8 = name.endswith("f8f6f4") and min(instruction.take("cbsz"), instruction.take("blgp")) < 2
    return max(products // rate * (1 + has_fp8), 16)


def _vector_set(operands: list[Operand]) -> int:
    return sum(
        {1 << each.first + at for each in operands if each.kind == "vector" for at in range(each.count)}
    )
