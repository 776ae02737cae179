"""Vector loads, stores and atomics: global, buffer and scratch."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from fp4gemm.sim.decode import M0, Instruction, Operand
from fp4gemm.sim.errors import OutOfBounds, UnsupportedInstruction
from fp4gemm.sim.isa.data_share import lds_access
from fp4gemm.sim.isa.operands import I64, U32, Reader, reader
from fp4gemm.sim.isa.registry import Step, models, one_of
from fp4gemm.sim.isa.transfers import atomic, widen
from fp4gemm.sim.memory import Bytes, GlobalMemory
from fp4gemm.sim.waves import LANE, LANES, Waves, expand, select

_WIDTHS = {"byte": 1, "short": 2, "dword": 4, "dwordx2": 8, "dwordx3": 12, "dwordx4": 16}
_CACHE_POLICIES = ("sc0", "sc1", "nt")
_SPACES = "(global|flat|buffer|scratch)"

# Mnemonic -> (function, type).
_ATOMICS = {
    **{name: (name, "u32") for name in ("add", "sub", "and", "or", "xor", "swap", "cmpswap", "inc")},
    **{f"{name}_x2": (name, "u64") for name in ("add", "sub", "and", "or", "xor", "swap", "cmpswap")},
    **{
        f"{sign}{name}": (name, kind)
        for sign, kind in (("s", "i32"), ("u", "u32"))
        for name in ("min", "max")
    },
    "add_f32": ("add", "f32"),
    "pk_add_f16": ("add", "f16"),
    "pk_add_bf16": ("pk_add_bf16", "u32"),
}


class Piece(NamedTuple):
    """Some bytes of each lane's item, and the lanes that really move them."""

    memory: GlobalMemory | Bytes
    addresses: np.ndarray  # of the chosen lanes
    lanes: np.ndarray | None
    part: slice


Locator = Callable[[Waves], Iterator[Piece]]


def _locator(instruction: Instruction, space: str, operands: list[Operand], width: int) -> Locator:
    for policy in _CACHE_POLICIES:
        instruction.take(policy)
    build = {"buffer": _buffer_locator, "scratch": _scratch_locator}.get(space, _global_locator)
    return build(instruction, operands, width)


def _sum_reader(operands: list[Operand], offset: int) -> Reader:
    """Address operands added up: register pairs are pointers, and single registers unsigned offsets."""
    terms = [reader(each, I64 if each.count == 2 else U32) for each in operands if each.kind != "off"]
    start = np.full((1, 1), offset, I64)
    return lambda waves: waves.spread(sum((read(waves) for read in reversed(terms)), start))


def _global_locator(instruction: Instruction, operands: list[Operand], width: int) -> Locator:
    read_address = _sum_reader(operands, instruction.take("offset"))

    def locate(waves: Waves) -> Iterator[Piece]:
        yield Piece(
            waves.batch.memory, select(read_address(waves), waves.active), waves.active, slice(0, width)
        )

    return locate


def _scratch_locator(instruction: Instruction, operands: list[Operand], width: int) -> Locator:
    read_address = _sum_reader(operands, instruction.take("offset"))

    def locate(waves: Waves) -> Iterator[Piece]:
        size, offsets = waves.batch.scratch_bytes, select(read_address(waves), waves.active)
        if ((offsets < 0) | (offsets + width > size)).any():
            raise OutOfBounds(f"access outside the lane's {size} bytes of scratch")
        starts = select((waves.ids[:, None] * LANES + LANE) * size, waves.active)
        yield Piece(waves.batch.scratch, starts + offsets, waves.active, slice(0, width))

    return locate


def _buffer_locator(instruction: Instruction, operands: list[Operand], width: int) -> Locator:
    """Dwords past the descriptor's size load zero and store nothing, which is how kernels mask.

    AMD's ISA guide leaves the scalar offset out of that check, and AMD reports that gfx950 counts it. So an
    access on which the two differ is an error. With `idxen`, lanes and the size count records, not bytes.
    """
    lane_offset, descriptor, scalar_offset = operands
    indexed = instruction.take("idxen")
    read_offset = reader(lane_offset if indexed or instruction.take("offen") else Operand("constant"))
    read_scalar_offset, constant = reader(scalar_offset), instruction.take("offset")
    unit = min(width, 4)

    def locate(waves: Waves) -> Iterator[Piece]:
        words = waves.scalars(descriptor.first, 4).astype(I64)
        if (words[:, 1] >> 31 | words[:, 3] >> 23 & 1).any():
            raise UnsupportedInstruction("swizzled and lane-indexed buffers are not modelled")
        size, scalar = words[:, 2:3], read_scalar_offset(waves)
        base = (words[:, :1] | (words[:, 1:2] & 0xFFFF) << 32) + scalar
        if indexed:
            records, stride = read_offset(waves), words[:, 1:2] >> 16 & 0x3FFF
            addresses, room = base + records * stride + constant, width * (records < size)
        else:
            offsets = waves.spread(read_offset(waves) + constant)
            addresses = base + offsets
            if int(offsets.max()) + width <= (size - scalar).min():
                yield Piece(
                    waves.batch.memory, select(addresses, waves.active), waves.active, slice(0, width)
                )
                return
            room = size - offsets
            if scalar.any():
                _check_scalar_offset(waves, room, scalar, width, unit)
        cut_short = width > unit and ((room >= unit) & (room < width)).any()
        step = unit if cut_short else width
        for start in range(0, width, step):
            inside = room >= start + step
            lanes = inside & waves.active if waves.active is not None else None if inside.all() else inside
            yield Piece(
                waves.batch.memory, select(addresses, lanes) + start, lanes, slice(start, start + step)
            )

    return locate


