"""The local data share of each workgroup in a batch, and the check for races in it.

Waves run in lockstep here, which would hide a missing barrier. So accesses are logged, and at each barrier
the log is searched for bytes that one wave wrote and another used.
"""

from dataclasses import dataclass

import numpy as np

from fp4gemm.sim.decode import Line
from fp4gemm.sim.errors import MissingBarrier, MissingWait, OutOfBounds
from fp4gemm.sim.memory import Bytes, Combine

_UNWRITTEN = 0xFF  # a NaN in every float format, the scales' included
_NOBODY = -1


@dataclass(eq=False)
class Access:
    """One instruction's use of LDS. Each array has an entry for every active lane."""

    line: Line
    waves: np.ndarray
    offsets: np.ndarray  # into the whole batch's LDS
    width: int
    span: range  # the addresses touched, within a workgroup
    stored: np.ndarray | None = None
    atomic: bool = False
    in_flight: np.ndarray | None = None  # of a write from global memory: the batch's waves yet to wait for it

    def overlaps(self, other: "Access") -> bool:
        return self.span.start < other.span.stop and other.span.start < self.span.stop

    def cells(self, size: int) -> np.ndarray:
        """[lanes, width / size] numbers of the `size`-byte cells touched."""
        return (self.offsets // size)[:, None] + np.arange(self.width // size)

    def only(self, lanes: np.ndarray) -> "Access":
        return Access(
            self.line, self.waves[lanes], self.offsets[lanes], self.width, self.span, in_flight=self.in_flight
        )


class LocalMemory:
    def __init__(self, size: int, workgroups: int, waves_per_workgroup: int) -> None:
        self.size = size
        self._stride = -(-size // 16) * 16
        self._waves_per_workgroup = waves_per_workgroup
        self._wave_count = workgroups * waves_per_workgroup
        self._bytes = Bytes(np.full(workgroups * self._stride, _UNWRITTEN, np.uint8))
        self._reads: list[Access] = []
        self._writes: list[Access] = []
        self._transfers: list[Access] = []  # writes from global memory that may not have landed

    def access(self, line: Line, waves: np.ndarray, addresses: np.ndarray, width: int) -> Access:
        """Check the bounds of an access, given each active lane's wave and address."""
        span = range(int(addresses.min()), int(addresses.max()) + width) if addresses.size else range(0)
        if span.stop > self.size:
            raise OutOfBounds(
                f"{width} bytes at LDS address {span.stop - width}, but the workgroup has {self.size} bytes"
            )
        return Access(line, waves, waves // self._waves_per_workgroup * self._stride + addresses, width, span)

    def read(self, access: Access) -> np.ndarray:
        self._check_landed(access)
        self._reads.append(access)
        return self._bytes.read(access.offsets, access.width)

    def write(self, access: Access, items: np.ndarray) -> None:
        self._check_landed(access)
        self._store(access, items)

    def transfer(self, access: Access, items: np.ndarray) -> np.ndarray:
        """Write loaded data. Returns a flag for each wave, to be cleared when that wave has waited for it."""
        access.in_flight = np.zeros(self._wave_count, bool)
        access.in_flight[access.waves] = True
        self._transfers.append(access)
        self._store(access, items)
        return access.in_flight

    def update(self, access: Access, operands: np.ndarray, combine: Combine) -> np.ndarray:
        self._check_landed(access)
        access.atomic = True
        self._writes.append(access)
        return self._bytes.update(access.offsets, operands, access.width, combine)

    def barrier(self) -> None:
        """Every live wave is at a barrier, or all have ended."""
        if self._writes and self._waves_per_workgroup > 1:
            self._check_races()
        self.forget_accesses()

    def forget_accesses(self) -> None:
        self._reads, self._writes = [], []

    def _store(self, access: Access, items: np.ndarray) -> None:
        access.stored = items
        self._writes.append(access)
        self._bytes.write(access.offsets, items)

    def _check_landed(self, access: Access) -> None:
        self._transfers = [each for each in self._transfers if each.in_flight.any()]  # type: ignore[union-attr]
        for transfer in self._transfers:
            if transfer.overlaps(access):
                late = transfer.only(transfer.in_flight[transfer.waves])  # type: ignore[index]
                size = _cell_size([late, access])
                if np.isin(access.cells(size), late.cells(size), kind="table").any():
                    raise MissingWait(f"these LDS bytes are still being loaded by {transfer.line}")

    def _check_races(self) -> None:
        reads = [read for read in self._reads if any(read.overlaps(write) for write in self._writes)]
        size = _cell_size(reads + self._writes)
        last_writer = np.full(self._bytes.data.size // size, _NOBODY, np.int16)
        for write in self._writes:
            last_writer[write.cells(size)] = write.waves[:, None]
        for access in reads + self._writes:
            writers = last_writer[access.cells(size)]
            shared = (writers != access.waves[:, None]) & (writers != _NOBODY)
            if shared.any():
                self._check_sharing(access, shared, size)

    def _check_sharing(self, access: Access, shared: np.ndarray, size: int) -> None:
        """Other waves wrote some cells of this access. That is a race unless their order cannot matter."""
        cells = access.cells(size)
        if access.stored is not None:
            # Compilers let several waves store the same value.
            differs = self._bytes.read(access.offsets, access.width) != access.stored
            shared = shared & differs.reshape(*cells.shape, size).any(-1)
        waves, cells = np.broadcast_to(access.waves[:, None], cells.shape)[shared], cells[shared]
        if cells.size == 0:
            return
        for write in self._writes:
            if (write.atomic and access.atomic) or not write.overlaps(access):
                continue
            written = write.cells(size)
            for writer in range(self._waves_per_workgroup):
                by_writer = write.waves % self._waves_per_workgroup == writer
                clash = np.isin(cells, written[by_writer]) & (waves % self._waves_per_workgroup != writer)
                if clash.any():
                    raise MissingBarrier(
                        f"wave {writer} writes LDS address {cells[clash][0] * size % self._stride} with "
                        f"{write.line} and wave {waves[clash][0] % self._waves_per_workgroup} uses it with "
                        f"{access.line}, with no barrier between them"
                    )


def _cell_size(accesses: list[Access]) -> int:
    """The largest unit that every access covers wholly or not at all."""
    bits = 16
    for access in accesses:
        bits |= access.width | int(np.bitwise_or.reduce(access.offsets))
    return bits & -bits
