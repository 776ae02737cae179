"""The local data share of each workgroup in a batch, and the check for races in it.

Waves run in lockstep here, which would hide a missing barrier. So accesses are logged, and at each barrier
the log is searched for bytes that one wave wrote and another used.
"""

from dataclasses import dataclass

import numpy as np

from fp4gemm.sim.decode import Line
from fp4gemm.sim.errors import MissingBarrier, MissingWait, OutOfBounds
from fp4gemm.sim.loops import call_loop
from fp4gemm.sim.memory import Bytes, Combine

_UNWRITTEN = 0xFF  # a NaN in every float format, the scales' included
_MOST_TRANSFERS_KEPT = 128


@dataclass(eq=False)
class Access:
    """One instruction's use of LDS."""

    line: Line
    waves: np.ndarray
    lanes: np.ndarray  # how many of each wave's take part
    offsets: np.ndarray  # for each of those, into the whole batch's LDS
    width: int
    span: range  # the addresses touched, within a workgroup
    stored: np.ndarray | None = None
    atomic: bool = False
    in_flight: np.ndarray | None = None  # of a write from global memory: the batch's waves yet to wait for it

    def overlaps(self, other: "Access") -> bool:
        return self.span.start < other.span.stop and other.span.start < self.span.stop

    def bytes_used(self) -> tuple[np.ndarray, np.ndarray]:
        """The wave and the offset of each byte, both as [lanes, width]."""
        offsets = self.offsets[:, None] + np.arange(self.width)
        return np.broadcast_to(np.repeat(self.waves, self.lanes)[:, None], offsets.shape), offsets


class LocalMemory:
    def __init__(self, size: int, workgroups: int, waves_per_workgroup: int) -> None:
        self.size = size
        self._stride = -(-size // 16) * 16
        self._waves_per_workgroup = waves_per_workgroup
        self._wave_count = workgroups * waves_per_workgroup
        self._bytes = Bytes(np.full(workgroups * self._stride, _UNWRITTEN, np.uint8))
        # For each byte: 1 + the wave of the workgroup that wrote it, during a check, and otherwise 0.
        self._owners = np.zeros(workgroups * self._stride, np.uint8)
        self._reads: list[Access] = []
        self._writes: list[Access] = []
        self._transfers: list[Access] = []  # writes from global memory that may not have landed

    def access(
        self, line: Line, waves: np.ndarray, addresses: np.ndarray, active: np.ndarray | None, width: int
    ) -> Access:
        """Check the bounds of an access at [waves, 64] addresses."""
        offsets = (waves // self._waves_per_workgroup * self._stride)[:, None] + addresses
        if active is None:
            lanes, offsets = np.full(len(waves), addresses.shape[1]), offsets.ravel()
        else:
            lanes, offsets, addresses = active.sum(1), offsets[active], addresses[active]
        span = range(int(addresses.min()), int(addresses.max()) + width) if addresses.size else range(0)
        if span.stop > self.size:
            raise OutOfBounds(
                f"{width} bytes at LDS address {span.stop - width}, but the workgroup has {self.size} bytes"
            )
        return Access(line, waves, lanes, offsets, width, span)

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
        access.in_flight[access.waves[access.lanes > 0]] = True
        if len(self._transfers) >= _MOST_TRANSFERS_KEPT:
            self._forget_landed()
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

    def _mark(self, access: Access, marks: np.ndarray) -> None:
        call_loop("mark", self._owners, access.offsets, access.lanes, marks, len(marks), access.width)

    def _meets_other_mark(self, access: Access, marks: np.ndarray) -> bool:
        places = self._owners, access.offsets, access.lanes
        return call_loop("meets_other_mark", *places, marks, len(marks), access.width)

    def _forget_landed(self) -> None:
        self._transfers = [each for each in self._transfers if each.in_flight.any()]  # type: ignore[union-attr]

    def _check_landed(self, access: Access) -> None:
        if any(map(access.overlaps, self._transfers)):
            self._forget_landed()
        for transfer in filter(access.overlaps, self._transfers):
            late = transfer.in_flight[transfer.waves]  # type: ignore[index]
            self._mark(transfer, np.where(late, 1, -1))
            if self._meets_other_mark(access, np.zeros_like(access.waves)):
                raise MissingWait(f"these LDS bytes are still being loaded by {transfer.line}")
            self._mark(transfer, late - 1)

    def _check_races(self) -> None:
        for write in self._writes:
            self._mark(write, write.waves % self._waves_per_workgroup + 1)
        reads = [read for read in self._reads if any(map(read.overlaps, self._writes))]
        for access in reads + self._writes:
            if self._meets_other_mark(access, access.waves % self._waves_per_workgroup + 1):
                self._check_sharing(access)
        for write in self._writes:
            self._mark(write, np.zeros_like(write.waves))

    def _check_sharing(self, access: Access) -> None:
        """Other waves wrote some bytes of this access. That is a race unless their order cannot matter."""
        differs = None
        if access.stored is not None:  # compilers let several waves store the same value
            differs = self._bytes.read(access.offsets, access.width) != access.stored
            if not differs.any():
                return
        waves, offsets = access.bytes_used()
        waves, owners = waves % self._waves_per_workgroup, self._owners[offsets]
        shared = (owners != 0) & (owners != waves + 1) & (True if differs is None else differs)
        waves, offsets = waves[shared], offsets[shared]
        for write in self._writes:
            if (write.atomic and access.atomic) or not write.overlaps(access):
                continue
            writers, written = write.bytes_used()
            for writer in range(self._waves_per_workgroup):
                by_writer = written[writers % self._waves_per_workgroup == writer]
                if (clash := np.isin(offsets, by_writer) & (waves != writer)).any():
                    raise MissingBarrier(
                        f"wave {writer} writes LDS address {offsets[clash][0] % self._stride} with "
                        f"{write.line} and wave {waves[clash][0]} uses it with {access.line}, with no "
                        "barrier between them"
                    )
