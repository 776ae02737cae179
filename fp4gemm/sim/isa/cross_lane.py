"""Moving values between lanes: DPP, lane reads and writes, swaps, and the LDS unit's permutes."""

from collections.abc import Callable

import numpy as np

from fp4gemm.sim.decode import Instruction
from fp4gemm.sim.errors import UnsupportedInstruction
from fp4gemm.sim.isa.operands import Reader, Writer, reader, scalar_writer
from fp4gemm.sim.isa.registry import Step, models
from fp4gemm.sim.waves import LANE, LANES, Waves

_IN_ROW = LANE & 15
_ROW_START = LANE & ~15
_NO_LANE = -1

# For each DPP control, the lane that each lane reads.
_DPP_SOURCES: dict[str, Callable[..., np.ndarray]] = {
    "quad_perm": lambda order: LANE & ~3 | np.array(order)[LANE & 3],
    "row_shl": lambda by: np.where(_IN_ROW + by < 16, LANE + by, _NO_LANE),
    "row_shr": lambda by: np.where(_IN_ROW - by >= 0, LANE - by, _NO_LANE),
    "row_ror": lambda by: _ROW_START | _IN_ROW - by & 15,
    "wave_shl": lambda _: np.where(LANE < 63, LANE + 1, _NO_LANE),
    "wave_shr": lambda _: LANE - 1,
    "wave_rol": lambda _: LANE + 1 & 63,
    "wave_ror": lambda _: LANE - 1 & 63,
    "row_mirror": lambda _: LANE ^ 15,
    "row_half_mirror": lambda _: LANE ^ 7,
    "row_bcast": lambda lane: _ROW_START - 1 if lane == 15 else np.where(LANE >= 32, 31, _NO_LANE),
    "row_newbcast": lambda lane: _ROW_START | lane,
}


def data_parallel(
    instruction: Instruction, function: Callable[..., np.ndarray], sources: list[Reader], write: Writer
) -> Step:
    """DPP: the first source comes from another lane.

    Where that lane is missing or inactive, `bound_ctrl` reads zero; without it the result is not written.
    """
    control = next((name for name in _DPP_SOURCES if name in instruction.modifiers), None)
    if control is None or instruction.operands[0].count != 1:
        raise UnsupportedInstruction("unknown form of DPP")
    origin = _DPP_SOURCES[control](instruction.take(control))
    exists = origin != _NO_LANE
    enabled = (
        instruction.take("row_mask") >> (LANE >> 4) & instruction.take("bank_mask") >> (_IN_ROW >> 2) & 1 == 1
    )
    reads_zero, register = instruction.take("bound_ctrl", None) is not None, instruction.operands[0].first
    read_first, *others = sources

    def step(waves: Waves) -> None:
        valid = exists if waves.active is None else exists & waves.active[:, origin]
        moved = read_first(waves).take(origin, axis=1)
        if not valid.all():
            moved = np.where(valid, moved, 0)
        written = enabled if reads_zero else enabled & valid
        before = None if written.all() else waves.vector(register).copy()
        write(waves, function(moved, *[read(waves) for read in others]))
        if before is not None:
            waves.set_vector(register, np.where(written, waves.vector(register), before))

    return step


@models("v_read(first)?lane_b32")
def read_lane(instruction: Instruction, first: str | None) -> Step:
    write, read = scalar_writer(instruction.operands[0]), reader(instruction.operands[1])

    def first_active(waves: Waves) -> np.ndarray:
        return np.zeros((1, 1), int) if waves.active is None else waves.active.argmax(1, keepdims=True)

    read_index = first_active if first else reader(instruction.operands[2])
    return lambda waves: write(
        waves, np.take_along_axis(waves.spread(read(waves)), read_index(waves) & 63, 1)
    )


@models("v_writelane_b32")
def write_lane(instruction: Instruction) -> Step:
    destination, value, lane = instruction.operands
    read_value, read_index = reader(value), reader(lane)

    def step(waves: Waves) -> None:
        words = np.where(read_index(waves) & 63 == LANE, read_value(waves), waves.vectors(destination))
        waves.overwrite_vectors(destination.first, words)

    return step


@models("v_permlane(16|32)_swap_b32")
def swap_rows(instruction: Instruction, row_size: str) -> Step:
    """The odd rows of the first register change places with the even rows of the second."""
    first, second = (operand.first for operand in instruction.operands)

    def step(waves: Waves) -> None:
        if waves.active is not None and (waves.active != waves.active[:, LANE ^ int(row_size)]).any():
            raise UnsupportedInstruction("a swap between an active and an inactive lane")
        a, b = (waves.vector(each).reshape(waves.count, -1, 2, int(row_size)) for each in (first, second))
        evens, odds = (np.stack([a[:, :, row], b[:, :, row]], axis=2).reshape(-1, LANES) for row in (0, 1))
        waves.set_vector(first, evens)
        waves.set_vector(second, odds)

    return step


def _pull(instruction: Instruction, read_origin: Reader) -> Step:
    """Each lane takes another's value, or zero if that lane is inactive. No LDS is touched."""
    destination, read = instruction.operands[0], reader(instruction.operands[-1])
    instruction.loaded = destination

    def step(waves: Waves) -> None:
        offered = read(waves) if waves.active is None else read(waves) * waves.active
        origin = read_origin(waves) + LANES * np.arange(waves.count)[:, None]
        waves.issue("lds", instruction.line, destination)
        waves.set_vector(destination.first, offered.take(origin))

    return step


@models("ds_bpermute_b32")
def backward_permute(instruction: Instruction) -> Step:
    read_address, offset = reader(instruction.operands[1]), instruction.take("offset")
    return _pull(instruction, lambda waves: read_address(waves) + offset >> 2 & 63)


@models("ds_swizzle_b32")
def swizzle(instruction: Instruction) -> Step:
    instruction.take("offset")  # printed as a macro; the encoding is simpler
    pattern = instruction.line.words[0] & 0xFFFF
    if pattern >> 8 == 0x80:
        origin = LANE & ~3 | pattern >> 2 * (LANE & 3) & 3
    elif pattern < 0x8000:
        keep, force, flip = (pattern >> shift & 31 for shift in (0, 5, 10))
        origin = LANE & 32 | (LANE & keep | force) ^ flip
    else:
        raise UnsupportedInstruction("the rotate and FFT swizzles are not modelled")
    return _pull(instruction, lambda waves: origin)


@models("ds_permute_b32")
def forward_permute(instruction: Instruction) -> Step:
    """Each active lane sends its value; the highest sender wins, and a lane that gets none reads zero."""
    destination, address, value = instruction.operands
    offset, instruction.loaded = instruction.take("offset"), destination

    def step(waves: Waves) -> None:
        wave, lane = np.nonzero(np.ones((waves.count, LANES)) if waves.active is None else waves.active)
        target = waves.vector(address.first)[wave, lane] + offset >> 2 & 63
        received = np.zeros((waves.count, LANES), np.uint32)
        received[wave, target] = waves.vector(value.first)[wave, lane]
        waves.issue("lds", instruction.line, destination)
        waves.set_vector(destination.first, received)

    return step
