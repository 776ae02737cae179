"""`fp4gemm routes`, with its `check` and `import`."""

from pathlib import Path
from typing import Annotated

import typer

import fp4gemm
from fp4gemm.cli.common import check_writable, counted, progress_bars, show
from fp4gemm.cli.diff import diff
from fp4gemm.cli.explain import explain
from fp4gemm.files import write_atomically
from fp4gemm.routing.table.checks import row_notes
from fp4gemm.routing.table.files import read_rows, table_paths
from fp4gemm.routing.table.format import MOST_FAULTS, TableError
from fp4gemm.routing.table.row import Row
from fp4gemm.tools.estimate.simulator import simulator
from fp4gemm.tools.harness.cases import WrongResultError
from fp4gemm.tools.harness.cut_down import check_trial, row_choices, simulated_trials
from fp4gemm.tools.tune.aiter_rows import HEADING, overlay_text, read_tuned_gemms

routes_app = typer.Typer(no_args_is_help=True, help="Explain, check, compare and import route tables.")
routes_app.command()(explain)
routes_app.command()(diff)


@routes_app.command()
def check(
    file: Annotated[
        Path | None, typer.Argument(help="Default: the shipped table and FP4GEMM_ROUTES.")
    ] = None,
    simulate: Annotated[bool, typer.Option("--simulate", help="Also execute the gfx950 rows.")] = False,
    quick: Annotated[
        bool, typer.Option("--quick", help="Execute them cut down, which misses some faults.")
    ] = False,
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
        changed = f"; the config of {counted(len(notes), 'row')} is changed before it runs" if notes else ""
        show(f"{path}: {counted(len(rows), 'row')}, no faults in the table{changed}")
        failed |= (simulate or quick) and not _simulate(rows, quick)
    raise typer.Exit(int(failed))


def _simulate(rows: list[Row], quick: bool) -> bool:
    runnable = [row for row in rows if row.arch == "gfx950" and row.route != "aiter_ck"]
    failures = in_part = 0
    needs_aiter = any(row.route == "hip_asm" for row in runnable)
    with simulator(fetch_aiter=needs_aiter), progress_bars(summaries=False) as bars:
        for row in bars.track(runnable, description="rows"):
            trials = simulated_trials(row_choices(row), row.arch, quick=quick)
            try:
                for trial in trials:
                    check_trial(trial.problem, trial.choice)
            except (WrongResultError, fp4gemm.sim.SimulationError) as error:
                typer.echo(f"{row.origin}: {row.route} fails on {trial}: {error}", err=True)
                failures += 1
            else:
                in_part += any(trial.is_cut_down for trial in trials)
                show(f"{row.origin}: {row.route} is right on {', '.join(map(str, trials))}")
    cut = f", and {in_part} ran cut down, which misses some faults" if in_part else ""
    show(f"simulated {counted(len(runnable), 'row')}, of which {failures} failed{cut}")
    if skipped := len(rows) - len(runnable):
        show(f"not run: {counted(skipped, 'row')} of other architectures, or for aiter_ck")
    return not failures


@routes_app.command("import")
def import_rows(
    file: Annotated[Path, typer.Argument(help="aiter's a4w4_blockscale_tuned_gemm.csv, or one like it.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The overlay to write.")],
    force: Annotated[bool, typer.Option("--force", help="Replace a file that no import wrote.")] = False,
) -> None:
    """Turn aiter's tuned a4w4 GEMM table into an overlay of hip_asm rows."""
    check_writable(output)
    lines = read_tuned_gemms(file)
    if not force and output.is_file() and output.stat().st_size:
        with output.open("rb") as earlier:
            if earlier.read(len(HEADING)) != HEADING.encode():
                raise ValueError(f"{output} was not written by an import; --force replaces it")
    left_out = [line for line in lines if line.left_out]
    if left_out:
        show(
            "\n".join(
                f"{file}:{x.line}: left out {'x'.join(map(str, x.sizes))}: {x.left_out}" for x in left_out
            )
        )
    if not (kept := [line for line in lines if not line.left_out]):
        raise ValueError(f"{file}: no line gives a row for hip_asm, so nothing is written")
    write_atomically(output, overlay_text(kept))
    show(f"wrote {counted(len(kept), 'row')} to {output}, and left out {len(left_out)}")
    show(f"To use the rows, set FP4GEMM_ROUTES to {output.resolve()}")
