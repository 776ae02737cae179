"""What the replayed workgroups did at each moment, and at which instruction."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from fp4gemm.sim.clock.chip import MI355X
from fp4gemm.sim.clock.estimate import critical_path
from fp4gemm.sim.clock.operations import Operation, Unit
from fp4gemm.sim.clock.records import Trace
from fp4gemm.sim.clock.replay import Log, Moment, Passage, Stay

WORK = "work"


class Span(NamedTuple):
    """A time in which a workgroup's longest wave waited at one instruction, or issued several."""

    start_ns: float  # from the first wave's start
    ns: float
    activity: str  # WORK, or what it waited for
    cause: str  # the largest part of the critical path across it
    positions: tuple[int, ...]
    awaited: int | None = None  # the position of the access that it waited for


class Visit(NamedTuple):
    """One workgroup."""

    slot: int
    spans: list[Span]
    transfers: list[tuple[float, float]]  # when each was issued, and when complete

    @property
    def end_ns(self) -> float:
        return self.spans[-1].start_ns + self.spans[-1].ns


def last_units_visits(trace: Trace, operations: list[Operation]) -> tuple[list[Visit], float]:
    """The workgroups of the compute unit that finishes last, and when HBM has finished too."""
    log = Log()
    critical_path(trace, MI355X, log)
    stays = [stay for stay in log.stays if stay.passages]
    last = max(stays, key=lambda stay: _end(stay)[0])
    visits = [
        Visit(
            stay.slot,
            [span for span in _spans(stay, operations) if span.ns > 0],
            [(each.work[0], each.landed[0]) for each in stay.passages if each.landed],
        )
        for stay in stays
        if stay.unit == last.unit
    ]
    return visits, log.end_ns


def _end(stay: Stay) -> Moment:
    landed = [each.landed for each in stay.passages if each.landed]
    return max([stay.passages[-1].access, *landed[-1:]], key=lambda moment: moment[0])


def _spans(stay: Stay, operations: list[Operation]) -> Iterator[Span]:
    transfers: list[Passage] = []
    scalar_load = None
    for passage in stay.passages:
        stretch, (for_loads, for_lds, for_scalars) = passage.stretch, passage.stretch.waits_at
        if stretch.vmcnt is not None:
            awaited = _slowest(transfers, len(transfers) - 1 - stretch.vmcnt)
            yield _span(passage.began, passage.loads, "global memory", (for_loads,), awaited)
        if stretch.awaited_lds:
            yield _span(passage.loads, passage.lds, "LDS", (for_lds,), stretch.awaited_lds.position)
        if stretch.awaits_scalars:
            yield _span(passage.lds, passage.scalars, "a scalar load", (for_scalars,), scalar_load)
        if stretch.barrier:
            barrier = next(at for at in stretch.positions if operations[at].unit is Unit.BARRIER)
            yield _span(passage.scalars, passage.barrier, "a barrier", (barrier,))
        yield _span(passage.barrier, passage.code, "code fetch", stretch.positions)
        yield _span(passage.code, passage.work, WORK, stretch.positions)
        yield _span(passage.work, passage.access, "the address unit", stretch.positions[-1:])
        if stretch.loads_scalars:
            scalar_load = stretch.positions[-1]
        elif stretch.transfer:
            transfers.append(passage)
    if transfers:  # a wave ends only when its stores have landed
        last = stay.passages[-1]
        awaited = _slowest(transfers, len(transfers) - 1)
        yield _span(last.access, _end(stay), "global memory", last.stretch.positions[-1:], awaited)


def _slowest(transfers: list[Passage], index: int) -> int:
    """Transfers return in order, so the one that is waited for may itself be held up by an earlier one."""
    while index and transfers[index - 1].landed is transfers[index].landed:
        index -= 1
    return transfers[index].stretch.positions[-1]


def _span(
    start: Moment, end: Moment, activity: str, positions: tuple[int, ...], awaited: int | None = None
) -> Span:
    spent: dict[str, float] = defaultdict(float)
    moment = end
    while moment[0] > start[0]:
        ns, (label, _), moment = moment
        spent[label] += ns - max(moment[0], start[0])
    cause = max(spent, key=spent.__getitem__, default="")
    return Span(start[0], end[0] - start[0], activity, cause, positions, awaited)
