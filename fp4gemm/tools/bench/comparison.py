"""Times fp4gemm beside its peers and the floor. Every result is checked before it is timed."""

import contextlib
import functools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from rich.progress import Progress

from fp4gemm.backends.route import Choice
from fp4gemm.format.rotation import ROTATIONS
from fp4gemm.ops.planning import decide_here
from fp4gemm.precision import PRECISIONS
from fp4gemm.problem import Problem
from fp4gemm.routing.table.format import sizes_of
from fp4gemm.target import Target, target_of
from fp4gemm.tools.bench.peers import peers_here
from fp4gemm.tools.estimate.calls import estimate, seeded_routing
from fp4gemm.tools.harness.cases import Case, case_for, forget_cases
from fp4gemm.tools.harness.compiling import COMPILE_SECONDS, compile_trial
from fp4gemm.tools.harness.hard_values import HARD_VALUES, check_hard_case, with_hard_values
from fp4gemm.tools.harness.timing import REPEATS, time_cold, time_launches
from fp4gemm.tools.harness.workers import DEFAULT_JOBS, CallFailedError, Worker, WorkerPool

FLOOR = "floor"
# Our contenders by name: each precision as it is, on rotated weights, and batch-invariant.
_VARIANTS: dict[str, dict[str, Any]] = {
    "": {},
    " rotated": {"rotation": ROTATIONS[-1]},
    " invariant": {"batch_invariant": True},
}
OURS: dict[str, dict[str, Any]] = {
    precision + variant: {"precision": precision, **how}
    for variant, how in _VARIANTS.items()
    for precision in PRECISIONS
}
# What a worker that builds a peer's expert bank may need.
_GPU_BYTES_PER_WORKER = 6 << 30


class Entry(NamedTuple):
    """One cell of the table. `contender` is one of OURS, a peer's name, or the floor."""

    problem: Problem
    load: str
    contender: str


