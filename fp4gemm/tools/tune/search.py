"""Finds the fastest right config for a problem, and says what row, if any, should be written for it."""

import statistics
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fp4gemm.backends.registry import backends_for
from fp4gemm.backends.route import Choice, Config, Route, is_among
from fp4gemm.problem import Problem
from fp4gemm.routing.cells import option_cells
from fp4gemm.routing.router import Decision, decide, why_unusable
from fp4gemm.routing.table.format import sizes_of
from fp4gemm.routing.table.row import Row
from fp4gemm.target import Target
from fp4gemm.tools.harness.workers import CallFailedError
from fp4gemm.tools.tune.trials import TrialRunner

FIRST_REPEATS, FINAL_REPEATS = 8, 16
FINALISTS, FINAL_PASSES = 5, 3


@dataclass
class Search:
    """One problem's candidates, and what is known of each."""

    problem: Problem
    candidates: list[Choice]
    # What the router picks today, the row that says so, and what the rule alone would pick.
    current: Choice
    current_row: Row | None
    rule: Choice
    # Calls that differ from the problem in their options alone. They share its row, so it must suit them.
    kin: Sequence[Problem] = ()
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
        calls = self.problem, *self.kin
        taken = (config for config in whole if not any(why_unusable(route, config, p, target) for p in calls))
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


def tunable_routes(op: str, arch: str, layout: str) -> list[Route]:
    """Those of the first back end that reads this layout."""
    by_backend = ([route for route in backend.routes if route.op == op] for backend in backends_for(arch))
    return next(routes for routes in by_backend if is_among(layout, routes[0].supports["layout"]))


def plan_search(
    problem: Problem,
    target: Target,
    rows: Sequence[Row],
    routes: Collection[str] = (),
    kin: Sequence[Problem] = (),
) -> Search:
    """`routes` restricts the challengers. Today's choice and the rule's always take part."""

    def today(rows: Sequence[Row]) -> Decision:
        """The first of the calls' own decisions that suits them all."""
        calls = problem, *kin
        decisions = [decide(call, target, rows) for call in calls]
        suited = (d for d in decisions if not any(why_unusable(d.route, d.config, p, target) for p in calls))
        return next(suited, decisions[0])

    current, rule = today(rows), today(())
    seeded = list(dict.fromkeys([current.choice, rule.choice]))
    search = Search(problem, seeded, current.choice, current.row, rule.choice, kin)
    for route in tunable_routes(problem.op, target.arch, problem.layout):
        wanted = route.name in routes if routes else not route.opt_in
        if wanted and not route.declines(problem, target):
            search.routes[route.name] = route
            # A route that proposes nothing cannot win, and is tried only by name.
            if (configs := list(route.candidates(problem, target))) or routes:
                search.enter(route, ({}, *configs), target)
    return search


def add_variations(search: Search, target: Target, leaders: int) -> None:
    """Enters the configs a step away from the fastest ones, and the fastest with others' good steps too."""
    for leader in search.fastest(leaders):
        route = search.routes.get(leader.route)
        if route is None or route.form != leader.form or leader in search.parents.values():
            continue
        configs = list(route.variations(leader.config, search.problem, target))
        blend = dict(leader.config)
        for other in search.fastest(4):
            parent = search.parents.get(other)
            if parent and other.route == leader.route and search.first_us[other] < search.first_us[parent]:
                step = {
                    name: value for name, value in other.config.items() if parent.config.get(name) != value
                }
                blend = blend | step
                configs.append(blend)
        search.parents |= dict.fromkeys(search.enter(route, configs, target), leader)


def try_candidate(search: Search, choice: Choice, runner: TrialRunner) -> None:
    """Checks it, and only if it is right times it, briefly."""
    try:
        runner.check(search.problem, choice)
        search.first_us[choice] = runner.time(search.problem, choice, FIRST_REPEATS)
    except CallFailedError as failure:
        search.failures[choice] = str(failure)


def hold_finals(search: Search, runner: TrialRunner) -> None:
    """Times the best few in turn, several times over, so that a drift in the clocks favours none."""
    finalists = list(dict.fromkeys([search.current, search.rule, *search.fastest(FINALISTS)]))
    for choice in finalists * FINAL_PASSES:
        if choice not in search.failures:
            try:
                us = runner.time(search.problem, choice, FINAL_REPEATS)
                search.final_us.setdefault(choice, []).append(us)
            except CallFailedError as failure:
                search.failures[choice] = str(failure)


def fastest_choice(search: Search) -> Choice | None:
    sound = [choice for choice in search.final_us if choice not in search.failures]
    return min(sound, key=lambda choice: statistics.median(search.final_us[choice]), default=None)


def winner(search: Search, min_gain: float) -> Choice | None:
    """The fastest, unless today's choice is within `min_gain` of it or beat it in any pass."""
    best = fastest_choice(search)
    if best is None or search.current in search.failures:
        return best
    new, old = search.final_us[best], search.final_us[search.current]
    always_ahead = all(ours < theirs for ours, theirs in zip(new, old, strict=True))
    clear_gain = statistics.median(new) < (1 - min_gain) * statistics.median(old)
    return best if always_ahead and clear_gain else search.current


def exact_row(problem: Problem, choice: Choice, arch: str) -> Row:
    sizes = {name: (size, size) for name, size in sizes_of(problem).items()}
    return Row(arch, problem.op, sizes, choice.route, choice.config, problem.precision)


def search_record(search: Search, chosen: Choice | None, verdict: str) -> dict[str, Any]:
    """The search as JSON holds it, fastest candidate first."""

    def entry(choice: Choice) -> dict[str, Any]:
        failure = {"failure": search.failures[choice]} if choice in search.failures else {}
        us = search.us(choice)
        return {"route": choice.route, "config": choice.config, "us": us and round(us, 3), **failure}

    best = fastest_choice(search)
    return {
        "op": search.problem.op,
        **sizes_of(search.problem),
        "precision": search.problem.precision,
        "options": option_cells(replace(search.problem, precision="a4w4", layout="plain")),
        "verdict": verdict,
        "chosen": chosen and entry(chosen),
        "best": best and entry(best),
        "before": entry(search.current),
        "rule": entry(search.rule),
        "candidates": sorted(map(entry, search.candidates), key=lambda e: (e["us"] is None, e["us"])),
    }
