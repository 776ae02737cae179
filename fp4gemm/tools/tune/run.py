"""Tunes many problems into one table file, a few at a time, so that a stopped run loses little."""

import contextlib
import json
import math
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rich.progress import Progress

from fp4gemm.backends.route import Choice
from fp4gemm.files import write_atomically
from fp4gemm.format.tensor import prepared_layout
from fp4gemm.problem import MoeProblem, Problem, chunk_tokens
from fp4gemm.routing.cells import option_cells
from fp4gemm.routing.table.checks import check_row, route_of
from fp4gemm.routing.table.edit import save_row
from fp4gemm.routing.table.files import SHIPPED_TABLE, read_rows, shipped_rows
from fp4gemm.routing.table.format import label
from fp4gemm.routing.table.ranges import shared_sizes
from fp4gemm.routing.table.row import Row
from fp4gemm.target import Target
from fp4gemm.tools.tune.search import (
    Search,
    add_variations,
    exact_row,
    hold_finals,
    plan_search,
    search_record,
    try_candidate,
    winner,
)
from fp4gemm.tools.tune.trials import TrialRunner

# Problems that are searched together: enough to keep the compilers busy, and all that a stop can lose.
_BATCH = 12


def _as_routed(problem: Problem) -> Problem:
    return (
        replace(problem, m=min(problem.m, chunk_tokens(problem.top_k)))
        if isinstance(problem, MoeProblem)
        else problem
    )


def _row_key(problem: Problem) -> tuple[str, str, str]:
    """A row matches on no other option, so calls that agree in these share one."""
    return label(problem), problem.precision, problem.layout


