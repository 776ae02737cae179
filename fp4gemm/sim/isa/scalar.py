"""Scalar instructions: arithmetic, loads, waits and control flow."""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from fp4gemm.sim.decode import EXEC, VCC, Instruction, Operand
from fp4gemm.sim.errors import SimulationError, UnsupportedInstruction
from fp4gemm.sim.isa import numerics
from fp4gemm.sim.isa.numerics import COMPARISONS, shift_count
from fp4gemm.sim.isa.operands import I64, TYPES, U32, U64, Reader, reader, scalar_writer, then
from fp4gemm.sim.isa.registry import Step, Stop, models, one_of
from fp4gemm.sim.resources import DIES
from fp4gemm.sim.waves import Waves

Function = Callable[..., np.ndarray]

_MODE, _XCC_ID = 1, 20  # hardware registers
_ROUNDING_MODES = 0xF
_TIMER_STEP = 100

_LOGIC: dict[str, Function] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "andn2": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
}
# These set SCC when their result is not zero.
_FLAGGING: dict[str, Function] = {
    **_LOGIC,
    "not": operator.invert,
    "abs": np.abs,
    "lshl": lambda a, count: a << shift_count(count, a),
    "lshr": lambda a, count: a >> shift_count(count, a),
    "ashr": lambda a, count: a >> shift_count(count, a),
    "bfe": lambda a, field: numerics.bit_field(a, field, field >> 16 & 0x7F),
    "bcnt1_i32": numerics.count_ones,
}
# These leave SCC alone.
_PLAIN: dict[str, Function] = {
    "mov": lambda a: a,
    "mul": operator.mul,
    "mul_hi": numerics.multiply_high,
    "brev": numerics.reverse_bits,
    "ff1_i32": numerics.trailing_zeros,
    "flbit_i32": numerics.leading_zeros,
    "flbit": numerics.leading_sign_bits,
}
_WORD_OPERATIONS: dict[str, Function] = {
    "sext_i32_i8": lambda a: a.astype(np.int8),
    "sext_i32_i16": lambda a: a.astype(np.int16),
    "bfm_b32": lambda width, first: (1 << (width & 31)) - 1 << (first & 31),
    "pack_ll_b32_b16": lambda a, b: a & 0xFFFF | b << 16,
    "pack_lh_b32_b16": lambda a, b: a & 0xFFFF | b & 0xFFFF0000,
    "pack_hh_b32_b16": lambda a, b: a >> 16 | b & 0xFFFF0000,
}
_BRANCH_CONDITIONS: dict[str, Callable[[Waves], Any]] = {
    "branch": lambda waves: np.ones(1, bool),
    "cbranch_scc0": lambda waves: ~waves.scc,
    "cbranch_scc1": lambda waves: waves.scc,
    "cbranch_vccz": lambda waves: ~waves.scalars(VCC, 2).any(1),
    "cbranch_vccnz": lambda waves: waves.scalars(VCC, 2).any(1),
    "cbranch_execz": lambda waves: ~waves.scalars(EXEC, 2).any(1),
    "cbranch_execnz": lambda waves: waves.scalars(EXEC, 2).any(1),
}


def _readers(operands: list[Operand], type_name: str) -> list[Reader]:
    """A lone register in a 64-bit instruction is a 32-bit count."""
    dtype = TYPES[type_name]
    return [reader(each, U32 if dtype.itemsize == 8 and each.count == 1 else dtype) for each in operands]


def _calculation(instruction: Instruction, function: Function, type_name: str, sets_scc: bool) -> Step:
    write, sources = scalar_writer(instruction.operands[0]), _readers(instruction.operands[1:], type_name)

    def step(waves: Waves) -> None:
        result = function(*[read(waves) for read in sources])
        if sets_scc:
            waves.scc = result[:, 0] != 0
        write(waves, result)

    return step


@models(f"s_{one_of(_FLAGGING | _PLAIN)}_([biu](?:32|64))")
def calculate(instruction: Instruction, name: str, type_name: str) -> Step:
    return _calculation(instruction, (_FLAGGING | _PLAIN)[name], type_name, name in _FLAGGING)


@models(f"s_{one_of(_WORD_OPERATIONS)}")
def rearrange(instruction: Instruction, name: str) -> Step:
    return _calculation(instruction, _WORD_OPERATIONS[name], "u32", sets_scc=False)


