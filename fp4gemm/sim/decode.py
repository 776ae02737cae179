"""llvm-objdump's text as instructions, operands and modifiers."""

import functools
import re
from dataclasses import dataclass, replace
from typing import Any, Literal

from fp4gemm.sim.errors import UnsupportedInstruction

VCC, M0, EXEC = 106, 124, 126
SCALAR_REGISTERS = 128
FIRST_AGPR = 256  # accumulation registers follow the ordinary ones in one vector file
_FIRST_SCALAR_BIT = 512

_NAMED_REGISTERS = {
    "vcc": (VCC, 2),
    "vcc_lo": (VCC, 1),
    "vcc_hi": (VCC + 1, 1),
    "m0": (M0, 1),
    "exec": (EXEC, 2),
    "exec_lo": (EXEC, 1),
    "exec_hi": (EXEC + 1, 1),
}
_LINE = re.compile(r"^\t(\S+) ?(.*?)\s*// ([0-9A-F]+):((?: [0-9A-F]{8})+)", re.MULTILINE)
_ENCODING_SUFFIX = re.compile(r"_(e32|e64|sdwa|dpp)$")
_TOKEN = re.compile(r"(?:[^\s,\[(]|\[.*?\]|\(.*?\))+")
_REGISTER = re.compile(r"([sva])(?:(\d+)|\[(\d+):(\d+)\])")
_MODIFIER = re.compile(r"([a-z]\w*)(?::(.+)|\((.*)\))?")


@dataclass(frozen=True)
class Operand:
    """A run of registers, a constant, or the word `off`."""

    kind: Literal["vector", "scalar", "constant", "off"]
    first: int = 0
    count: int = 0
    value: int | float = 0
    negate: bool = False
    absolute: bool = False
    sign_extend: bool = False
    indexable: bool = False  # the first source of a vector ALU instruction, which s_set_gpr_idx_on displaces

    @property
    def register_set(self) -> int:
        """One bit for each register, so that overlap is a single `&`."""
        return ((1 << self.count) - 1) << (self.first + _FIRST_SCALAR_BIT * (self.kind == "scalar"))


@dataclass(frozen=True)
class Line:
    """One instruction of a listing, with its arguments still text."""

    mnemonic: str  # without its encoding suffix
    arguments: str
    address: int
    words: tuple[int, ...]

    @property
    def next_address(self) -> int:
        return self.address + 4 * len(self.words)

    @property
    def branch_target(self) -> int | None:
        if not self.mnemonic.startswith(("s_branch", "s_cbranch")):
            return None
        words_ahead = ((self.words[0] & 0xFFFF) ^ 0x8000) - 0x8000
        return self.next_address + 4 * words_ahead

    def __str__(self) -> str:
        return f"`{f'{self.mnemonic} {self.arguments}'.strip()}` at {self.address:#x}"


class Instruction:
    """A line with its arguments parsed. Its model takes each modifier it honours; any left is an error."""

    def __init__(self, line: Line) -> None:
        self.line = line
        self.mnemonic = line.mnemonic
        self.operands: list[Operand] = []
        self.modifiers: dict[str, Any] = {}
        self.loaded: Operand | None = None  # the operand that memory fills later, set by the model of a load
        if line.branch_target is not None:
            return
        for token in _TOKEN.findall(line.arguments):
            if operand := _parse_operand(token, len(self.operands) == 1 and self.mnemonic.startswith("v_")):
                self.operands.append(operand)
            elif (modifier := _MODIFIER.fullmatch(token)) and not token.startswith(("src_", "ttmp", "flat_")):
                self.modifiers[modifier[1]] = _parse_value(modifier[2] or modifier[3] or "1")
            else:
                raise UnsupportedInstruction(f"unknown operand {token}")

    def take(self, modifier: str, default: Any = 0) -> Any:
        return self.modifiers.pop(modifier, default)

    @property
    def used_registers(self) -> int:
        """The registers that must have no load in flight when this instruction issues."""
        used = 0
        for operand in self.operands[self.loaded is not None :]:
            used |= operand.register_set
        return used


def parse_listing(listing: str) -> list[Line]:
    return [
        Line(
            _ENCODING_SUFFIX.sub("", mnemonic),
            arguments,
            int(address, 16),
            tuple(int(word, 16) for word in words.split()),
        )
        for mnemonic, arguments, address, words in _LINE.findall(listing)
    ]


@functools.cache
def _parse_operand(token: str, indexable: bool) -> Operand | None:
    if token == "off":
        return Operand("off")
    if token in _NAMED_REGISTERS:
        return Operand("scalar", *_NAMED_REGISTERS[token])
    if register := _REGISTER.fullmatch(token):
        file, first = register[1], int(register[2] or register[3])
        count = int(register[4] or first) - first + 1
        if file == "s":
            return Operand("scalar", first, count)
        return Operand("vector", first + FIRST_AGPR * (file == "a"), count, indexable=indexable)
    if re.fullmatch(r"-?(0x[0-9a-f]+|\d+)", token):
        return Operand("constant", value=int(token, 0))
    if re.fullmatch(r"-?\d+\.\d+", token):
        return Operand("constant", value=float(token))
    wrappers: list[tuple[str, dict[str, Any]]] = [
        (r"lit\((.+)\)", {}),
        (r"-(.+)", {"negate": True}),
        (r"neg\((.+)\)", {"negate": True}),
        (r"\|(.+)\|", {"absolute": True}),
        (r"sext\((.+)\)", {"sign_extend": True}),
    ]
    for pattern, change in wrappers:
        if (wrapped := re.fullmatch(pattern, token)) and (inner := _parse_operand(wrapped[1], indexable)):
            return replace(inner, **change)
    return None


def _parse_value(text: str) -> int | list[int] | str:
    if text.startswith("["):
        return [int(item) for item in text[1:-1].split(",")]
    return int(text, 0) if re.fullmatch(r"-?(0x[0-9a-f]+|\d+)", text) else text
