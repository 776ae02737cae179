"""`fp4gemm routes check` and `fp4gemm routes diff`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

import fp4gemm
from fp4gemm.cli.common import AsJson, show
from fp4gemm.cli.explain import explain
from fp4gemm.estimation.simulator import simulator
from fp4gemm.routing.table.checks import row_notes
from fp4gemm.routing.table.diff import Change, changes
from fp4gemm.routing.table.files import read_rows, shipped_rows, table_paths
from fp4gemm.routing.table.format import MOST_FAULTS, TableError, describe_choice, label
from fp4gemm.routing.table.ranges import describe_sizes
from fp4gemm.routing.table.row import Row
from fp4gemm.testing.cases import WrongResultError
from fp4gemm.testing.cut_down import check_trial, cut_trials, row_choices

routes_app = typer.Typer(no_args_is_help=True, help="Explain, check and compare route tables.")
routes_app.command()(explain)


@routes_app.command()
def check(
    file: Annotated[
        Path | None, typer.Argument(help="Default: the shipped table and FP4GEMM_ROUTES.")
    ] = None,
    simulate: Annotated[bool, typer.Option("--simulate", help="Also execute the gfx950 rows.")] = False,
) -> None:
    """Name the file, line and cause of every fault in a route table, and any config that is cut to fit."""
    failed = False
    for path in [file] if file else table_paths():
        try:
            rows = read_rows(path)
        except TableError as error:
            typer.echo(error, err=True)
            failed = True
            continue
        notes = list(row_notes(rows))
        for note in notes[:MOST_FAULTS]:
            show(note)
        changed = f"; the config of {_count(len(notes), 'row')} is changed before it runs" if notes else ""
        show(f"{path}: {_count(len(rows), 'row')}, no faults in the table{changed}")
        failed |= simulate and not _simulate(rows)
    raise typer.Exit(int(failed))


def _simulate(rows: list[Row]) -> bool:
    runnable = [row for row in rows if row.arch == "gfx950" and row.route != "aiter_ck"]
    failures = 0
    with simulator(fetch_aiter=any(row.route == "hip_asm" for row in runnable)):
        for row in runnable:
            trials = cut_trials(row_choices(row), row.arch)
            try:
                for problem, choice in trials:
                    check_trial(problem, choice)
            except (WrongResultError, fp4gemm.sim.SimulationError) as error:
                typer.echo(f"{row.origin}: {row.route} fails on {label(problem)}: {error}", err=True)
                failures += 1
            else:
                show(f"{row.origin}: {row.route} is right on {', '.join(label(p) for p, _ in trials)}")
    show(f"simulated {_count(len(runnable), 'row')}, of which {failures} failed")
    if skipped := len(rows) - len(runnable):
        show(f"not run: {_count(skipped, 'row')} of other architectures, or for aiter_ck")
    return not failures


@routes_app.command()
def diff(
    old: Path,
    new: Path,
    overlay: Annotated[bool, typer.Option("--overlay", help="Lay both over the shipped table.")] = False,
    as_json: AsJson = False,
) -> None:
    """List every shape whose route or config differs between two tables."""
    below = shipped_rows() if overlay else []
    # The old table may be the broken one that the change mends.
    found = changes([*read_rows(old, check=False), *below], [*read_rows(new), *below])
    records = [_change_record(change) for change in found]
    if as_json:
        typer.echo(json.dumps(records, indent=1))
        return
    for change in found:
        row, layout = change.row, f" layout={change.layout}" if change.layout else ""
        show(f"{row.arch} {row.op} {row.precision} {describe_sizes(change.sizes)}{layout}")
        show(f"  - {_describe_side(change, change.old)}\n  + {_describe_side(change, change.new)}")
    show(
        f"{_count(len(found), 'range')} of shapes changed"
        if found
        else "no shape changes its route or config"
    )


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


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