def _check_scalar_offset(waves: Waves, room: np.ndarray, scalar: np.ndarray, width: int, unit: int) -> None:
    """`room` is the bytes between each lane's own offset and the end of the buffer."""
    disputed = (room >= unit) & (room - scalar < np.minimum(room // unit * unit, width))
    if select(disputed, waves.active).any():
        raise OutOfBounds(
            "only the scalar offset puts this access past the end of its buffer. AMD's ISA guide has it "
            "go ahead, and AMD reports that gfx950 masks it; add the offset to the base or to each lane's"
        )


def _gather(waves: Waves, locate: Locator) -> np.ndarray:
    parts = [
        expand(memory.read(addresses, part.stop - part.start), lanes)
        for memory, addresses, lanes, part in locate(waves)
    ]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)


def _split_data(space: str, operands: list[Operand]) -> tuple[Operand, list[Operand]]:
    """The data and the address operands of a store or an atomic."""
    position = 0 if space == "buffer" else 1
    return operands[position], operands[:position] + operands[position + 1 :]


def address_operands(instruction: Instruction) -> list[Operand]:
    """Those of any load, store or atomic."""
    space, action, *rest = instruction.mnemonic.split("_")
    if action == "load":
        return instruction.operands[not ("lds" in rest or "lds" in instruction.modifiers) :]
    returns = action == "atomic" and space != "buffer" and "sc0" in instruction.modifiers
    return _split_data(space, instruction.operands[returns:])[1] if instruction.operands else []


def access_locator(instruction: Instruction) -> tuple[Locator, int]:
    """Where any load, store or atomic goes, and its bytes for a lane, for a caller that moves no data."""
    space, *words = instruction.mnemonic.split("_")
    widths = (_WIDTHS.get(word) or _WIDTHS.get(word[1:]) for word in words)
    width = next(filter(None, widths), 8 if words[-1] == "x2" else 4)
    return _locator(instruction, space, address_operands(instruction), width), width


@models(f"{_SPACES}_load(_lds)?_([us])?{one_of(_WIDTHS)}")
def load(instruction: Instruction, space: str, to_lds: str | None, sign: str | None, size: str) -> Step:
    if to_lds or instruction.take("lds"):
        return _load_to_lds(instruction, space, _WIDTHS[size])
    destination, *address = instruction.operands
    locate, instruction.loaded = _locator(instruction, space, address, _WIDTHS[size]), destination

    def step(waves: Waves) -> None:
        data = _gather(waves, locate)
        waves.issue("vector", instruction.line, destination)
        waves.set_lane_bytes(destination.first, widen(data, signed=sign == "s"))

    return step


def _load_to_lds(instruction: Instruction, space: str, width: int) -> Step:
    """Lanes land side by side, from M0 plus the instruction's offset."""
    if width not in (4, 16):
        raise UnsupportedInstruction("only loads of 4 and 16 bytes a lane can go to LDS")
    places = instruction.modifiers.get("offset", 0) + width * LANE
    locate = _locator(instruction, space, instruction.operands, width)

    def step(waves: Waves) -> None:
        access = lds_access(waves, instruction, (waves.scalars(M0) & 0x3FFFF) + places, width)
        in_flight = waves.batch.lds.transfer(access, select(_gather(waves, locate), waves.active))
        waves.issue("vector", instruction.line, transfer=in_flight)

    return step


@models(f"{_SPACES}_store_{one_of(_WIDTHS)}(_d16_hi)?")
def store(instruction: Instruction, space: str, size: str, high_half: str | None) -> Step:
    source, address = _split_data(space, instruction.operands)
    locate, first_byte = _locator(instruction, space, address, _WIDTHS[size]), 2 if high_half else 0

    def step(waves: Waves) -> None:
        data = waves.lane_bytes(source)[..., first_byte:]
        for memory, addresses, lanes, part in locate(waves):
            memory.write(addresses, select(data[..., part], lanes))
        waves.issue("vector", instruction.line)

    return step


@models(f"(global|flat|buffer)_atomic_{one_of(_ATOMICS)}")
def update(instruction: Instruction, space: str, name: str) -> Step:
    """With `sc0` the old value comes back: for a buffer atomic, in the data's own registers."""
    returns, width = instruction.take("sc0"), 8 if name.endswith("_x2") else 4
    destination = instruction.operands[0] if returns else None
    source, address = _split_data(space, instruction.operands[bool(returns) and space != "buffer" :])
    locate, combine = _locator(instruction, space, address, width), atomic(*_ATOMICS[name])

    def step(waves: Waves) -> None:
        (memory, addresses, lanes, _), *rest = locate(waves)
        if rest:
            raise OutOfBounds("an atomic straddles the end of its buffer")
        found = memory.update(addresses, select(waves.lane_bytes(source), lanes), width, combine)
        waves.issue("vector", instruction.line, destination)
        if destination:
            waves.set_lane_bytes(destination.first, expand(found, lanes))

    return step


@models("buffer_(wbl2|inv)")
def cache_control(instruction: Instruction, name: str) -> Step:
    """There are no caches here, but a write-back still counts as an outstanding operation."""
    for policy in _CACHE_POLICIES:
        instruction.take(policy)
    return lambda waves: waves.issue("vector", instruction.line) if name == "wbl2" else None
