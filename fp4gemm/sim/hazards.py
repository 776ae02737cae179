"""Wait states that the chip needs between two instructions, and does not insert itself.

The compiler pads its own code with `s_nop`, but it cannot see into inline assembly. These are the rules that
a vector instruction written by hand can break. Each instruction is checked once, when it is first executed,
against the straight run of code above it.
"""

import re
from collections.abc import Sequence

from fp4gemm.sim.decode import Instruction, Line, Operand
from fp4gemm.sim.errors import MissingWait

_TRANSCENDENTAL = re.compile(r"v_(exp|log|rcp|rsq|sqrt|sin|cos)_")
_READS_DESTINATION = re.compile(r"v_(fmac|dot2c|permlane|swap|writelane|cvt_scalef32_pk_fp4)")
# For the fastest MFMAs, as clang pads them. The slower ones need more.
_MFMA_WRITES_FOR, _MFMA_READS_ADDEND_FOR = 8, 3
_LONGEST_AFTER_VALU = 2


def has_reported_erratum(lines: Sequence[Line]) -> bool:
    """gfx950 is reported to drop the low half's sum now and then in this form (ROCm/rocMLIR #2459)."""
    return any(line.mnemonic == "v_pk_fma_f32" and "op_sel:[0,1,0]" in line.arguments for line in lines)


def check_wait_states(lines: Sequence[Line], position: int) -> None:
    if not lines[position].mnemonic.startswith("v_"):
        return
    later, waited = Instruction(lines[position]), 0
    for line in reversed(lines[max(position - _MFMA_WRITES_FOR, 0) : position]):
        if line.mnemonic in ("s_branch", "s_endpgm"):
            return
        needed = 0
        if _is_mfma(line):
            needed = 0 if _is_mfma(later.line) else _after_mfma(Instruction(line), later)
        elif line.mnemonic.startswith("v_") and waited < _LONGEST_AFTER_VALU:
            needed = _after_valu(Instruction(line), later)
        if waited < needed:
            raise MissingWait(f"this must come {needed} wait states (s_nop) after {line}, not {waited}")
        waited += int(line.arguments, 0) + 1 if line.mnemonic == "s_nop" else 1


def _after_mfma(mfma: Instruction, later: Instruction) -> int:
    if _vector_set(mfma.operands[:1]) & _vector_set(later.operands):
        return _MFMA_WRITES_FOR
    overwrites_addend = _vector_set(mfma.operands[3:4]) & _vector_set(later.operands[:1])
    return _MFMA_READS_ADDEND_FOR if overwrites_addend and not mfma.mnemonic.endswith("_f32") else 0


def _after_valu(earlier: Instruction, later: Instruction) -> int:
    if not _vector_set(earlier.operands[:1]) & _read_registers(later):
        return 0
    if later.mnemonic.startswith(("v_mfma", "v_permlane")) or "row_mask" in later.modifiers:
        return 2
    if later.mnemonic.startswith(("v_readlane", "v_readfirstlane")) or _writes_a_field(earlier):
        return 1
    return int(bool(_TRANSCENDENTAL.match(earlier.mnemonic)) and not _TRANSCENDENTAL.match(later.mnemonic))


def _is_mfma(line: Line) -> bool:
    return line.mnemonic.startswith("v_mfma")


def _writes_a_field(instruction: Instruction) -> bool:
    modifiers = instruction.modifiers
    if instruction.mnemonic.startswith("v_cvt_scalef32_pk_fp4"):
        return any(modifiers.get("op_sel", [])[2:])
    return modifiers.get("dst_sel", "DWORD") != "DWORD"


def _read_registers(instruction: Instruction) -> int:
    keeps_rest = instruction.modifiers.get("dst_unused") == "UNUSED_PRESERVE"
    reads_destination = keeps_rest or _READS_DESTINATION.match(instruction.mnemonic)
    return _vector_set(instruction.operands[0 if reads_destination else 1 :])


def _vector_set(operands: list[Operand]) -> int:
    registers = 0
    for operand in operands:
        if operand.kind == "vector":
            registers |= operand.register_set
    return registers
