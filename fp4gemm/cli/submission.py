"""`fp4gemm submission build` and `fp4gemm submission check`."""

import functools
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import torch
import typer

from fp4gemm.cli.common import progress_bars

submission_app = typer.Typer(
    no_args_is_help=True, help="Build and check entries for GPU MODE's leaderboards."
)


class BoardKey(StrEnum):
    gemm = "gemm"
    moe = "moe"


class ShapeKind(StrEnum):
    test = "test"
    benchmark = "benchmark"


@submission_app.command()
def build(
    board: Annotated[BoardKey, typer.Argument(help="gemm is amd-mxfp4-mm; moe is amd-moe-mxfp4.")],
    output: Annotated[Path, typer.Option("--output", "-o", dir_okay=False, help="The .py file to write.")],
) -> None:
    """Write the single file that the server takes, with a row for each shape. $FP4GEMM_ROUTES counts."""
    from fp4gemm.tools.leaderboard.boards import BOARDS
    from fp4gemm.tools.leaderboard.bundle import board_decisions, build_submission, unused_overlay_rows

    content = build_submission(BOARDS[board]).encode()
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_bytes(content)
    rows, lines = len(board_decisions(BOARDS[board])), content.count(b"\n")
    typer.echo(f"wrote {output} for {BOARDS[board].name}: {lines:,} lines, {rows} rows")
    if unused := unused_overlay_rows(BOARDS[board]):
        typer.echo(
            f"left out, as no shape of the board takes it: the row at {unused[0].origin}"
            + f", and {len(unused) - 1} more" * (len(unused) > 1)
        )


@submission_app.command()
def check(
    file: Annotated[Path, typer.Argument(help="A submission. It is run, so check only files you trust.")],
    board: Annotated[BoardKey | None, typer.Option(help="The board, if no header names it.")] = None,
    only: Annotated[ShapeKind | None, typer.Option(help="Run only these shapes.")] = None,
    repeats: Annotated[int, typer.Option(min=2, help="Sets of new inputs for each shape.")] = 2,
    seed: Annotated[int, typer.Option(min=0, max=2**32, help="Chooses the inputs.")] = 0,
    simulate: Annotated[bool, typer.Option("--simulate", help="Use the simulator even with a GPU.")] = False,
    quick: Annotated[
        bool, typer.Option("--quick", help="Run cut-down shapes, which miss some faults.")
    ] = False,
    jobs: Annotated[
        int, typer.Option(min=1, max=16, help="Processes in the simulator. The board itself uses two.")
    ] = 2,
    time_limit: Annotated[
        int | None,
        typer.Option(
            min=1, max=86400, help="Seconds for all shapes.", show_default="the board's; an hour if simulated"
        ),
    ] = None,
    kernelguard: Annotated[bool, typer.Option(help="Run kernelguard, the server's pre-check.")] = True,
    estimate: Annotated[bool, typer.Option(help="In the simulator, estimate the benchmarks' times.")] = True,
) -> None:
    """Apply the server's rules, then run the board's true shapes against the torch definition.

    A GPU also times them. Without one, the gfx950 simulator runs them.
    The exit status is 0 for PASS, 1 for FAIL, and 3 if the file cannot be checked without a GPU.
    """
    from fp4gemm.tools.leaderboard.boards import BOARDS
    from fp4gemm.tools.leaderboard.checking import CheckOptions, check_submission

    named, simulated = BOARDS[board] if board else None, simulate or not torch.cuda.is_available()
    if quick and not simulated:
        raise ValueError("a GPU runs the true sizes in seconds; --quick goes with --simulate")
    options = CheckOptions(
        named, only, repeats, seed, simulated, quick, jobs, time_limit, kernelguard, estimate
    )
    with progress_bars(summaries=False) as bars:
        # Through sys.stdout as it is now, which on a terminal keeps the lines above the bar.
        echo = functools.partial(print, flush=True)
        verdict = check_submission(file, options, echo, functools.partial(bars.track, description="shapes"))
    raise typer.Exit(verdict)
