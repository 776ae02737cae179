"""`fp4gemm routes diff`."""

import contextlib
import json
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

import fp4gemm
from fp4gemm.backends.gfx950.cost_model import modelled_us
from fp4gemm.backends.registry import named_target
from fp4gemm.cli.common import AsJson, counted, printable, progress_bars, show
from fp4gemm.cli.simulation import compiled_call
from fp4gemm.problem import LinearProblem, Problem
from fp4gemm.routing.router import decide
from fp4gemm.routing.table.checks import check_row, problem_at, row_problems
from fp4gemm.routing.table.diff import Change, changes
from fp4gemm.routing.table.files import read_rows, shipped_rows
from fp4gemm.routing.table.format import describe_choice, label
from fp4gemm.routing.table.ranges import describe_sizes
from fp4gemm.routing.table.row import Row
from fp4gemm.tools.bench.report import plain_table
from fp4gemm.tools.estimate.calls import ARCH, why_no_estimate

_SIDES = {"old": "-", "new": "+"}
_MOST_LISTED = 20
_NO_CHANGE = "no shape changes its route or config"


def diff(
    old: Path,
    new: Path,
    overlay: Annotated[bool, typer.Option("--overlay", help="Lay both over the shipped table.")] = False,
    estimates: Annotated[
        int, typer.Option(min=0, metavar="N", help="Compile and estimate the worst N changes for gfx950.")
    ] = 20,
    every: Annotated[bool, typer.Option("--all", help=f"List more than the worst {_MOST_LISTED}.")] = False,
    as_json: AsJson = False,
) -> None:
    """List the shapes that two tables route differently, worst first, with gfx950's estimates."""
    below = shipped_rows() if overlay else []
    # The old table may be the broken one that the change mends.
    differing = changes([*read_rows(old, check=False), *below], [*read_rows(new), *below])
    found = [(change, _change_record(change)) for change in differing if change.is_real]
    found.sort(key=lambda pair: -_slowdown(pair[1]))
    estimable = [(change, record) for change, record in found if change.row.arch == ARCH]
    with progress_bars(summaries=False) as progress:
        for change, record in progress.track(estimable[:estimates], description="estimating"):
            _add_estimates(change, record)
    found.sort(key=lambda pair: -_slowdown(pair[1]))
    if as_json:
        typer.echo(json.dumps([record for _, record in found], indent=1))
        return
    show(_summary([record for _, record in found], len(differing) - len(found)))
    for change, _ in found if every else found[:_MOST_LISTED]:
        row, layout = change.row, f" layout={change.layout}" if change.layout else ""
        show(f"{row.arch} {row.op} {row.precision} {describe_sizes(change.sizes)}{layout}")
        show(f"  - {_describe_side(change, change.old)}\n  + {_describe_side(change, change.new)}")
    if not every and found[_MOST_LISTED:]:
        show(f"and {len(found) - _MOST_LISTED} more; --all lists them")
    if estimates and estimable:
        _show_estimates([record for _, record in found if "estimated_at" in record])
        if left := estimable[estimates:]:
            show(f"{len(left)} more have no estimate; --estimates {len(estimable)} shows them all")


def _summary(records: list[dict[str, Any]], same: int) -> str:
    lines = [f"{counted(len(records), 'range')} of shapes changed" if records else _NO_CHANGE]
    lines[0] += f"; {same} more gain or lose a row, and run as they did" * bool(same)
    moves = Counter(
        (record["arch"], record["op"], record["old"]["route"], record["new"]["route"]) for record in records
    )
    for (arch, op, old, new), count in moves.most_common():
        lines.append(printable(f"  {count} {arch} {op}: {old} to {'another config' if old == new else new}"))
    return "\n".join(lines)


def _slowdown(record: dict[str, Any]) -> float:
    """New time over old, by the best evidence that there is for both sides. With none, 1."""
    sides = record["old"], record["new"]
    for times in [side.get("estimate", {}).get("us") for side in sides], [side["rough_us"] for side in sides]:
        if all(times):
            return times[1] / times[0]
    return 1


def _rough_us(change: Change, row: Row | None) -> float | None:
    """What orders the changes before anything is compiled: gfx950's cost model, or else a row's own time."""
    if (change.row.arch, change.row.op) == (ARCH, "linear"):
        problem, target = _largest_problem(change), named_target(ARCH)
        with contextlib.suppress(ValueError):  # The old row may name no route.
            choice = decide(problem, target, [row] if row else []).choice
            if choice.form == "native" and choice.route != "torch" and isinstance(problem, LinearProblem):
                return modelled_us(choice.route, choice.config, problem, target)
    return float(row.measurement["us"]) if row and "us" in row.measurement else None


def _describe_side(change: Change, row: Row | None) -> str:
    if row:
        time = f", {row.measurement['us']} us" if "us" in row.measurement else ""
        return printable(f"{describe_choice(row.route, row.config)} ({row.origin}, {row.source}{time})")
    ends = dict.fromkeys(describe_choice(choice.route, choice.config) for choice in change.rule_choices())
    return f"{' up to '.join(ends)} (the rule)"


def _change_record(change: Change) -> dict[str, Any]:
    def side(row: Row | None) -> dict[str, Any]:
        choice = row or change.rule_choices()[0]
        place = {"row": row and row.origin, "rough_us": _rough_us(change, row)}
        return {"route": choice.route, "config": choice.config, **place}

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
            if row:
                check_row(row)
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
