"""Finds the fastest right config for a problem, and says what row, if any, should be written for it."""

import statistics
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fp4gemm.bench.trials import TrialRunner
from fp4gemm.bench.workers import CallFailedError
from fp4gemm.problem import Problem
from fp4gemm.routing.registry import route_sets
from fp4gemm.routing.route import Choice, Config, Route
from fp4gemm.routing.router import decide
from fp4gemm.routing.table import Row
from fp4gemm.routing.table_format import sizes_of
from fp4gemm.target import Target

FIRST_REPEATS, FINAL_REPEATS = 8, 16
FINALISTS, FINAL_PASSES = 5, 3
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
    # The challengers' routes, and the candidate that each variation was made from.
    routes: dict[str, Route] = field(default_factory=dict)
    parents: dict[Choice, Choice] = field(default_factory=dict)
    first_us: dict[Choice, float] = field(default_factory=dict)
    final_us: dict[Choice, list[float]] = field(default_factory=dict)
    failures: dict[Choice, str] = field(default_factory=dict)

    @property
    def untried(self) -> list[Choice]:
        return [c for c in self.candidates if c not in self.first_us and c not in self.failures]

    def fastest(self, count: int) -> list[Choice]:
        return sorted(self.first_us, key=self.first_us.__getitem__)[:count]

    def enter(self, route: Route, configs: Iterable[Config], target: Target) -> list[Choice]:
        """Adds the configs that are new once complete, and that the kernel can take."""
        whole = (route.complete(given, self.problem, target) for given in configs)
        taken = (config for config in whole if not route.rejects(config, self.problem, target))
        known = set(self.candidates)
        new = [
            c
            for c in dict.fromkeys(Choice(route.name, config, route.form) for config in taken)
            if c not in known
        ]
        self.candidates += new
        return new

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
    seeded = list(dict.fromkeys([current.choice, rule.choice]))
    contest = Contest(problem, seeded, current.choice, current.row, rule.choice)
    for route in tunable_routes(problem.op, target.arch):
        wanted = route.name in routes if routes else route.name not in OPT_IN_ROUTES
        if wanted and not route.declines(problem, target):
            contest.routes[route.name] = route
            contest.enter(route, ({}, *route.candidates(problem, target)), target)
    return contest


def add_variations(contest: Contest, target: Target, leaders: int) -> None:
    """Enters the configs a step away from the fastest ones, and the fastest with others' good steps too."""
    for leader in contest.fastest(leaders):
        route = contest.routes.get(leader.route)
        if route is None or route.form != leader.form or leader in contest.parents.values():
            continue
        configs = list(route.variations(leader.config, contest.problem, target))
        blend = dict(leader.config)
        for other in contest.fastest(4):
            parent = contest.parents.get(other)
            if parent and other.route == leader.route and contest.first_us[other] < contest.first_us[parent]:
                step = {
                    name: value for name, value in other.config.items() if parent.config.get(name) != value
                }
                blend = blend | step
                configs.append(blend)
        contest.parents |= dict.fromkeys(contest.enter(route, configs, target), leader)


def try_candidate(contest: Contest, choice: Choice, runner: TrialRunner) -> None:
    """Checks it, and only if it is right times it, briefly."""
    try:
        runner.check(contest.problem, choice)
        contest.first_us[choice] = runner.time(contest.problem, choice, FIRST_REPEATS)
    except CallFailedError as failure:
        contest.failures[choice] = str(failure)


def hold_finals(contest: Contest, runner: TrialRunner) -> None:
    """Times the best few in turn, several times over, so that a drift in the clocks favours none."""
    finalists = list(dict.fromkeys([contest.current, contest.rule, *contest.fastest(FINALISTS)]))
    for choice in finalists * FINAL_PASSES:
        if choice not in contest.failures:
            try:
                us = runner.time(contest.problem, choice, FINAL_REPEATS)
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
