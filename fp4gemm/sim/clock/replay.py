"""Replaying workgroups on a few compute units, each workgroup as one of its waves.

Every unit of the chip is a queue that serves requests in turn. Every moment remembers the one that it had to
wait for, so the last leads back along the critical path, which says where the time went.
"""

import heapq
from collections import defaultdict, deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fp4gemm.sim.clock.chip import CYCLE_NS, L1_BYTES, LINE_BYTES, SIMDS, Chip
from fp4gemm.sim.clock.records import Stretch, Trace, Transfer

_MFMA_LEAD = 16  # cycles that a wave may run ahead of its matrix core
_ADDRESS_LEAD = 256  # and of the address unit

# What time went to, and the constant of the chip that it is proportional to: none, if it is cycles.
Cause = tuple[str, str | None]
Moment = tuple[float, Cause, Any]  # nanoseconds, the cause of the time since the moment before, that moment
_START: Moment = (0.0, ("", None), None)


def _after(moment: Moment, ns: float, label: str, constant: str | None = None) -> Moment:
    return moment[0] + ns, (label, constant), moment


def _later(first: Moment, second: Moment) -> Moment:
    return first if first[0] >= second[0] else second


class Passage(NamedTuple):
    """A workgroup's way through one stretch: each moment is when it had got past that step."""

    stretch: Stretch
    began: Moment
    loads: Moment
    lds: Moment
    scalars: Moment
    barrier: Moment
    code: Moment
    work: Moment
    access: Moment
    landed: Moment | None  # when its transfer, and every one before it, was complete


class Stay(NamedTuple):
    """One workgroup's time on a compute unit."""

    unit: int
    slot: int  # among those of all the units
    passages: list[Passage]


@dataclass
class Log:
    """What the latest replay did."""

    stays: list[Stay] = field(default_factory=list)
    end_ns: float = 0.0


class _Queue:
    def __init__(self) -> None:
        self.free = _START

    def serve(self, arrival: Moment, ns: float, label: str, constant: str | None = None) -> Moment:
        self.free = _after(_later(arrival, self.free), ns, label, constant)
        return self.free


class _InFlight:
    """The bytes that the chip has asked of HBM, and not yet had."""

    def __init__(self) -> None:
        self.requests: list[tuple[float, float]] = []  # a heap of when each lands, and its bytes
        self.bytes = 0.0

    def at(self, ns: float) -> float:
        while self.requests and self.requests[0][0] <= ns:
            self.bytes -= heapq.heappop(self.requests)[1]
        return self.bytes

    def add(self, size: float, until_ns: float) -> None:
        heapq.heappush(self.requests, (until_ns, size))
        self.bytes += size


class _ComputeUnit:
    def __init__(self) -> None:
        self.valu, self.mfma, self.lds, self.addresses, self.l1 = (_Queue() for _ in range(5))


