"""Picks a route: the caller's, or the first matching row's, or the architecture's rule's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fp4gemm.backends.registry import backends_for
from fp4gemm.backends.route import Choice, Config, Route, rule_size
from fp4gemm.problem import Problem
from fp4gemm.routing.table.row import Row
from fp4gemm.target import Target

_WHY_PORTABLE_DIFFERS = "the portable form cuts tiles down to what the GPU holds, and has no AMD-only options"


@dataclass(frozen=True)
class Decision:
    route: Route
    config: Config
    row: Row | None = None

    @property
    def choice(self) -> Choice:
        return Choice(self.route.name, self.config, self.route.form)

    @property
    def config_note(self) -> str | None:
        """Which of the row's options do not run as they are written, and why. None if all do."""
        changes = [
            f"{option} {value} becomes {self.config[option]}"
            if option in self.config
            else f"{option} is dropped"
            for option, value in self.route.upgrade(self.row.config if self.row else {}).items()
            if self.config.get(option) != value
        ]
        why = (
            _WHY_PORTABLE_DIFFERS
            if self.route.form == "portable"
            else f"{self.route.name} fits it to the shape"
        )
        return f"{', '.join(changes)}, as {why}" if changes else None


def routes_for(op: str, arch: str) -> list[Route]:
    return [route for backend in backends_for(arch) for route in backend.routes if route.op == op]


def decide(
    problem: Problem, target: Target, rows: Sequence[Row], forced: str | Choice | None = None
) -> Decision:
    if forced is not None:
        return _decide_forced(problem, target, rows, forced)
    for route, row in _offers(problem, target, rows):
        reason = why_unusable(route, row.config, problem, target) if row else route.declines(problem, target)
        if not reason:
            return _configured(route, row, problem, target)
    raise ValueError(f"no route on {target.arch} can run this call, not even {route.name}: {reason}")


def decide_installed(
    problem: Problem, target: Target, rows: Sequence[Row], forced: str | Choice | None = None
) -> Decision:
    """`decide`, passing over routes whose dependencies turn out to be missing from this machine."""
    decision = decide(problem, target, rows, forced)
    for need in decision.route.needs:
        if reason := need.why_missing():
            return decide_installed(problem, target.lacking(need.name, reason), rows, forced)
    return decision


def why_unusable(route: Route, config: Config, problem: Problem, target: Target) -> str | None:
    """Why a sound row cannot serve a call: a config may suit its sizes, and not this layout or dtype."""
    if reason := route.declines(problem, target):
        return reason
    try:
        route.configure(config, problem, target)
    except ValueError as error:
        return str(error)
    return None


def deciding_sizes(largest: Problem, rows: Sequence[Row]) -> list[int]:
    """Each M, up to this problem's, that may be routed otherwise than the M before it."""
    sizes, m = set(), 1
    while m <= largest.m:
        sizes.add(m)
        m = rule_size(m) + 1
    for low, high in {row.sizes["m"] for row in rows}:
        sizes |= {low, high + 1}
    return sorted(m for m in sizes if 1 <= m <= largest.m)


def _configured(route: Route, row: Row | None, problem: Problem, target: Target) -> Decision:
    return Decision(route, route.configure(row.config if row else {}, problem, target), row)


def _offers(problem: Problem, target: Target, rows: Sequence[Row]) -> Iterator[tuple[Route, Row | None]]:
    """Routes in the order that they are asked. The last is the most general."""
    routes = routes_for(problem.op, target.arch)
    for row in rows:
        if row.matches(problem, target.arch):
            if not (named := [route for route in routes if route.name == row.route]):
                raise ValueError(f"{row.origin}: {target.arch} has no {problem.op} route {row.route!r}")
            yield named[0], row
    for backend in backends_for(target.arch):
        for name in backend.ranked_routes(problem, target):
            if route := backend.find(problem.op, name):
                yield route, None


def _decide_forced(problem: Problem, target: Target, rows: Sequence[Row], forced: str | Choice) -> Decision:
    """A Choice brings its config. A bare name takes that of a matching row for the route, or the rule's."""
    routes = routes_for(problem.op, target.arch)
    name = forced.route if isinstance(forced, Choice) else forced
    if isinstance(forced, Choice):
        routes = [route for route in routes if route.form == forced.form]
    named = [route for route in routes if route.name == name]
    if not named:
        form = f"{forced.form} " if isinstance(forced, Choice) else ""
        known = ", ".join(dict.fromkeys(route.name for route in routes)) or "none"
        raise ValueError(f"route is {name!r}; the {form}{problem.op} routes on {target.arch} are: {known}")
    for route in named:
        if route.declines(problem, target):
            continue
        if isinstance(forced, Choice):
            return Decision(route, route.configure(forced.config, problem, target))
        own_rows = (row for row in rows if row.route == name and row.matches(problem, target.arch))
        usable = (row for row in own_rows if not why_unusable(route, row.config, problem, target))
        return _configured(route, next(usable, None) if route is named[0] else None, problem, target)
    raise ValueError(f"route {name!r} cannot run this call: {named[0].declines(problem, target)}")
