"""Why the router picks what it does for one problem."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fp4gemm.backends.registry import backends_for
from fp4gemm.backends.route import Route
from fp4gemm.problem import Problem
from fp4gemm.routing.router import Decision, decide, routes_for, why_unusable
from fp4gemm.routing.table.checks import route_of
from fp4gemm.routing.table.format import sizes_of
from fp4gemm.routing.table.row import Row
from fp4gemm.target import Target


def explain_decision(problem: Problem, target: Target, rows: Sequence[Row]) -> dict[str, Any]:
    """The decision and its reasons, as `routes explain --json` prints them."""
    decision = decide(problem, target, rows)
    others = [route for route in routes_for(problem.op, target.arch) if route is not decision.route]
    # Where the native form runs, the portable one says nothing more.
    native = {r.name for r in routes_for(problem.op, target.arch) if r.form == "native"}
    others = [r for r in others if r.form == "native" or r.name not in native]
    passed = [row for row in rows if row is not decision.row and row.matches(problem, target.arch)]
    nearby = [row for row in rows if row.matches(replace(problem, m=row.sizes["m"][0]), target.arch)]

    def why_passed(row: Row) -> str:
        if decision.row and rows.index(decision.row) < rows.index(row):
            return f"the row at {decision.row.origin} comes first"
        return f"{row.route} cannot run this call: {why_unusable(route_of(row), row.config, problem, target)}"

    return {
        "op": problem.op,
        **sizes_of(problem),
        "precision": problem.precision,
        "layout": problem.layout,
        "arch": target.arch,
        "route": decision.route.name,
        "form": decision.route.form,
        "config": dict(decision.config),
        "config_note": decision.config_note,
        "row": decision.row and _row_record(decision.row),
        "passed_rows": [_row_record(row) | {"why": why_passed(row)} for row in passed],
        "rows_for_other_m": [_row_record(row) for row in nearby if not row.matches(problem, target.arch)],
        "other_routes": [
            {"route": route.name, "form": route.form, "why": _why_lost(route, problem, target, decision)}
            for route in others
        ],
    }


def _row_record(row: Row) -> dict[str, Any]:
    file, _, line = row.origin.rpartition(":")
    place = {"file": file, "line": int(line)}
    return {**place, "m": list(row.sizes["m"]), "route": row.route, "source": row.source, **row.measurement}


def _why_lost(route: Route, problem: Problem, target: Target, decision: Decision) -> str:
    if reason := route.declines(problem, target):
        return f"cannot run it: {reason}"
    if decision.row:
        return f"could run it, but the row names {decision.route.name}"
    if any(
        route in backend.routes and route.name in backend.ranked_routes(problem, target)
        for backend in backends_for(target.arch)
    ):
        return f"could run it, but the rule ranks {decision.route.name} higher"
    return f"could run it, but the rule prefers {decision.route.name} for this shape"
