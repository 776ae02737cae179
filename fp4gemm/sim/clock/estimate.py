"""From a trace to an estimate: choosing the workgroups to replay, and scaling up to the chip."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fp4gemm.sim.clock.chip import CLOCK_ERRORS, CYCLE_NS, MI355X, SIMDS, Chip, ClockError
from fp4gemm.sim.clock.records import Stretch, Trace
from fp4gemm.sim.clock.replay import Cause, Log, Replay
from fp4gemm.sim.resources import COMPUTE_UNITS, DIES

_DIE_UNITS = COMPUTE_UNITS // DIES
_LARGEST_ERROR = max(CLOCK_ERRORS.values())
_MOST_STRETCHES = 100_000  # fewer compute units are replayed where a whole die would take more


@dataclass(frozen=True)
class KernelEstimate:
    """One launch's estimated duration, as a profiler would report it with cold caches."""

    name: str
    causes: Mapping[str, float]  # the microseconds of the critical path, by what they go to, largest first
    resident: int  # workgroups that fit a compute unit at once

    @property
    def us(self) -> float:
        return sum(self.causes.values())

    @property
    def bound(self) -> str:
        return next(iter(self.causes))

    def __str__(self) -> str:
        first, *others = (f"{cause} {us / self.us:.0%}" for cause, us in list(self.causes.items())[:3])
        return f"estimated {self.us:.1f} us, bound by {first}, then {' and '.join(others)}"


@dataclass(frozen=True)
class Estimate:
    """The estimated time of launches that run one after another, with no gap between them."""

    kernels: tuple[KernelEstimate, ...]
    error: ClockError = _LARGEST_ERROR

    @property
    def us(self) -> float:
        return sum(kernel.us for kernel in self.kernels)

    def __str__(self) -> str:
        launches = (f"  {kernel.name}: {kernel}" for kernel in self.kernels)
        return "\n".join([f"estimate: {self.us:.1f} us ({self.error})", *launches])


def estimate_launch(trace: Trace, chip: Chip = MI355X) -> KernelEstimate:
    spent: dict[str, float] = defaultdict(float)
    for (label, _), ns in critical_path(trace, chip).items():
        spent[label] += ns
    spent["power limit"] += chip.throttle * throttled(mfma_ns(trace), sum(spent.values()))
    ranked = sorted(spent.items(), key=lambda item: -item[1])
    return KernelEstimate(trace.name, {label: ns / 1e3 for label, ns in ranked if ns}, trace.resident)


def mfma_ns(trace: Trace) -> float:
    """How long the average matrix core is busy."""
    each = np.array([sum(stretch.mfma_cycles for stretch in path) for path in trace.paths])
    return float(each[trace.path_of].sum()) * CYCLE_NS * trace.waves / (SIMDS * COMPUTE_UNITS)


def throttled(mfma_ns: Any, total_ns: Any) -> Any:
    """The frequency falls as the matrix cores get busier, and that slows the time that they are busy."""
    return mfma_ns * mfma_ns / total_ns


def critical_path(trace: Trace, chip: Chip, log: Log | None = None) -> dict[Cause, float]:
    """Nanoseconds by cause, at full frequency. A `log` is given the workgroups of the longest replay."""
    spent = (_replay_alike if len(trace.paths) == 1 else _replay_mixed)(trace, chip, log)
    return {("launch", "launch"): chip.launch, **spent}


def _replay_alike(trace: Trace, chip: Chip, log: Log | None) -> dict[Cause, float]:
    """The busiest compute unit. Past the second round, each round is like the one before."""
    count, resident = len(trace.path_of), trace.resident
    turns = -(-count // COMPUTE_UNITS)

    def replay(workgroups: int) -> dict[Cause, float]:
        return Replay(chip, trace, 1, count / turns, log).run(trace.paths * workgroups)

    replayed = 1 if resident == 1 else 4 * resident
    if turns <= 2 * replayed:
        return replay(turns)
    first, second = replay(replayed), replay(2 * replayed)
    more = turns / replayed - 1
    return {cause: first[cause] + (second[cause] - first[cause]) * more for cause in first | second}


def _replay_mixed(trace: Trace, chip: Chip, log: Log | None) -> dict[Cause, float]:
    """Part of the busiest die, with a like part of its workgroups, the longest among them."""
    work = np.array([_work(path, chip) for path in trace.paths])[trace.path_of]
    die = np.bincount(np.arange(len(work)) % DIES, work).argmax()
    on_die = np.arange(die, len(work), DIES)
    stretches = np.array([len(path) for path in trace.paths])[trace.path_of[on_die]].sum()
    stride = 1
    while stride < _DIE_UNITS and stretches > stride * _MOST_STRETCHES:
        stride *= 2
    chosen = trace.path_of[np.sort(on_die[np.argsort(-work[on_die], kind="stable")][::stride])]
    moved = np.array([1 + _bytes_moved(path) for path in trace.paths])
    weight = float(moved[trace.path_of].sum() / moved[chosen].sum())
    replay = Replay(chip, trace, _DIE_UNITS // stride, weight, log)
    return replay.run([trace.paths[number] for number in chosen])


def _bytes_moved(path: list[Stretch]) -> float:
    return sum(each.transfer.l2_miss_bytes + each.transfer.written_bytes for each in path if each.transfer)


def _work(path: list[Stretch], chip: Chip) -> float:
    """Roughly how long a workgroup takes. It only ranks them."""
    return sum(each.issue_cycles for each in path) * CYCLE_NS + _bytes_moved(path) * chip.stored_byte
