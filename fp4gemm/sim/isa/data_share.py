"""Instructions that read and write LDS."""

from collections.abc import Callable

import numpy as np

from fp4gemm.sim.decode import Instruction, Operand
from fp4gemm.sim.errors import UnsupportedInstruction
from fp4gemm.sim.isa.registry import Step, models
from fp4gemm.sim.isa.transfers import atomic, widen
from fp4gemm.sim.lds import Access
from fp4gemm.sim.waves import LANES, Waves, expand, select

Locator = Callable[[Waves], Access]


def lds_access(waves: Waves, instruction: Instruction, addresses: np.ndarray, width: int) -> Access:
    """The access that the active lanes make at [waves, 64] addresses."""
    return waves.batch.lds.access(instruction.line, waves.ids, addresses, waves.active, width)


def _locators(
    instruction: Instruction, address: Operand, width: int, pair: str | None = None
) -> list[Locator]:
    """One for each place accessed. The `2` forms have two, with offsets in items, or in 64s of them."""
    if pair:
        offsets = [instruction.take(f"offset{at}") * width * (64 if pair == "2st64" else 1) for at in (0, 1)]
    else:
        offsets = [instruction.take("offset")]

    def locator(offset: int) -> Locator:
        return lambda waves: lds_access(waves, instruction, waves.vector(address.first) + offset, width)

    return [locator(offset) for offset in offsets]


@models(r"ds_read(2|2st64)?_([bui])(8|16|32|64|96|128)")
def read(instruction: Instruction, pair: str | None, kind: str, bits: str) -> Step:
    destination, address = instruction.operands
    width, instruction.loaded = int(bits) // 8, destination
    locators = _locators(instruction, address, width, pair)

    def step(waves: Waves) -> None:
        parts = [waves.batch.lds.read(locate(waves)) for locate in locators]
        waves.issue("lds", instruction.line, destination)
        for position, items in enumerate(parts):
            data = widen(expand(items, waves.active), signed=kind == "i")
            waves.set_lane_bytes(destination.first + position * width // 4, data)

    return step


@models(r"ds_read_b64_tr_b(4|8|16)")
def read_transposed(instruction: Instruction, bits: str) -> Step:
    """Each 16 lanes read a matrix with 16 columns, row by row, and each lane receives one column."""
    destination, address = instruction.operands
    (locate,), instruction.loaded = _locators(instruction, address, 8), destination

    def step(waves: Waves) -> None:
        if waves.active is not None:
            raise UnsupportedInstruction("a transposed read needs every lane active")
        items = waves.batch.lds.read(locate(waves))
        elements = np.stack([items & 15, items >> 4], -1) if bits == "4" else items.view(f"u{int(bits) // 8}")
        columns = np.ascontiguousarray(elements.reshape(-1, 64 // int(bits), 16).transpose(0, 2, 1))
        data = columns[..., ::2] | columns[..., 1::2] << 4 if bits == "4" else columns.view(np.uint8)
        waves.issue("lds", instruction.line, destination)
        waves.set_lane_bytes(destination.first, data.reshape(waves.count, LANES, 8))

    return step


@models(r"ds_write(2|2st64)?_b(8|16|32|64|96|128)(_d16_hi)?")
def write(instruction: Instruction, pair: str | None, bits: str, high_half: str | None) -> Step:
    address, *sources = instruction.operands
    width, first_byte = int(bits) // 8, 2 if high_half else 0
    locators = _locators(instruction, address, width, pair)

    def step(waves: Waves) -> None:
        for locate, source in zip(locators, sources, strict=True):
            data = waves.lane_bytes(source)[..., first_byte : first_byte + width]
            waves.batch.lds.write(locate(waves), select(data, waves.active))
        waves.issue("lds", instruction.line)

    return step


@models(r"ds_(add|sub|min|max|and|or|xor|inc|wrxchg)(_rtn)?_([bui](?:32|64)|f32)")
def update(instruction: Instruction, name: str, returns: str | None, type_name: str) -> Step:
    address, source = instruction.operands[-2:]
    destination = instruction.loaded = instruction.operands[0] if returns else None
    (locate,) = _locators(instruction, address, 4 * source.count)
    combine = atomic("swap" if name == "wrxchg" else name, type_name)

    def step(waves: Waves) -> None:
        found = waves.batch.lds.update(locate(waves), select(waves.lane_bytes(source), waves.active), combine)
        waves.issue("lds", instruction.line, destination)
        if destination:
            waves.set_lane_bytes(destination.first, expand(found, waves.active))

    return step
