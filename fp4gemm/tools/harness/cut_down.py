"""Which problems check a choice in the simulator: the true ones, unless they are too large or time is short.

A smaller problem runs the same code on fewer tiles and experts, and so misses some faults. A report says so.
"""

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from fp4gemm.backends.registry import named_target
from fp4gemm.backends.route import Choice
from fp4gemm.problem import MoeProblem, Problem
from fp4gemm.routing.router import decide
from fp4gemm.routing.table.checks import route_of, row_problems
from fp4gemm.routing.table.format import label
from fp4gemm.routing.table.row import Row
from fp4gemm.tools.harness.cases import Errors, bytes_needed, case_for, flops

# About three minutes of one core, and what a laptop has to spare.
_MOST_FLOPS, MOST_BYTES = 1 << 40, 8 << 30
_KEPT_ROWS = {"linear": 256, "moe": 64}
_KEPT_K = 32768
# A size is cut to one of these plus its remainder, the first that the route and its config accept.
_KEPT_WIDTHS = (256, 512, 1024)


class SimulatedTrial(NamedTuple):
    problem: Problem
    choice: Choice
    stands_for: Problem

    @property
    def is_cut_down(self) -> bool:
        return self.problem != self.stands_for

    def __str__(self) -> str:
        return label(self.problem) + f" (cut down from {label(self.stands_for)})" * self.is_cut_down


def simulated_trials(
    choices: Iterable[tuple[Problem, Choice]], arch: str, *, quick: bool = False
) -> list[SimulatedTrial]:
    trials: dict[tuple[Problem, Choice], SimulatedTrial] = {}
    for problem, choice in choices:
        affordable = None if quick else _with_affordable_m(problem)
        for run in [affordable] if affordable else cut_down(problem, choice, arch):
            if (run, choice) not in trials or run != problem:
                trials[run, choice] = SimulatedTrial(run, choice, problem)
    return list(trials.values())


def _with_affordable_m(problem: Problem) -> Problem | None:
    """Itself if it is within the limits. Otherwise M is halved, keeping its partial tile, until it is."""
    kept = _KEPT_ROWS[problem.op]
    while flops(problem) > _MOST_FLOPS or bytes_needed(problem) > MOST_BYTES:
        if problem.m < 2 * kept:
            return None
        problem = replace(problem, m=problem.m // kept // 2 * kept + problem.m % kept)
    return problem


def cut_down(problem: Problem, choice: Choice, arch: str) -> list[Problem]:
    """Every cut size keeps its remainder, and so its partial tile. MoE gives a problem for each GEMM's K."""
    m, k = _cut(problem.m, _KEPT_ROWS[problem.op]), _cut(problem.k, _KEPT_K)
    small = replace(problem, m=m, k=k)
    if not isinstance(small, MoeProblem):
        return [_narrowed(small, "n", choice, arch)]
    experts = min(small.experts, 3)
    small = replace(small, n=_cut(small.n, _KEPT_K), experts=experts, top_k=min(small.top_k, experts, 2))
    true_hidden = _narrowed(small, "n", choice, arch)
    return [true_hidden] if true_hidden == small else [true_hidden, _narrowed(small, "k", choice, arch)]


def _cut(size: int, kept: int) -> int:
    return min(size, kept + size % kept)


def _narrowed(problem: Problem, name: str, choice: Choice, arch: str) -> Problem:
    for kept in _KEPT_WIDTHS:
        size: dict[str, Any] = {name: _cut(getattr(problem, name), kept)}
        with contextlib.suppress(ValueError):
            decide(replace(problem, **size), named_target(arch), (), choice)
            return replace(problem, **size)
    return problem


def row_choices(row: Row) -> list[tuple[Problem, Choice]]:
    """Each of the row's corners, with the row's config completed for it."""
    route, target = route_of(row), named_target(row.arch)
    return [
        (problem, Choice(route.name, route.configure(row.config, problem, target), route.form))
        for problem in row_problems(row)
    ]


def check_trial(problem: Problem, choice: Choice, device: str = "cpu") -> Errors:
    """Raises WrongResultError unless the result matches the definition."""
    return case_for(problem, device).check(problem.precision, choice)
