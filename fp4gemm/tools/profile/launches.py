"""A launch's profile: what it holds and moves, and its estimated time by instruction and by source line."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from fp4gemm.problem import Problem
from fp4gemm.sim import COMPUTE_UNITS, ClockError, KernelEstimate, Launch, Resources, Run
from fp4gemm.sim.clock.chip import HBM_PEAK_TBS, SIMDS
from fp4gemm.sim.clock.estimate import mfma_ns
from fp4gemm.sim.clock.operations import Operation, operations_of
from fp4gemm.sim.clock.records import Trace
from fp4gemm.sim.clock.timeline import WORK, Span, Visit, last_units_visits
from fp4gemm.sim.clock.trace import occupancy_limits
from fp4gemm.tools.estimate.calls import estimate_of
from fp4gemm.tools.profile.places import SUBMISSION_NAME, Place, places_of

# Parts of a launch's time in which no wave is at any instruction.
OUTSIDE_WAVES = "launch", "power limit"
HBM_DRAIN = "HBM finishing"
Key = TypeVar("Key")


@dataclass
class InstructionTime:
    """Of the workgroups that follow each other in the place that finishes last."""

    address: int
    text: str
    place: Place | None
    visits: int = 0
    work_us: float = 0  # issuing it, fetching it, or waiting for a busy unit to take it
    stall_us: float = 0


class Stall(NamedTuple):
    """The waits of one kind at one line of source, or at one instruction if there is no source."""

    us: float
    times: int
    waits_for: str
    cause: str
    at: InstructionTime  # the longest waited at
    awaited: InstructionTime | None


class Occupancy(NamedTuple):
    workgroups_per_unit: int
    waves_per_simd: float
    limited_by: str
    units_used: int


class Roofline(NamedTuple):
    """The bytes are those that reach HBM. The FLOPs are the MFMAs', padding included."""

    hbm_bytes: float
    flops: float
    tb_per_s: float
    peak_tb_per_s: float
    tflop_per_s: float
    peak_tflop_per_s: float  # for this mix of MFMAs
    least_us: float


@dataclass
class LaunchProfile:
    name: str
    grid: tuple[int, int, int]
    resources: Resources
    occupancy: Occupancy
    estimate: KernelEstimate
    roofline: Roofline
    instructions: list[InstructionTime]
    stalls: list[Stall]  # longest first
    other_us: dict[str, float]  # the rest of the estimate
    visits: list[Visit]  # of a long launch of like workgroups, only the first rounds


class CallProfile(NamedTuple):
    problem: Problem
    error: ClockError
    launches: list[LaunchProfile]

    @property
    def us(self) -> float:
        return sum(launch.estimate.us for launch in self.launches)


def profile_call(run: Run, problem: Problem, submission: str = SUBMISSION_NAME) -> CallProfile:
    launches = [profile_launch(launch, submission) for launch in run.launches]
    return CallProfile(problem, estimate_of(run, problem.op).error, launches)


def profile_launch(launch: Launch, submission: str = SUBMISSION_NAME) -> LaunchProfile:
    trace, estimate, operations = launch.trace, launch.estimate, operations_of(launch.kernel)
    assert trace is not None and estimate is not None
    instructions = [
        InstructionTime(line.address, f"{line.mnemonic} {line.arguments}".strip(), place)
        for line, place in zip(launch.kernel.lines, places_of(launch.kernel, submission), strict=True)
    ]
    visits, whole = last_units_visits(trace, operations)
    last = max(visits, key=lambda visit: visit.end_ns)
    spans = [span for visit in visits if visit.slot == last.slot for span in visit.spans]
    other_us = {name: estimate.causes.get(name, 0.0) for name in OUTSIDE_WAVES}
    us_per_ns = (estimate.us - sum(other_us.values())) / whole
    stalls = _charge(spans, us_per_ns, instructions, operations)
    other_us[HBM_DRAIN] = (whole - last.end_ns) * us_per_ns
    other_us["code fetch"] = us_per_ns * sum(span.ns for span in spans if span.activity == "code fetch")
    other_us[WORK] = us_per_ns * sum(span.ns for span in spans if span.activity == WORK)
    occupancy, roofline = _occupancy(launch.resources, trace), _roofline(trace, operations, estimate.us)
    times = instructions, stalls, other_us, visits
    return LaunchProfile(launch.name, launch.grid, launch.resources, occupancy, estimate, roofline, *times)


def _charge(
    spans: Iterable[Span], us_per_ns: float, instructions: list[InstructionTime], operations: list[Operation]
) -> list[Stall]:
    """Adds each span's time to its instructions, and gathers the waits."""
    waits: dict[tuple[Place | int, str], list[Span]] = defaultdict(list)
    for span in spans:
        if span.activity in (WORK, "code fetch"):
            shares = [operations[at].cycles if span.activity == WORK else 1 for at in span.positions]
            us_per_share = span.ns * us_per_ns / sum(shares)
            for at, share in zip(span.positions, shares, strict=True):
                instructions[at].work_us += share * us_per_share
                instructions[at].visits += span.activity == WORK
        else:
            (at,) = span.positions
            instructions[at].stall_us += span.ns * us_per_ns
            waits[instructions[at].place or at, span.activity].append(span)

    def stall(alike: list[Span]) -> Stall:
        cause, (at, awaited) = (
            _longest((span.cause, span.ns) for span in alike),
            _longest(((span.positions[0], span.awaited), span.ns) for span in alike),
        )
        us, load = (
            us_per_ns * sum(span.ns for span in alike),
            None if awaited is None else instructions[awaited],
        )
        return Stall(us, len(alike), alike[0].activity, cause, instructions[at], load)

    return sorted(map(stall, waits.values()), key=lambda each: -each.us)


def _longest(times: Iterable[tuple[Key, float]]) -> Key:
    totals: dict[Key, float] = defaultdict(float)
    for key, ns in times:
        totals[key] += ns
    return max(totals, key=totals.__getitem__)


def _occupancy(resources: Resources, trace: Trace) -> Occupancy:
    limits = occupancy_limits(resources) | {"the grid": -(-resources.workgroups // COMPUTE_UNITS)}
    workgroups = max(1, min(limits.values()))
    limit = min(limits, key=limits.__getitem__)
    return Occupancy(
        workgroups, workgroups * trace.waves / SIMDS, limit, min(resources.workgroups, COMPUTE_UNITS)
    )


def _roofline(trace: Trace, operations: list[Operation], us: float) -> Roofline:
    hbm_bytes = flops = 0.0
    for path, takers in zip(trace.paths, np.bincount(trace.path_of).tolist(), strict=True):
        for stretch, turns in Counter(path).items():
            flops += takers * turns * trace.waves * sum(operations[at].flops for at in stretch.positions)
            if stretch.transfer:
                hbm_bytes += takers * turns * (stretch.transfer.hbm_bytes + stretch.transfer.written_bytes)
    matrix_us, memory_us = mfma_ns(trace) / 1e3, hbm_bytes / HBM_PEAK_TBS / 1e6
    peak = flops / matrix_us / 1e6 if flops else 0.0
    return Roofline(
        hbm_bytes,
        flops,
        hbm_bytes / us / 1e6,
        HBM_PEAK_TBS,
        flops / us / 1e6,
        peak,
        max(matrix_us, memory_us),
    )
