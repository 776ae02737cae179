"""Runs the choice made for a large problem on a small one with the same K, as the simulator can afford."""

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from fp4gemm.backends.registry import named_target
from fp4gemm.backends.route import Choice
from fp4gemm.problem import MoeProblem, Problem
from fp4gemm.routing.router import decide
from fp4gemm.routing.table.checks import route_of, row_problems
from fp4gemm.routing.table.row import Row
from fp4gemm.tools.harness.cases import Errors, case_for

_KEPT_ROWS = {"linear": 256, "moe": 64}
_KEPT_K = 32768
# A size is cut to one of these plus its remainder, the first that the route and its config accept.
_KEPT_WIDTHS = (256, 512, 1024)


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


def cut_trials(choices: Iterable[tuple[Problem, Choice]], arch: str) -> list[tuple[Problem, Choice]]:
    trials = ((small, choice) for problem, choice in choices for small in cut_down(problem, choice, arch))
    return list(dict.fromkeys(trials))


def check_trial(problem: Problem, choice: Choice, device: str = "cpu") -> Errors:
    """Raises WrongResultError unless the result matches the definition."""
    return case_for(problem, device).check(problem.precision, choice)
