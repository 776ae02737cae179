"""Wave state. Many waves execute each instruction together, as [waves, 64] arrays."""

from dataclasses import dataclass

import numpy as np

from fp4gemm.sim.decode import EXEC, Line, Operand
from fp4gemm.sim.lds import LocalMemory
from fp4gemm.sim.memory import Bytes, GlobalMemory
from fp4gemm.sim.waits import Operation, Outstanding, Queue

LANES = 64
LANE = np.arange(LANES)


@dataclass
class Batch:
    """The registers and memories of whole workgroups that run side by side."""

    vector: np.ndarray  # [registers, waves, 64] uint32
    scalar: np.ndarray  # [waves, 128] uint32
    scc: np.ndarray  # [waves] bool
    memory: GlobalMemory
    lds: LocalMemory
    scratch: Bytes
    scratch_bytes: int  # for each lane
    image_base: int
    workgroups: np.ndarray  # [waves]: the number of each one's workgroup in the grid
    modes: np.ndarray  # [waves]: the MODE register
    timer: int = 0


class Waves:
    """Those waves of a batch that are at the same instruction.

    Reads may return views of the registers: compute every result before writing the first.
    """

    def __init__(self, batch: Batch, ids: np.ndarray, outstanding: Outstanding, unknown: int = 0) -> None:
        self.batch = batch
        self.ids = ids
        self.count = len(ids)
        self.outstanding = outstanding
        self.unknown = unknown  # the registers whose values the clock has not worked out
        self.source_index = 0  # set by s_set_gpr_idx_on
        first, last = int(ids[0]), int(ids[-1])
        self._rows = slice(first, last + 1) if last - first + 1 == self.count else ids
        self.active: np.ndarray | None = None  # EXEC as [waves, 64] bools, or None when every lane is on
        self._read_exec()

    def part(self, chosen: np.ndarray) -> "Waves":
        return Waves(self.batch, self.ids[chosen], self.outstanding.copy(), self.unknown)

    def joined(self, other: "Waves") -> "Waves":
        ids = np.sort(np.concatenate([self.ids, other.ids]))
        return Waves(
            self.batch, ids, self.outstanding.joined(other.outstanding), self.unknown & other.unknown
        )

    # Scalar registers

    @property
    def scc(self) -> np.ndarray:
        return self.batch.scc[self._rows]

    @scc.setter
    def scc(self, value: np.ndarray) -> None:
        self.batch.scc[self._rows] = value

    def scalars(self, first: int, count: int = 1) -> np.ndarray:
        """[waves, count] uint32."""
        return self.batch.scalar[self._rows, first : first + count]

    def set_scalars(self, first: int, words: np.ndarray) -> None:
        stop = first + words.shape[1]
        self.batch.scalar[self._rows, first:stop] = words
        if stop > EXEC:
            self._read_exec()

    def mask(self, first: int) -> np.ndarray:
        """A register pair as [waves, 64] bools."""
        return np.unpackbits(self.scalars(first, 2).view(np.uint8), axis=1, bitorder="little").view(bool)

    def set_mask(self, first: int, bits: np.ndarray) -> None:
        """Write a bit for each lane; inactive lanes give 0."""
        bits = np.ascontiguousarray(self.spread(bits) if self.active is None else bits & self.active)
        self.set_scalars(first, np.packbits(bits, axis=1, bitorder="little").view(np.uint32))

    def _read_exec(self) -> None:
        self.active = None if self.scalars(EXEC, 2).min() == 0xFFFFFFFF else self.mask(EXEC)

    # Vector registers

    def vector(self, register: int) -> np.ndarray:
        """[waves, 64] uint32."""
        return self.batch.vector[register, self._rows]

    def vectors(self, operand: Operand) -> np.ndarray:
        """[registers, waves, 64] uint32."""
        return self.batch.vector[operand.first : operand.first + operand.count, self._rows]

    def set_vector(self, register: int, words: np.ndarray) -> None:
        """Write the active lanes."""
        if self.active is not None:
            words = np.where(self.active, words, self.vector(register))
        self.batch.vector[register, self._rows] = words

    def overwrite_vectors(self, first: int, words: np.ndarray) -> None:
        """Write [registers, waves, 64] words, whatever EXEC holds."""
        self.batch.vector[first : first + len(words), self._rows] = words

    def lane_bytes(self, operand: Operand) -> np.ndarray:
        """A copy of a run of registers as [waves, 64, bytes]."""
        return np.stack(list(self.vectors(operand)), axis=-1).view(np.uint8)

    def set_lane_bytes(self, first: int, data: np.ndarray) -> None:
        words = data.view(np.uint32)
        for position in range(words.shape[-1]):
            self.set_vector(first + position, words[..., position])

    def spread(self, values: np.ndarray) -> np.ndarray:
        """Broadcast a value that is uniform across lanes or waves to [waves, 64]."""
        shape = (self.count, LANES)
        return values if values.shape == shape else np.broadcast_to(values, shape)

    # Memory operations

    def issue(
        self, queue: Queue, line: Line, destination: Operand | None = None, transfer: np.ndarray | None = None
    ) -> None:
        registers = destination.register_set if destination else 0
        transfers = () if transfer is None else (transfer,)
        self.outstanding.issue(queue, Operation((line,), registers, transfers), self.ids)


def select(values: np.ndarray, lanes: np.ndarray | None) -> np.ndarray:
    """[waves, 64, ...] -> [n, ...] for the chosen lanes; None chooses all."""
    flat = values.reshape(-1, *values.shape[2:])
    return flat if lanes is None else flat.compress(lanes.ravel(), axis=0)


def expand(items: np.ndarray, lanes: np.ndarray | None) -> np.ndarray:
    """The inverse of `select` for [n, width] bytes, with zeros in the other lanes."""
    if lanes is None:
        return items.reshape(-1, LANES, *items.shape[1:])
    values = np.zeros((*lanes.shape, *items.shape[1:]), items.dtype)
    Bytes(values.reshape(-1)).write(np.flatnonzero(lanes) * items.shape[1], items)
    return values