@dataclass
class TuningRun:
    table: Path
    target: Target
    machine: dict[str, str]
    runner: TrialRunner
    routes: Collection[str] = ()
    min_gain: float = 0.02
    # Let each row also cover smaller M: down to half its own, or to the M tuned before it.
    cover: bool = False
    dry_run: bool = False
    # How often to try variations of the fastest configs, and the seconds after which no such round starts.
    rounds: int = 2
    budget: float = math.inf

    @property
    def journal(self) -> Path:
        """The results of an unfinished run. It is removed when the run ends."""
        return self.table.with_name(f"{self.table.name}.tuning")

    def plan(self, problems: Sequence[Problem]) -> list[Search]:
        rows = self._rows()
        by_row: dict[tuple[str, str, str], list[Problem]] = {}
        for problem in dict.fromkeys(map(_as_routed, problems)):
            by_row.setdefault(_row_key(problem), []).append(problem)
        # Problems of one weight follow each other, so that it is drawn once.
        ordered = sorted(
            by_row.values(), key=lambda calls: (calls[0].op, label(replace(calls[0], m=1)), calls[0].m)
        )
        return [plan_search(problem, self.target, rows, self.routes, kin) for problem, *kin in ordered]

    def results(self, problems: Sequence[Problem], progress: Progress) -> Iterator[dict[str, Any]]:
        """Each problem's record, once its row is saved. Those that a stopped run finished come first."""
        searches = self.plan(problems)
        finished = self._read_journal()
        self._write_journal(finished)  # A folder that cannot be written should fail before the GPU's work.
        keys = [self._key(search.problem) for search in searches]
        yield from (finished[key] | {"resumed": True} for key in keys if key in finished)
        waiting = [search for search, key in zip(searches, keys, strict=True) if key not in finished]
        deadline = time.monotonic() + self.budget
        with contextlib.closing(self.runner):
            for start in range(0, len(waiting), _BATCH):
                batch = waiting[start : start + _BATCH]
                self._explore(batch, progress, deadline)
                for search in progress.track(batch, description="finals"):
                    chosen = self._choose(search)
                    verdict = self._settle(search, chosen, [other.problem for other in searches])
                    record = self._record(search, chosen, verdict)
                    if chosen is not None:
                        finished[self._key(search.problem)] = record
                        self._write_journal(finished)
                    yield record
        if not self.dry_run:
            self.journal.unlink(missing_ok=True)

    def _explore(self, searches: list[Search], progress: Progress, deadline: float) -> None:
        self._try_untried(searches, progress)
        for number in range(self.rounds):
            if time.monotonic() < deadline:
                for search in searches:
                    add_variations(search, self.target, leaders=1 if number else 2)
                self._try_untried(searches, progress)

    def _try_untried(self, searches: list[Search], progress: Progress) -> None:
        by_problem = {search.problem: search for search in searches}
        trials = [(search.problem, choice) for search in searches for choice in search.untried]
        if not trials:
            return
        compiled = progress.track(self.runner.compile(trials), len(trials), description="compiling")
        for (problem, choice), failure in compiled:
            # The workers that compile compete for the GPU's memory, so that is not the candidate's fault.
            if failure and "OutOfMemory" not in str(failure):
                by_problem[problem].failures[choice] = str(failure)
        built = [(search, choice) for search in searches for choice in search.untried]
        for search, choice in progress.track(built, description=self.runner.phase):
            try_candidate(search, choice, self.runner)

    def _choose(self, search: Search) -> Choice | None:
        hold_finals(search, self.runner)
        return winner(search, self.min_gain)

    def _row(self, search: Search, chosen: Choice) -> Row:
        row = exact_row(search.problem, chosen, self.target.arch)
        return replace(
            row, source="measured", measurement={"us": round(search.us(chosen) or 0, 2), **self.machine}
        )

    def _record(self, search: Search, chosen: Choice | None, verdict: str) -> dict[str, Any]:
        return search_record(search, chosen, verdict)

    def _settle(self, search: Search, chosen: Choice | None, problems: list[Problem]) -> str:
        if chosen is None:
            return "failed"
        row = self._row(search, chosen)
        # A row cannot name the portable form of a route that has a native one.
        if route_of(row).form != chosen.form:
            return "kept"
        row = self._widened(row, search.problem, problems) if self.cover else row
        verdict = "replaced" if search.current_row else "added"
        if chosen == search.current and search.current_row:
            below = row.sizes["m"][0], search.current_row.sizes["m"][0] - 1
            if below[0] > below[1]:
                return "kept"
            row, verdict = replace(row, sizes=row.sizes | {"m": below}), "added"
        if not self.dry_run:
            unprepared = search.problem.layout != prepared_layout(self.target.arch)
            if unprepared or any(old.layout and shared_sizes(old, row) for old in self._own_rows(False)):
                row = replace(row, layout=search.problem.layout)
            save_row(self.table, row)
        return verdict

    def _widened(self, row: Row, problem: Problem, problems: list[Problem]) -> Row:
        below = [
            p.m
            for p in problems
            if p.m < problem.m and _row_key(replace(p, m=problem.m)) == _row_key(problem)
        ]
        wide = replace(row, sizes=row.sizes | {"m": (max(problem.m // 2, *below, 0) + 1, problem.m)})
        try:
            check_row(wide)
        except ValueError:  # The config does not suit the smallest M.
            return row
        return wide

    def _rows(self, check: bool = True) -> list[Row]:
        is_shipped = self.table.resolve() == SHIPPED_TABLE.resolve()
        return [*self._own_rows(check), *([] if is_shipped else shipped_rows())]

    def _own_rows(self, check: bool = True) -> list[Row]:
        return read_rows(self.table, check=check) if self.table.exists() else []

    def _key(self, problem: Problem) -> str:
        settings = self.machine, self.runner.load, sorted(self.routes), self.min_gain, self.cover, self.rounds
        return json.dumps([label(problem), option_cells(problem), *settings])

    def _read_journal(self) -> dict[str, Any]:
        if self.dry_run or not self.journal.exists():
            return {}
        try:
            return dict(json.loads(self.journal.read_bytes()))
        except (ValueError, TypeError):
            raise ValueError(
                f"{self.journal} is not the journal of a run; remove it to tune afresh"
            ) from None

    def _write_journal(self, finished: dict[str, Any]) -> None:
        if not self.dry_run:
            write_atomically(self.journal, json.dumps(finished).encode())
