"""Finds the fastest right config for a problem, and says what row, if any, should be written for it."""

import statistics
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from fp4gemm.bench.shapes import sizes_of
from fp4gemm.bench.trials import TrialRunner
from fp4gemm.bench.workers import CallFailedError
from fp4gemm.problem import Problem
from fp4gemm.routing.registry import route_sets
from fp4gemm.routing.route import Choice, Route
from fp4gemm.routing.router import decide
from fp4gemm.routing.table import Row
from fp4gemm.target import Target

FIRST_REPEATS, FINAL_REPEATS = 5, 9
FINALISTS, FINAL_PASSES = 4, 3
# This route sums with bf16 atomics, so it becomes a default only if the user names it.
OPT_IN_ROUTES = ("aiter_ck",)


@dataclass
class Contest:
    """One problem's candidates, and what is known of each."""

    problem: Problem
    candidates: list[Choice]
    # What the router picks today, the row that says so, and what the rule alone would pick.
    current: Choice
    current_row: Row | None
    rule: Choice
    first_us: dict[Choice, float] = field(default_factory=dict)
    final_us: dict[Choice, list[float]] = field(default_factory=dict)
    failures: dict[Choice, str] = field(default_factory=dict)

    def us(self, choice: Choice) -> float | None:
        if choice in self.failures:
            return None
        return (
            statistics.median(self.final_us[choice]) if choice in self.final_us else self.first_us.get(choice)
        )


def tunable_routes(op: str, arch: str) -> list[Route]:
    return [route for route in route_sets(arch)[0].routes if route.op == op]


def plan_contest(
    problem: Problem, target: Target, rows: Sequence[Row], routes: Collection[str] = ()
) -> Contest:
    """`routes` restricts the challengers. Today's choice and the rule's always take part."""
    current, rule = decide(problem, target, rows), decide(problem, target, ())
    candidates = [current.choice, rule.choice]
    for route in tunable_routes(problem.op, target.arch):
        wanted = route.name in routes if routes else route.name not in OPT_IN_ROUTES
        if not wanted or route.declines(problem, target):
            continue
        for given in ({}, *route.candidates(problem, target)):
            config = route.complete(given, problem, target)
            if not route.rejects(config, problem, target):
                candidates.append(Choice(route.name, config, route.form))
    return Contest(problem, list(dict.fromkeys(candidates)), current.choice, current.row, rule.choice)


def hold_contest(contest: Contest, runner: TrialRunner, advance: Callable[[], object] = lambda: None) -> None:
    """Checks every candidate and times it briefly, then times the best few in turn, several times over."""
    problem = contest.problem
    for choice in contest.candidates:
        if choice not in contest.failures:
            try:
                runner.check(problem, choice)
                contest.first_us[choice] = runner.time(problem, choice, FIRST_REPEATS)
            except CallFailedError as failure:
                contest.failures[choice] = str(failure)
        advance()
    fastest = sorted(contest.first_us, key=contest.first_us.__getitem__)[:FINALISTS]
    for choice in list(dict.fromkeys([contest.current, contest.rule, *fastest])) * FINAL_PASSES:
        if choice not in contest.failures:
            try:
                us = runner.time(problem, choice, FINAL_REPEATS)
                contest.final_us.setdefault(choice, []).append(us)
            except CallFailedError as failure:
                contest.failures[choice] = str(failure)


def fastest_choice(contest: Contest) -> Choice | None:
    sound = [choice for choice in contest.final_us if choice not in contest.failures]
    return min(sound, key=lambda choice: statistics.median(contest.final_us[choice]), default=None)


def winner(contest: Contest, min_gain: float) -> Choice | None:
    """The fastest, unless today's choice is within `min_gain` of it or beat it in any pass."""
    best = fastest_choice(contest)
    if best is None or contest.current in contest.failures:
        return best
    new, old = contest.final_us[best], contest.final_us[contest.current]
    always_ahead = all(ours < theirs for ours, theirs in zip(new, old, strict=True))
    clear_gain = statistics.median(new) < (1 - min_gain) * statistics.median(old)
    return best if always_ahead and clear_gain else contest.current


def measured_row(contest: Contest, choice: Choice, arch: str, machine: dict[str, str]) -> Row:
    problem = contest.problem
    return Row(
        arch,
        problem.op,
        {name: (size, size) for name, size in sizes_of(problem).items()},
        choice.route,
        choice.config,
        problem.precision,
        source="measured",
        measurement={"us": round(statistics.median(contest.final_us[choice]), 2), **machine},
    )


def contest_record(contest: Contest, chosen: Choice | None, verdict: str) -> dict[str, Any]:
    """The contest as JSON holds it, fastest candidate first."""

    def entry(choice: Choice) -> dict[str, Any]:
        failure = {"failure": contest.failures[choice]} if choice in contest.failures else {}
        us = contest.us(choice)
        return {"route": choice.route, "config": choice.config, "us": us and round(us, 3), **failure}

    best = fastest_choice(contest)
    return {
        "op": contest.problem.op,
        **sizes_of(contest.problem),
        "precision": contest.problem.precision,
        "verdict": verdict,
        "chosen": chosen and entry(chosen),
        "best": best and entry(best),
        "before": entry(contest.current),
        "rule": entry(contest.rule),
        "candidates": sorted(map(entry, contest.candidates), key=lambda e: (e["us"] is None, e["us"])),
    }