@models("s_(add|sub|addc|subb|lshl[1-4]_add)_([iu]32)")
def add(instruction: Instruction, name: str, type_name: str) -> Step:
    """SCC is the carry or borrow of an unsigned sum, and the overflow of a signed one."""
    write, dtype = scalar_writer(instruction.operands[0]), TYPES[type_name]
    read_a, read_b = (
        then(read, lambda x: x.astype(I64)) for read in _readers(instruction.operands[1:], type_name)
    )
    if name.startswith("lshl"):
        read_a = then(read_a, lambda x: x << int(name[4]))
    combine = operator.sub if name.startswith("sub") else operator.add
    takes_carry = name in ("addc", "subb")

    def step(waves: Waves) -> None:
        exact = combine(read_a(waves), read_b(waves))
        if takes_carry:
            exact = combine(exact, waves.scc[:, None])
        result = exact.astype(dtype)
        waves.scc = (result != exact)[:, 0]
        write(waves, result)

    return step


@models("s_(min|max|cselect)_([iub]32|b64)")
def choose(instruction: Instruction, name: str, type_name: str) -> Step:
    write = scalar_writer(instruction.operands[0])
    read_a, read_b = _readers(instruction.operands[1:], type_name)
    prefers_first = {"min": np.less, "max": np.greater_equal}.get(name)

    def step(waves: Waves) -> None:
        a, b = read_a(waves), read_b(waves)
        if prefers_first:
            waves.scc = prefers_first(a, b)[:, 0]
        write(waves, np.where(waves.scc[:, None], a, b))

    return step


def _test(instruction: Instruction, function: Function, type_name: str) -> Step:
    read_a, read_b = _readers(instruction.operands, type_name)

    def step(waves: Waves) -> None:
        waves.scc = function(read_a(waves), read_b(waves))[:, 0]

    return step


@models("s_cmp_(eq|lg|lt|le|gt|ge)_([iu]32|u64)")
def compare(instruction: Instruction, relation: str, type_name: str) -> Step:
    return _test(instruction, COMPARISONS[relation], type_name)


@models("s_bitcmp([01])_(b32|b64)")
def compare_bit(instruction: Instruction, wanted: str, type_name: str) -> Step:
    return _test(instruction, lambda a, bit: a >> shift_count(bit, a) & 1 == int(wanted), type_name)


@models("s_(mov|add|mul|cmp)k_(?:(eq|lg|lt|le|gt|ge)_)?([iu]32)")
def with_short_constant(instruction: Instruction, name: str, relation: str | None, type_name: str) -> Step:
    """The same as the ordinary instructions, once the 16-bit constant is widened."""
    register, constant = instruction.operands
    value = int(constant.value) & 0xFFFF
    constant = replace(constant, value=(value ^ 0x8000) - 0x8000 if type_name == "i32" else value)
    instruction.operands = [register] * (2 if name in ("add", "mul") else 1) + [constant]
    if relation:
        return compare(instruction, relation, type_name)
    return (add if name == "add" else calculate)(instruction, name, type_name)


@models("s_bitset([01])_b32")
def set_bit(instruction: Instruction, value: str) -> Step:
    instruction.operands.insert(0, instruction.operands[0])
    apply = _LOGIC["or" if value == "1" else "andn2"]
    return _calculation(instruction, lambda a, bit: apply(a, 1 << (bit & 31)), "b32", sets_scc=False)


@models(f"s_{one_of(_LOGIC)}_saveexec_b64")
def save_exec(instruction: Instruction, name: str) -> Step:
    save, read = scalar_writer(instruction.operands[0]), reader(instruction.operands[1], U64)

    def step(waves: Waves) -> None:
        old = waves.scalars(EXEC, 2).view(U64).copy()
        new = _LOGIC[name](read(waves), old)
        save(waves, old)
        waves.set_scalars(EXEC, new.view(U32))
        waves.scc = new[:, 0] != 0

    return step


@models("s_getpc_b64")
def get_program_counter(instruction: Instruction) -> Step:
    write, address = scalar_writer(instruction.operands[0]), instruction.line.next_address
    return lambda waves: write(waves, np.full((1, 1), waves.batch.image_base + address))


@models(r"s_load_dword(?:x\d+)?")
def load(instruction: Instruction) -> Step:
    destination, base, offset = instruction.operands
    read_base, extra = reader(base, I64), instruction.take("offset")
    read_offset = reader(offset, I64 if offset.kind == "constant" else U32)
    instruction.take("glc")
    instruction.loaded = destination

    def step(waves: Waves) -> None:
        addresses = (read_base(waves) + read_offset(waves) + extra)[:, 0] & ~3
        waves.issue("scalar", instruction.line, destination)
        waves.set_scalars(
            destination.first, waves.batch.memory.read(addresses, 4 * destination.count).view(U32)
        )

    return step