@dataclass
class Comparison:
    contenders: Sequence[str]
    repeats: int = REPEATS
    processes: int = 1
    stages: bool = False
    jobs: int = DEFAULT_JOBS
    timeout: float = 60.0
    # Put the gfx950 clock's estimate beside each time of ours.
    estimates: bool = False
    # Time ours on HARD_VALUES too.
    hard_values: bool = False
    device: str = "cuda"
    # Runs first in each worker process.
    setup: Callable[[], object] | None = None

    def run(
        self,
        shapes: Sequence[tuple[str, Problem, str]],
        progress: Progress,
        after_each_shape: Callable[[list[dict[str, Any]]], None],
    ) -> list[dict[str, Any]]:
        """A record for each (suite, problem, expert load). `after_each_shape` sees them fill up."""
        records = [self._blank_record(*shape) for shape in shapes]
        rows = [
            (self._entries(problem, load), record)
            for (_, problem, load), record in zip(shapes, records, strict=True)
        ]
        self._compile([entry for entries, _ in rows for entry in entries], progress)
        phases = {f"timing {index + 1}/{self.processes}": self._time for index in range(self.processes)}
        if self.hard_values:
            phases["timing hard values"] = self._time_hard_values
        if self.stages:
            phases["profiling"] = self._profile
        if self.estimates:
            phases["estimating"] = self._estimate
        for description, measure in phases.items():
            with contextlib.closing(Worker(self.setup)) as worker:
                for entries, record in progress.track(rows, description=description):
                    measure(worker, entries, record)
                    after_each_shape(records)
        return records

    def _entries(self, problem: Problem, load: str) -> list[Entry]:
        peers = peers_here()
        able = (name for name in self.contenders if name not in peers or problem.op in peers[name].builders)
        entries = [Entry(replace(problem, **OURS.get(name, {})), load, name) for name in able]
        # One set of operands is kept at a time.
        return sorted(entries, key=lambda entry: bool(entry.problem.rotation))

    def _time(self, worker: Worker, entries: list[Entry], record: dict[str, Any]) -> None:
        for entry in entries:
            if us := self._ask(worker, time_entry, entry, record, self.repeats):
                record["runs"].setdefault(entry.contender, []).append(round(us, 3))
        sound = {name: runs for name, runs in record["runs"].items() if name not in record["failures"]}
        record["us"] = {name: statistics.median(runs) for name, runs in sound.items()}

    def _time_hard_values(self, worker: Worker, entries: list[Entry], record: dict[str, Any]) -> None:
        for entry in (entry for entry in entries if entry.contender in PRECISIONS):
            if ratios := self._ask(worker, _hard_value_ratios, entry, record, self.repeats):
                record.setdefault("hard_values", {})[entry.contender] = ratios

    def _profile(self, worker: Worker, entries: list[Entry], record: dict[str, Any]) -> None:
        for entry in (entry for entry in entries if entry.contender in OURS):
            if launches := self._ask(worker, profile_entry, entry, record):
                record["stages"][entry.contender] = launches

    def _estimate(self, worker: Worker, entries: list[Entry], record: dict[str, Any]) -> None:
        """A machine without the simulator's tools loses the estimates, and keeps its times."""
        for entry in (entry for entry in entries if entry.contender in OURS):
            choice = decide_here(entry.problem, self._target).choice
            try:
                found = worker.call(_estimate_entry, entry, choice, timeout=COMPILE_SECONDS)
            except CallFailedError as failure:
                found = {"why_none": str(failure)}
            record.setdefault("estimates", {})[entry.contender] = found

    def _blank_record(self, suite: str, problem: Problem, load: str) -> dict[str, Any]:
        routes = {}
        for name in (name for name in self.contenders if name in OURS):
            decision = decide_here(replace(problem, **OURS[name]), self._target)
            routes[name] = {"route": decision.route.name, "config": dict(decision.config)}
            routes[name]["by"] = "row" if decision.row else "rule"
        record = {"suite": suite, "op": problem.op, **sizes_of(problem), "load": load, "routes": routes}
        return record | {"us": {}, "runs": {}, "failures": {}, "stages": {}}

    def _compile(self, entries: list[Entry], progress: Progress) -> None:
        """Fills the disk caches. A failure here shows again, and is reported, when the entry is timed."""
        distinct = {(entry.problem, entry.contender): entry for entry in entries if entry.contender != FLOOR}
        jobs = [entry for entry in distinct.values() if "BLAS" not in entry.contender]
        workers = self.jobs
        if self.device == "cuda":
            memory = torch.cuda.get_device_properties(0).total_memory
            workers = max(1, min(workers, memory // _GPU_BYTES_PER_WORKER))
        work = functools.partial(_compile_entry, target=self._target, device=self.device)
        with contextlib.closing(WorkerPool(workers, self.setup)) as pool:
            for _ in progress.track(
                pool.run(work, jobs, COMPILE_SECONDS), len(jobs), description="compiling"
            ):
                pass

    @property
    def _target(self) -> Target:
        return target_of(torch.device(self.device, 0))

    def _ask(
        self, worker: Worker, function: Callable[..., Any], entry: Entry, record: dict[str, Any], *more: Any
    ) -> Any:
        if entry.contender in record["failures"]:
            return None
        try:
            return worker.call(function, entry, self.device, *more, timeout=self.timeout)
        except CallFailedError as failure:
            record["failures"][entry.contender + " stages" * (function is profile_entry)] = str(failure)
            return None


def _compile_entry(entry: Entry, target: Target, device: str) -> None:
    problem, load, name = entry
    if name in OURS:
        compile_trial((problem, None), target, device, load)
    else:
        case = case_for(replace(problem, layout="plain"), device, load)
        peers_here()[name].builders[problem.op](case)(case.x).sum().item()
    if problem.op == "moe":
        forget_cases()
    torch.cuda.empty_cache()


def _checked_call(case: Case, name: str) -> Callable[[], object]:
    if name in OURS:
        precision = OURS[name]["precision"]
        case.check(precision, None)
        return lambda: case.run(case.timed_x, precision, None)
    peer = peers_here()[name]
    call = peer.builders[case.problem.op](case)
    case.compare(call(case.x), peer.precision, peer.allowed)
    return lambda: call(case.timed_x)


def time_entry(entry: Entry, device: str, repeats: int) -> float:
    case = case_for(entry.problem, device, entry.load)
    if entry.contender == FLOOR:
        from fp4gemm.tools.bench.floor import floor_us

        return floor_us(case, repeats)
    return time_cold(_checked_call(case, entry.contender), repeats)


def _hard_value_ratios(entry: Entry, device: str, repeats: int) -> dict[str, float]:
    """The time on each kind of hard values, over the time on normal ones."""
    case, precision = case_for(entry.problem, device, entry.load), entry.problem.precision
    clean, ratios = time_entry(entry, device, repeats), {}
    for name, change in HARD_VALUES.items():
        hard = with_hard_values(case, change)
        check_hard_case(hard, precision)
        ratios[name] = time_cold(functools.partial(hard.run, hard.timed_x, precision, None), repeats) / clean
    return ratios


def profile_entry(entry: Entry, device: str) -> list[dict[str, Any]]:
    case = case_for(entry.problem, device, entry.load)
    return time_launches(lambda: case.run(case.timed_x, entry.problem.precision, None))


def _estimate_entry(entry: Entry, choice: Choice) -> dict[str, Any]:
    estimated = estimate(entry.problem, choice, topk_ids=seeded_routing(entry.problem, entry.load))
    return {"us": round(estimated.us, 2), "error": str(estimated.error)}
