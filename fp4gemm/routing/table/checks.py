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
from fp4gemm.routing.router import routes_for
from fp4gemm.routing.table.format import unknown_name
from fp4gemm.routing.table.row import Row

Sizes = dict[str, tuple[int, int]]


def size_step(op: str, name: str) -> int:
    """Sizes that lie along a quantised axis are whole blocks."""
    return BLOCK if name == "k" or (op, name) == ("moe", "n") else 1


def reachable_sizes(op: str, sizes: Sizes) -> Sizes | None:
    """The ranges, narrowed to the sizes that the router can be asked for, or None if there are none."""
    steps = {name: size_step(op, name) for name in sizes}
    narrowed = {
        name: (round_up(low, steps[name]), high - high % steps[name]) for name, (low, high) in sizes.items()
    }
    if op == "moe":
        narrowed["m"] = sizes["m"][0], min(sizes["m"][1], chunk_tokens(sizes["top_k"][0]))
    return narrowed if all(low <= high for low, high in narrowed.values()) else None


def shared_sizes(first: Row, second: Row) -> Sizes | None:
    """The ranges of the problems that both rows match, or None."""
    if (first.arch, first.op, first.precision) != (second.arch, second.op, second.precision):
        return None
    if first.layout and second.layout and first.layout != second.layout:
        return None
    if any(
        low > second.sizes[name][1] or high < second.sizes[name][0]
        for name, (low, high) in first.sizes.items()
    ):
        return None
    both = {
        name: (max(low, second.sizes[name][0]), min(high, second.sizes[name][1]))
        for name, (low, high) in first.sizes.items()
    }
    return reachable_sizes(first.op, both)


def sizes_outside(sizes: Sizes, cut: Sizes) -> Iterator[Sizes]:
    """Disjoint ranges that hold all of `sizes` but its part in `cut`. M is cut last, to leave few rows."""
    rest = dict(sizes)
    for name in reversed(sizes):
        (low, high), (cut_low, cut_high) = rest[name], cut[name]
        for side in (low, min(high, cut_low - 1)), (max(low, cut_high + 1), high):
            if side[0] <= side[1]:
                yield rest | {name: side}
        rest[name] = max(low, cut_low), min(high, cut_high)
        if rest[name][0] > rest[name][1]:
            return


def describe_sizes(sizes: Sizes) -> str:
    return " ".join(f"{name}={low}" + f"..{high}" * (low != high) for name, (low, high) in sizes.items())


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
    for option in row.config:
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
    """The faults of one file's rows, each as "file:line: cause"."""
    faults = []
    for row in rows:
        try:
            check_row(row)
        except ValueError as error:
            faults.append(f"{row.origin}: {error}")
    return faults + _overlap_faults(rows)


def _overlap_faults(rows: Sequence[Row]) -> list[str]:
    """One for each row that overlaps an earlier one. Going up through M keeps a long table quick."""
    faults: dict[int, str] = {}
    spanning: list[int] = []
    for index in sorted(range(len(rows)), key=lambda i: rows[i].sizes["m"]):
        (low, _), n = rows[index].sizes["m"], rows[index].sizes["n"]
        spanning = [other for other in spanning if rows[other].sizes["m"][1] >= low and other not in faults]
        for other in spanning:
            earlier, row = rows[min(index, other)], rows[max(index, other)]
            near = rows[other].sizes["n"][0] <= n[1] and n[0] <= rows[other].sizes["n"][1]
            if near and (shared := shared_sizes(earlier, row)):
                hidden = shared == reachable_sizes(row.op, row.sizes) and earlier.layout in (None, row.layout)
                fault = "is unreachable, as it wholly overlaps" if hidden else "overlaps"
                cause = f"this row {fault} the row at {earlier.origin} ({describe_sizes(shared)})"
                faults.setdefault(max(index, other), f"{row.origin}: {cause}")
        spanning.append(index)
    return list(faults.values())