@models("s_waitcnt")
def wait(instruction: Instruction) -> Step:
    vector, shared = instruction.take("vmcnt", None), instruction.take("lgkmcnt", None)
    instruction.take("expcnt")

    def step(waves: Waves) -> None:
        if vector is not None:
            waves.outstanding.wait("vector", vector, waves.ids)
        if shared is not None:
            waves.outstanding.wait("lds", shared, waves.ids)
        if shared == 0:  # scalar loads return in any order, so no other count says which have landed
            waves.outstanding.wait("scalar", 0, waves.ids)

    return step


@models("s_set_gpr_idx_(on|off)")
def index_registers(instruction: Instruction, switch: str) -> Step:
    """While this is on, the first source of a vector instruction is a register further along."""
    if instruction.take("gpr_idx", "SRC0") != "SRC0":
        raise UnsupportedInstruction("only the first source can be indexed")
    read = reader(instruction.operands[0] if switch == "on" else Operand("constant"))

    def step(waves: Waves) -> None:
        index = read(waves) & 0xFF
        if index.min() != index.max():
            raise UnsupportedInstruction("the register index differs between waves")
        waves.source_index = int(index[0, 0])

    return step


@models(f"s_{one_of(_BRANCH_CONDITIONS)}")
def branch(_instruction: Instruction, name: str) -> Step:
    return _BRANCH_CONDITIONS[name]


@models("s_(barrier|endpgm)")
def stop(_instruction: Instruction, name: str) -> Step:
    reason = Stop.BARRIER if name == "barrier" else Stop.END
    return lambda waves: reason


@models("s_getreg_b32")
def read_hardware_register(instruction: Instruction) -> Step:
    """Workgroups are dealt to the dies in turn. The rest of a wave's place on the chip is not modelled."""
    register, first_bit, bits = _hardware_field(instruction)
    if register not in (_MODE, _XCC_ID):
        raise UnsupportedInstruction("only the hardware registers MODE and XCC_ID can be read")
    write = scalar_writer(instruction.operands[0])

    def step(waves: Waves) -> None:
        whole = waves.batch.modes if register == _MODE else waves.batch.workgroups % DIES
        write(waves, whole[waves.ids, None] >> first_bit & (1 << bits) - 1)

    return step


@models("s_setreg(?:_imm32)?_b32")
def write_hardware_register(instruction: Instruction) -> Step:
    """A mode is remembered, but changes no arithmetic. So one that rounds another way is refused."""
    register, first_bit, bits = _hardware_field(instruction)
    if register != _MODE:
        raise UnsupportedInstruction("only the hardware register MODE can be written")
    read, field = reader(instruction.operands[0]), (1 << bits) - 1 << first_bit

    def step(waves: Waves) -> None:
        modes = waves.batch.modes[waves.ids] & ~field | read(waves)[:, 0].astype(I64) << first_bit & field
        if (modes & _ROUNDING_MODES).any():
            raise UnsupportedInstruction("floats round only to nearest even")
        waves.batch.modes[waves.ids] = modes

    return step


def _hardware_field(instruction: Instruction) -> tuple[int, int, int]:
    """The register, and the first bit and the width of its field."""
    instruction.take("hwreg")  # printed as a macro; the encoding is simpler
    word = instruction.line.words[0]
    return word & 63, word >> 6 & 31, (word >> 11 & 31) + 1


@models("s_mem(?:real)?time")
def read_timer(instruction: Instruction) -> Step:
    """Each reading is later than the one before, and that is all: the clock gives times, not this."""
    destination = instruction.loaded = instruction.operands[0]
    write = scalar_writer(destination)

    def step(waves: Waves) -> None:
        waves.batch.timer += _TIMER_STEP
        waves.issue("scalar", instruction.line, destination)
        write(waves, np.full((1, 1), waves.batch.timer))

    return step


@models("s_trap")
def trap(_instruction: Instruction) -> Step:
    def step(waves: Waves) -> None:
        raise SimulationError("the kernel trapped")

    return step


@models("s_(?:nop|setprio|sleep|dcache_inv|dcache_wb|icache_inv)")
def timing_hint(_instruction: Instruction) -> Step:
    return lambda waves: None
