"""`fp4gemm submission build` and `fp4gemm submission check`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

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
    time_limit: Annotated[
        int | None, typer.Option(min=1, max=86400, help="Seconds for all shapes.", show_default="the board's")
    ] = None,
    kernelguard: Annotated[bool, typer.Option(help="Run kernelguard, the server's pre-check.")] = True,
    estimate: Annotated[bool, typer.Option(help="In the simulator, estimate the benchmarks' times.")] = True,
) -> None:
    """Apply the server's rules, then run the board's shapes against the torch definition.

    A GPU runs and times the real shapes. Without one, the gfx950 simulator runs cut-down shapes.
    """
    from fp4gemm.tools.leaderboard.boards import BOARDS
    from fp4gemm.tools.leaderboard.checking import CheckOptions, check_submission

    named = BOARDS[board] if board else None
    options = CheckOptions(named, only, repeats, seed, simulate, time_limit, kernelguard, estimate)
    if not check_submission(file, options, typer.echo):
        raise typer.Exit(1)
