"""Runs the choice made for a large problem on a small one with the same K, as the simulator can afford."""

from dataclasses import replace

from fp4gemm.bench.cases import Errors, case_for
from fp4gemm.problem import MoeProblem, Problem
from fp4gemm.routing.route import Choice
from fp4gemm.routing.router import decide
from fp4gemm.routing.table import Row
from fp4gemm.routing.table_checks import route_of, row_problems
from fp4gemm.target import named_target

_MOST_ROWS = {"linear": 512, "moe": 64}
_LONGEST_K = 32768
# The first that the route and its config accept is used. 288 ends in a partial tile of any usual width.
_CUT_N = {"linear": (288, 256, 512, 1024), "moe": (256, 512)}


def cut_down(problem: Problem, choice: Choice, arch: str) -> Problem:
    """N and the experts are cut. A large M keeps its remainder, and so its last, partial tile."""
    most = _MOST_ROWS[problem.op]
    m = problem.m if problem.m <= most else most // 2 + (problem.m - 1) % (most // 2) + 1
    k = problem.k if problem.k <= _LONGEST_K else _LONGEST_K + problem.k % 1024
    small = replace(problem, m=m, k=k)
    if isinstance(small, MoeProblem):
        small = replace(small, experts=min(small.experts, 3), top_k=min(small.top_k, small.experts, 2))
    for n in _CUT_N[problem.op]:
        narrow = replace(small, n=min(n, problem.n))
        try:
            decide(narrow, named_target(arch), (), choice)
        except ValueError:
            continue
        return narrow
    return small


def row_trials(row: Row) -> list[tuple[Problem, Choice]]:
    """The row's config, completed at each of its corners, with a cut-down problem to run it on."""
    route, target = route_of(row), named_target(row.arch)
    trials = []
    for problem in row_problems(row):
        choice = Choice(route.name, route.configure(row.config, problem, target), route.form)
        trials.append((cut_down(problem, choice, row.arch), choice))
    return list(dict.fromkeys(trials))


def check_trial(problem: Problem, choice: Choice, device: str = "cpu") -> Errors:
    """Raises WrongResultError unless the result matches the definition."""
    return case_for(problem, device).check(problem.precision, choice)
