"""Tunes gfx950 with no GPU: estimates stand in for timings, and the simulator checks the winner."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rich.progress import Progress

import fp4gemm
from fp4gemm.backends.route import Choice
from fp4gemm.problem import Problem
from fp4gemm.routing.table.ranges import shared_sizes
from fp4gemm.routing.table.row import Row
from fp4gemm.tools.estimate.calls import ARCH, dry_run, seeded_routing
from fp4gemm.tools.estimate.simulator import simulator
from fp4gemm.tools.harness.cases import bytes_needed, flops
from fp4gemm.tools.harness.compiling import COMPILE_SECONDS
from fp4gemm.tools.harness.cut_down import MOST_BYTES, check_trial, simulated_trials
from fp4gemm.tools.harness.workers import CallFailedError, WorkerPool
from fp4gemm.tools.tune.run import TuningRun
from fp4gemm.tools.tune.search import Search, exact_row, fastest_choice, winner
from fp4gemm.tools.tune.trials import Trial, TrialRunner

_SIMULATION_SECONDS = 1800.0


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

    def simulate(self, trials: Sequence[Trial]) -> Iterator[tuple[Trial, CallFailedError | None]]:
        """The longest first, on as many cores as have memory for the largest."""
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        largest = min(max(bytes_needed(problem) for problem, _ in trials), MOST_BYTES)
        with contextlib.closing(WorkerPool(max(1, min(self.jobs, memory // 2 // largest)))) as pool:
            yield from pool.run(
                _simulate, sorted(trials, key=lambda trial: -flops(trial[0])), _SIMULATION_SECONDS
            )


@dataclass
class EstimatedRun(TuningRun):
    """It displaces a published row only for a gain beyond the clock's error, and never a measured one."""

    runner: EstimatingRunner

    def _explore(self, searches: list[Search], progress: Progress, deadline: float) -> None:
        """Ends with each new row's config executed. If it is wrong, the next best takes its place."""
        super()._explore(searches, progress, deadline)
        waiting = [] if self.dry_run else searches
        while by_trial := {
            (s.problem, c): s for s in waiting if (c := self._choose(s)) and self._is_new(s, c)
        }:
            waiting, checks = [], self.runner.simulate(list(by_trial))
            for trial, failure in progress.track(checks, len(by_trial), description="simulating"):
                if failure:
                    by_trial[trial].failures[trial[1]] = str(failure)
                    waiting.append(by_trial[trial])

    def _try_untried(self, searches: list[Search], progress: Progress) -> None:
        """The clock does not see `non_temporal`, so of two configs that differ in that the first stays."""
        for search in searches:
            seen: dict[Choice, Choice] = {}
            for choice in search.candidates:
                seen.setdefault(replace(choice, config={**choice.config, "non_temporal": False}), choice)
            search.candidates = list(dict.fromkeys([search.current, search.rule, *seen.values()]))
        super()._try_untried(searches, progress)

    def _is_new(self, search: Search, chosen: Choice) -> bool:
        return not (self._is_settled(search) or (chosen == search.current and search.current_row))

    def _choose(self, search: Search) -> Choice | None:
        search.final_us = {choice: [us] for choice, us in search.first_us.items()}
        if self._is_settled(search):
            return search.current
        published = search.current_row and search.current_row.source == "published"
        error = fp4gemm.sim.CLOCK_ERRORS[search.problem.op].p90 if published else 0
        return winner(search, max(self.min_gain, error))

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
        checked = [(search.problem, chosen)] if chosen and verdict != "kept" and not self.dry_run else []
        record["checked_only_on"] = [
            str(each) for each in simulated_trials(checked, ARCH) if each.is_cut_down
        ]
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


def _simulate(trial: Trial) -> None:
    with simulator():
        for each in simulated_trials([trial], ARCH):
            check_trial(each.problem, each.choice)
