"""`fp4gemm routes diff`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

import fp4gemm
from fp4gemm.backends.registry import named_target
from fp4gemm.cli.common import AsJson, counted, progress_bars, show
from fp4gemm.cli.simulation import compiled_call
from fp4gemm.problem import Problem
from fp4gemm.routing.router import decide
from fp4gemm.routing.table.checks import problem_at, row_problems
from fp4gemm.routing.table.diff import Change, changes
from fp4gemm.routing.table.files import read_rows, shipped_rows
from fp4gemm.routing.table.format import describe_choice, label
from fp4gemm.routing.table.ranges import describe_sizes
from fp4gemm.routing.table.row import Row
from fp4gemm.tools.bench.report import plain_table
from fp4gemm.tools.estimate.calls import ARCH, why_no_estimate

_SIDES = {"old": "-", "new": "+"}


def diff(
    old: Path,
    new: Path,
    overlay: Annotated[bool, typer.Option("--overlay", help="Lay both over the shipped table.")] = False,
    estimates: Annotated[
        int, typer.Option(min=0, metavar="N", help="Compile and estimate the first N changes for gfx950.")
    ] = 20,
    as_json: AsJson = False,
) -> None:
    """List every shape whose route or config differs between two tables, with gfx950's estimates."""
    below = shipped_rows() if overlay else []
    # The old table may be the broken one that the change mends.
    found = changes([*read_rows(old, check=False), *below], [*read_rows(new), *below])
    records = [_change_record(change) for change in found]
    estimable = [pair for pair in zip(found, records, strict=True) if pair[0].row.arch == ARCH]
    with progress_bars(summaries=False) as progress:
        for change, record in progress.track(estimable[:estimates], description="estimating"):
            _add_estimates(change, record)
    if as_json:
        typer.echo(json.dumps(records, indent=1))
        return
    for change in found:
        row, layout = change.row, f" layout={change.layout}" if change.layout else ""
        show(f"{row.arch} {row.op} {row.precision} {describe_sizes(change.sizes)}{layout}")
        show(f"  - {_describe_side(change, change.old)}\n  + {_describe_side(change, change.new)}")
    changed = f"{counted(len(found), 'range')} of shapes changed"
    show(changed if found else "no shape changes its route or config")
    if estimates and estimable:
        _show_estimates([record for _, record in estimable[:estimates]])
        if left := estimable[estimates:]:
            show(f"{len(left)} more have no estimate; --estimates {len(estimable)} shows them all")


def _describe_side(change: Change, row: Row | None) -> str:
    if row:
        time = f", {row.measurement['us']} us" if "us" in row.measurement else ""
        return f"{describe_choice(row.route, row.config)} ({row.origin}, {row.source}{time})"
    ends = dict.fromkeys(describe_choice(choice.route, choice.config) for choice in change.rule_choices())
    return f"{' up to '.join(ends)} (the rule)"


def _change_record(change: Change) -> dict[str, Any]:
    def side(row: Row | None) -> dict[str, Any]:
        choice = row or change.rule_choices()[0]
        return {"route": choice.route, "config": choice.config, "row": row and row.origin}

    section = {name: getattr(change.row, name) for name in ("arch", "op", "precision")}
    return {
        **section,
        "layout": change.layout,
        **change.sizes,
        "old": side(change.old),
        "new": side(change.new),
    }


def _add_estimates(change: Change, record: dict[str, Any]) -> None:
    problem = _largest_problem(change)
    record["estimated_at"] = f"{label(problem)} {problem.precision}"
    for side in _SIDES:
        row = getattr(change, side)
        try:
            choice = decide(problem, named_target(ARCH), [row] if row else []).choice
        except ValueError as error:
            record[side] |= {"kernels": None, "why_no_kernels": str(error)}
        else:
            record[side] |= {"runs": describe_choice(choice.route, choice.config)} | compiled_call(
                problem, choice
            )


def _largest_problem(change: Change) -> Problem:
    """The largest corner of the ranges that the new row takes and the clock can estimate."""
    row = replace(change.row, sizes=change.sizes, layout=change.layout)
    corners = row_problems(row) if change.new else []
    corners = corners or [
        problem_at(row, {name: span[end] for name, span in row.sizes.items()}) for end in (0, 1)
    ]
    return next((problem for problem in reversed(corners) if not why_no_estimate(problem)), corners[0])


def _show_estimates(records: list[dict[str, Any]]) -> None:
    columns = "shape", "", "estimate, us", "VGPRs", "LDS bytes", "bound by", "route and launches"
    table = plain_table("", *columns, left=[columns[2], *columns[-2:]])
    errors = {}
    for record in records:
        for side, sign in _SIDES.items():
            shape, call = record["estimated_at"] * (side == "old"), record[side]
            if not call["kernels"]:
                table.add_row(shape, sign, "none", "", "", "", call["why_no_kernels"])
                continue
            error = errors[record["op"]] = fp4gemm.sim.ClockError(**call["estimate"]["error"])
            verdict = _verdict(record["old"], call, error.p90) if side == "new" else ""
            table.add_row(shape, sign, f"{call['estimate']['us']:.1f}{verdict}", "", "", "", call["runs"])
            for kernel in call["kernels"]:
                registers = f"{kernel['vgprs']}" + f" ({kernel['spills']} spills)" * bool(kernel["spills"])
                us, bound = f"  {kernel['estimate']['us']:.1f}", kernel["estimate"]["bound"]
                table.add_row("", "", us, registers, str(kernel["lds_bytes"]), bound, f"  {kernel['kernel']}")
    show(table)
    for op, error in errors.items():
        show(f"These are estimates, not measurements. For {op}, {error}.")


def _verdict(old: dict[str, Any], new: dict[str, Any], error: float) -> str:
    if not old["kernels"]:
        return ""
    change = new["estimate"]["us"] / old["estimate"]["us"] - 1
    return f" ({change:+.0%}{', within the error' * (abs(change) <= error)})"
