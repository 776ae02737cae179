"""Tunes gfx950 with no GPU: estimates stand in for timings, and the simulator checks the winner."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import fp4gemm
from fp4gemm.backends.route import Choice
from fp4gemm.problem import Problem
from fp4gemm.routing.table.ranges import shared_sizes
from fp4gemm.routing.table.row import Row
from fp4gemm.tools.estimate.calls import ARCH, dry_run, seeded_routing
from fp4gemm.tools.estimate.simulator import simulator
from fp4gemm.tools.harness.compiling import COMPILE_SECONDS
from fp4gemm.tools.harness.cut_down import check_trial, cut_down
from fp4gemm.tools.harness.workers import CallFailedError
from fp4gemm.tools.tune.run import TuningRun
from fp4gemm.tools.tune.search import Search, exact_row, fastest_choice, winner
from fp4gemm.tools.tune.trials import Trial, TrialRunner

_SIMULATION_SECONDS = 600.0


@dataclass
class EstimatingRunner(TrialRunner):
    """A candidate is estimated as it compiles. To execute one is slow, so only `simulate` checks it."""

    phase = "comparing estimates"
    # For each trial: its `us`, its longest launch's bound, and its launches' most registers and LDS.
    estimates: dict[Trial, dict[str, Any]] = field(default_factory=dict)

    def compile(self, trials: Sequence[Trial]) -> Iterator[tuple[Trial, CallFailedError | None]]:
        work = functools.partial(_estimate, load=self.load)
        for trial, result, failure in self._pool.results(work, trials, COMPILE_SECONDS):
            if failure is None:
                self.estimates[trial] = result
            yield trial, failure

    def check(self, problem: Problem, choice: Choice) -> None:
        if (problem, choice) not in self.estimates:
            raise CallFailedError("error", "it ran out of memory")

    def time(self, problem: Problem, choice: Choice, repeats: int) -> float:
        return self.estimates[problem, choice]["us"]

    def simulate(self, problem: Problem, choice: Choice) -> None:
        self._worker.call(_simulate, problem, choice, timeout=_SIMULATION_SECONDS)


@dataclass
class EstimatedRun(TuningRun):
    """It displaces a published row only for a gain beyond the clock's error, and never a measured one."""

    runner: EstimatingRunner

    def _choose(self, search: Search) -> Choice | None:
        search.final_us = {choice: [us] for choice, us in search.first_us.items()}
        if self._is_settled(search):
            return search.current
        published = search.current_row and search.current_row.source == "published"
        error = fp4gemm.sim.CLOCK_ERRORS[search.problem.op].p90 if published else 0
        while True:
            chosen = winner(search, max(self.min_gain, error))
            if chosen is None or (chosen == search.current and search.current_row):
                return chosen
            try:
                self.runner.simulate(search.problem, chosen)
                return chosen
            except CallFailedError as failure:
                search.failures[chosen] = str(failure)

    def _row(self, search: Search, chosen: Choice) -> Row:
        return exact_row(search.problem, chosen, ARCH)

    def _settle(self, search: Search, chosen: Choice | None, problems: list[Problem]) -> str:
        return "kept" if self._is_settled(search) else super()._settle(search, chosen, problems)

    def _widened(self, row: Row, problem: Problem, problems: list[Problem]) -> Row:
        wide = super()._widened(row, problem, problems)
        others = replace(wide, sizes=wide.sizes | {"m": (wide.sizes["m"][0], problem.m - 1)})
        timed = (other for other in self._rows(check=False) if other.source != "estimated")
        return row if wide != row and any(shared_sizes(other, others) for other in timed) else wide

    def _record(self, search: Search, chosen: Choice | None, verdict: str) -> dict[str, Any]:
        record = super()._record(search, chosen, verdict)
        for entry in record["candidates"]:
            trial = search.problem, Choice(entry["route"], entry["config"])
            entry |= self.runner.estimates.get(trial, {}) | {"us": entry["us"]}
        outrun = verdict == "kept" and fastest_choice(search) not in (None, chosen)
        return record | {"kept_source": search.current_row.source if outrun and search.current_row else None}

    def _is_settled(self, search: Search) -> bool:
        """Whether a new row would displace a measured one, or a published one that has no estimate."""
        new, current = self._row(search, search.current), search.current_row
        for row in (row for row in self._rows(check=False) if shared_sizes(row, new)):
            if current and (row.route, row.config) == (current.route, current.config):
                return row.source == "measured" or (
                    row.source == "published" and search.current in search.failures
                )
            if row.source != "estimated":  # its route declines this call, but it serves others
                return True
        return False


def _estimate(trial: Trial, load: str) -> dict[str, Any]:
    problem, choice = trial
    run = dry_run(problem, choice, seeded_routing(problem, load))
    return {
        "us": run.estimate.us,
        "bound": max(run.estimate.kernels, key=lambda kernel: kernel.us).bound,
        "vgprs": max(launch.resources.vgprs for launch in run.launches),
        "lds_bytes": max(launch.resources.lds_bytes for launch in run.launches),
    }


def _simulate(problem: Problem, choice: Choice) -> None:
    with simulator():
        for small in cut_down(problem, choice, ARCH):
            check_trial(small, choice)
