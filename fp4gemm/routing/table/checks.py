"""What can be wrong with well-formed rows: their routes, their configs, their reach and their overlaps."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from fp4gemm.backends.registry import named_target
from fp4gemm.backends.route import Route
from fp4gemm.format.layouts import LAYOUTS, round_up
from fp4gemm.format.rounding import BLOCK, TIE_RULES, Rounding
from fp4gemm.format.tensor import prepared_layout
from fp4gemm.problem import LinearProblem, MoeProblem, Problem, chunk_tokens
from fp4gemm.routing.router import Decision, routes_for
from fp4gemm.routing.table.format import MOST_FAULTS, clipped, unknown_name
from fp4gemm.routing.table.ranges import RowIndex, describe_sizes, reachable_sizes, size_step
from fp4gemm.routing.table.row import Row


def route_of(row: Row) -> Route:
    routes = routes_for(row.op, row.arch)
    for route in routes:
        if route.name == row.route:
            return route
    raise ValueError(unknown_name(f"{row.arch} {row.op} route", row.route, sorted({r.name for r in routes})))


def problem_at(row: Row, sizes: dict[str, Any]) -> Problem:
    kind = MoeProblem if row.op == "moe" else LinearProblem
    return kind(**sizes, precision=row.precision, layout=row.layout or prepared_layout(row.arch))


def row_problems(row: Row) -> list[Problem]:
    """The problems at the corners of a row's ranges that its route takes, smallest first."""
    route, target = route_of(row), named_target(row.arch)
    taken = (next((p for p in forms if not route.declines(p, target)), None) for forms in _corners(row))
    return [problem for problem in taken if problem]


def _corners(row: Row) -> Iterator[Iterator[Problem]]:
    """Each corner in every layout and tie rule that the row matches, the usual ones first."""
    sizes = reachable_sizes(row.op, row.sizes)
    if sizes is None:
        return
    points = {name: {low, high} for name, (low, high) in sizes.items()}
    for name in "nk":  # Some routes want whole tiles, so a range is also tried on a tile's end and past it.
        whole = round_up(sizes[name][0], 256)
        points[name] |= {min(size, sizes[name][1]) for size in (whole, whole + BLOCK)}
    layouts = [row.layout] if row.layout else sorted(LAYOUTS, key=prepared_layout(row.arch).__ne__)
    for corner in itertools.product(*map(sorted, points.values())):
        problem = problem_at(row, dict(zip(points, corner, strict=True)))
        yield (replace(problem, layout=a, rounding=Rounding(ties=b)) for a in layouts for b in TIE_RULES)


def check_row(row: Row) -> None:
    """Raises a ValueError if nothing can reach the row, or its kernel cannot take its config."""
    route, target = route_of(row), named_target(row.arch)
    for option in route.upgrade(row.config):
        if option not in route.options:
            raise ValueError(unknown_name(f"{route.name} option", option, route.options))
    if reachable_sizes(row.op, row.sizes) is None:
        raise ValueError(f"this row is unreachable: {_why_no_sizes(row)}")
    problems = row_problems(row)
    if not problems:
        reason = route.declines(next(next(_corners(row))), target)
        raise ValueError(f"this row is unreachable, as route {route.name} declines it: {reason}")
    for problem in problems:
        try:
            route.configure(row.config, problem, target)
        except ValueError as error:
            raise ValueError(f"{error} (at m={problem.m} n={problem.n} k={problem.k})") from None


def _why_no_sizes(row: Row) -> str:
    for name, (low, high) in row.sizes.items():
        if round_up(low, size_step(row.op, name)) > high:
            return f"{name} must be a multiple of {BLOCK}"
    return f"moe routes at most {chunk_tokens(row.sizes['top_k'][0])} tokens at a time"


def row_faults(rows: Sequence[Row]) -> list[str]:
    """The faults of one file's rows, each as "file:line: cause". It stops past the most that are shown."""
    return list(itertools.islice(_row_faults(rows), MOST_FAULTS + 1))


def _row_faults(rows: Sequence[Row]) -> Iterator[str]:
    index = RowIndex(rows)
    for place, row in enumerate(rows):
        try:
            check_row(row)
        except ValueError as error:
            yield f"{row.origin}: {clipped(error)}"
        for earlier, shared in itertools.islice(index.overlaps(row, before=place), 1):
            hidden = shared == reachable_sizes(row.op, row.sizes) and earlier.layout in (None, row.layout)
            fault = "is unreachable, as it wholly overlaps" if hidden else "overlaps"
            yield f"{row.origin}: this row {fault} the row at {earlier.origin} ({describe_sizes(shared)})"


def row_notes(rows: Sequence[Row]) -> Iterator[str]:
    """For each sound row whose config does not run as it is written: what changes, and why."""
    for row in rows:
        route, target = route_of(row), named_target(row.arch)
        decisions = (Decision(route, route.configure(row.config, p, target), row) for p in row_problems(row))
        if note := next(filter(None, (decision.config_note for decision in decisions)), None):
            yield f"{row.origin}: note: {note}"