class Replay:
    """`weight` is how many of the launch's workgroups use the memory system for each one replayed."""

    def __init__(self, chip: Chip, trace: Trace, units: int, weight: float, log: Log | None) -> None:
        self.chip, self.weight, self.log = chip, weight, log
        self.waves, self.resident, self.warm = trace.waves, trace.resident, trace.warm
        self.units = [_ComputeUnit() for _ in range(units)]
        self.fabric, self.hbm_reads, self.in_flight = _Queue(), _Queue(), _InFlight()
        # Writes drain behind the reads and stall no wave, but the launch ends only when HBM has done both.
        self.hbm = _Queue()
        small = self.waves < SIMDS and self.resident > 1  # such workgroups settle on different SIMDs
        self.waves_on_simd = self.waves / SIMDS if small else -(-self.waves // SIMDS)

    def run(self, workgroups: Sequence[list[Stretch]]) -> dict[Cause, float]:
        """The nanoseconds of the critical path, by cause."""
        waiting, end = deque(workgroups), _START
        if self.log:
            self.log.stays.clear()
        slots = range(min(len(self.units) * self.resident, len(waiting)))
        running = [(0.0, slot, self._workgroup(waiting.popleft(), slot, _START)) for slot in slots]
        while running:
            _, slot, workgroup = running[0]
            try:
                heapq.heapreplace(running, (next(workgroup), slot, workgroup))
            except StopIteration as finished:
                heapq.heappop(running)
                end = _later(end, finished.value)
                if waiting:
                    following = self._workgroup(waiting.popleft(), slot, finished.value)
                    heapq.heappush(running, (finished.value[0], slot, following))
        end = _later(end, self.hbm.free)
        if self.log:
            self.log.end_ns = end[0]
        spent: dict[Cause, float] = defaultdict(float)
        while end is not _START:
            ns, cause, end = end
            spent[cause] += ns - end[0]
        return spent

    def _workgroup(self, path: list[Stretch], slot: int, now: Moment) -> Generator[float, None, Moment]:
        """Yields the time whenever it is about to use a queue, so that the earliest workgroup goes first."""
        chip, cold, stay = self.chip, now is _START, Stay(slot % len(self.units), slot, [])
        unit = self.units[stay.unit]
        if self.log is not None:
            self.log.stays.append(stay)
        landed: list[Moment] = []
        lds_ends: dict[int, tuple[Moment, Moment]] = {}  # of a stretch's issue, and of its LDS work
        scalars = last_landed = now
        for index, stretch in enumerate(path):
            began = now
            if stretch.vmcnt is not None:
                now = _later(now, landed[-1 - stretch.vmcnt])
            past_loads = now
            if wait := stretch.awaited_lds:
                issued, served = lds_ends[index - wait.stretches_back]
                issued = _after(issued, -wait.issue_cycles_after * CYCLE_NS, "instruction issue")
                served = _after(served, -wait.lds_cycles_after * self.waves * CYCLE_NS, "LDS bandwidth")
                now = _later(
                    now, _after(_later(issued, served), chip.lds_latency, "LDS latency", "lds_latency")
                )
            past_lds = now
            if stretch.awaits_scalars:
                now = _later(now, scalars)
            past_scalars = now
            if stretch.barrier:
                now = _after(now, chip.barrier, "barriers", "barrier")
            past_barrier = now
            if cold and stretch.new_code_bytes:
                now = _after(
                    now, stretch.new_code_bytes / LINE_BYTES * chip.code_line, "code fetch", "code_line"
                )
            yield now[0]

            start = now
            now = worked = self._compute(stretch, unit, start)
            if stretch.lds_cycles:
                busy = stretch.lds_cycles * self.waves * CYCLE_NS
                lds_ends[index] = now, unit.lds.serve(start, busy, "LDS bandwidth")
            if stretch.loads_scalars:
                scalars = self._fetch(now, 1, missing=cold)
            elif stretch.transfer:
                yield now[0]
                now, arrival = self._transfer(stretch.transfer, unit, now, cold)
                landed.append(last_landed := _later(last_landed, arrival))  # they return in order
            if self.log is not None:
                waits = began, past_loads, past_lds, past_scalars, past_barrier, start
                stay.passages.append(Passage(stretch, *waits, worked, now, stretch.transfer and last_landed))
        now = _later(now, last_landed)
        yield now[0]
        return now

    def _compute(self, stretch: Stretch, unit: _ComputeUnit, start: Moment) -> Moment:
        end = _after(start, stretch.issue_cycles * CYCLE_NS, "instruction issue")
        if stretch.valu_cycles:
            busy = stretch.valu_cycles * self.waves_on_simd * CYCLE_NS
            end = _later(end, unit.valu.serve(start, busy, "vector ALU"))
        if stretch.mfma_cycles:
            done = unit.mfma.serve(start, stretch.mfma_cycles * self.waves_on_simd * CYCLE_NS, "matrix cores")
            end = _later(end, _after(done, -_MFMA_LEAD * CYCLE_NS, "matrix cores"))
        return end

    def _transfer(
        self, transfer: Transfer, unit: _ComputeUnit, now: Moment, cold: bool
    ) -> tuple[Moment, Moment]:
        """When the wave can go on, and when the access is complete."""
        sent = unit.addresses.serve(now, transfer.address_cycles * CYCLE_NS, "address unit")
        now = _later(now, _after(sent, -_ADDRESS_LEAD * CYCLE_NS, "address unit"))
        if transfer.written_bytes:
            written, chip = transfer.written_bytes, self.chip
            self.hbm.serve(
                now, written * self.weight * chip.hbm_written_byte, "HBM writes", "hbm_written_byte"
            )
            sent = _later(
                sent, unit.l1.serve(now, written * chip.stored_byte, "store bandwidth", "stored_byte")
            )
            return now, self._fetch(sent, 1, missing=0)
        if not transfer.l1_fill_bytes:
            return now, sent
        return now, self._load(transfer, unit, now, sent, cold)

    def _load(self, transfer: Transfer, unit: _ComputeUnit, now: Moment, sent: Moment, cold: bool) -> Moment:
        chip, start = self.chip, _later(now, unit.l1.free)
        # Workgroups that share a line run side by side, so all of them wait for the one that fetches it.
        missing = 1 if cold else 1 - transfer.waiting_bytes / transfer.l1_fill_bytes
        crowd = self.in_flight.at(start[0])
        # The lines hold their share of L1 for the whole round trip, which caps a compute unit's bandwidth.
        unit.l1.free = self._fetch(
            start, transfer.l1_fill_bytes / L1_BYTES, missing, crowd, "loads in flight"
        )
        done = self._fetch(_later(start, sent), 1, missing, crowd)
        missed, from_hbm = transfer.l2_miss_bytes * self.weight, transfer.hbm_bytes * self.weight
        served = self.fabric.serve(start, missed * chip.fabric_byte, "fabric bandwidth", "fabric_byte")
        if not self.warm:
            self.in_flight.add(from_hbm, done[0])
            self.hbm.serve(start, from_hbm * chip.hbm_read_byte, "HBM reads", "hbm_read_byte")
            served = _later(
                served,
                self.hbm_reads.serve(start, from_hbm * chip.hbm_read_byte, "HBM reads", "hbm_read_byte"),
            )
        return _later(done, self._fetch(served, 1, missing))

    def _fetch(
        self, start: Moment, trips: float, missing: float, crowd: float = 0, label: str = "memory latency"
    ) -> Moment:
        """After so many round trips to L2, of which a share is `missing` there."""
        chip = self.chip
        end = _after(start, trips * chip.l2_latency, label, "l2_latency")
        if missing:
            end = _after(end, trips * missing * chip.fabric_latency, label, "fabric_latency")
            if not self.warm:
                end = _after(end, trips * missing * chip.hbm_latency, label, "hbm_latency")
                end = _after(end, trips * missing * crowd * chip.crowding_byte, label, "crowding_byte")
        return end
