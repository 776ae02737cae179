"""`fp4gemm profile`."""

import functools
import json
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
import yaml

import fp4gemm
from fp4gemm.backends.route import Choice
from fp4gemm.cli.common import (
    AsJson,
    DType,
    Experts,
    Precision,
    Ties,
    TopK,
    check_writable,
    progress_bars,
    typed_problem,
)
from fp4gemm.cli.submission import BoardKey
from fp4gemm.files import write_atomically
from fp4gemm.format.tensor import prepared_layout
from fp4gemm.problem import Problem
from fp4gemm.routing.table.format import describe_choice, label
from fp4gemm.tools.estimate.calls import ARCH, dry_run, why_no_estimate
from fp4gemm.tools.harness.shapes import named_problems

if TYPE_CHECKING:
    from fp4gemm.tools.profile.launches import CallProfile

# For each shape: its title, and the profile of each file, by the file's name.
Profiles = Iterator[tuple[str, list[tuple[str, "CallProfile"]]]]
_SHAPE_OPTIONS = "experts", "top_k", "precision", "dtype", "ties", "route", "config"
_FILE_OPTIONS = "shape", "board"


def profile(
    context: typer.Context,
    what: Annotated[
        list[str],
        typer.Argument(metavar="M N K | FILE [OTHER]", help="A shape, a submission, or two to compare."),
    ],
    experts: Experts = None,
    top_k: TopK = None,
    precision: Precision = Precision.a4w4,
    dtype: DType = DType.bf16,
    ties: Ties = Ties.even,
    route: Annotated[str | None, typer.Option(help="Force this route.")] = None,
    config: Annotated[list[str] | None, typer.Option(help="Change an option, as in lds_stages=2.")] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(help="For a file: MxNxK, or MxIxHxEXPERTSxTOP_K.", show_default="the benchmark shapes"),
    ] = None,
    board: Annotated[BoardKey | None, typer.Option(help="A file's board, if no header names it.")] = None,
    top: Annotated[int, typer.Option(min=0, help="Stalls shown for each launch.")] = 5,
    as_json: AsJson = False,
    asm: Annotated[Path | None, typer.Option(help="Write the annotated assembly here.")] = None,
    timeline: Annotated[Path | None, typer.Option(help="Write a timeline for Perfetto here.")] = None,
) -> None:
    """Estimate where each launch's time goes on an MI355X, down to the source line. It needs no GPU.

    A file is run, so profile only files you trust. Its results are not checked.
    """
    is_shape = all(word.lstrip("-").isdecimal() for word in what)
    if len(what) not in ((3,) if is_shape else (1, 2)):
        raise ValueError(f"profile takes M N K, one file or two files, and was given: {' '.join(what)}")
    for name in _FILE_OPTIONS if is_shape else _SHAPE_OPTIONS:
        if (source := context.get_parameter_source(name)) and source.name == "COMMANDLINE":
            raise ValueError(f"--{name.replace('_', '-')} goes with {'a file' if is_shape else 'M N K'}")
    check_writable(asm, timeline)
    written = [path.resolve() for path in (asm, timeline) if path]
    if len({*written} - {Path(word).resolve() for word in what}) < len(written):
        raise ValueError("--asm and --timeline each need a file of their own, which is not a submission")
    if is_shape:
        m, n, k = map(int, what)
        problem = typed_problem(m, n, k, experts, top_k, precision, dtype, ties)
        profiles = _profile_shape(replace(problem, layout=prepared_layout(ARCH)), route, config or [])
    else:
        profiles = _profile_files([Path(word) for word in what], board, shape or [])
    _report(profiles, top, as_json, asm, timeline)


def _profile_shape(problem: Problem, route: str | None, changes: Sequence[str]) -> Profiles:
    from fp4gemm.tools.profile.launches import profile_call

    if reason := why_no_estimate(problem, route):
        raise ValueError(f"this call has no estimate: {reason}")
    choice = fp4gemm.resolve(problem, ARCH, route=route)
    if changes:
        changed = Choice(choice.route, {**choice.config, **dict(map(_option, changes))})
        choice = fp4gemm.resolve(problem, ARCH, route=changed)
    call = profile_call(dry_run(problem, choice), problem)
    yield f"{label(problem)} {problem.precision}", [(describe_choice(choice.route, choice.config), call)]


def _option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (name and equals and value.replace("_", "").isalnum()):
        raise ValueError(f"--config is {text!r}; it must be an option and its value, such as lds_stages=2")
    return name, yaml.safe_load(value)


def _profile_files(paths: Sequence[Path], key: str | None, shapes: Sequence[str]) -> Profiles:
    from fp4gemm.tools.leaderboard.boards import BOARDS, board_problem, shape_label
    from fp4gemm.tools.leaderboard.checking import Verdict
    from fp4gemm.tools.leaderboard.estimating import clock_submission
    from fp4gemm.tools.leaderboard.harness import fetch_what_it_needs
    from fp4gemm.tools.leaderboard.rules import entered_board, read_submission
    from fp4gemm.tools.leaderboard.trials import CannotCheck, SubmissionFailed
    from fp4gemm.tools.profile.launches import profile_call

    sources = [read_submission(path) for path in paths]
    board = entered_board(sources[0], BOARDS[key] if key else None)
    entered_board(sources[-1], board)
    problems = [board_problem(board, each) for name in shapes for each in named_problems(name)]
    problems = list(dict.fromkeys(problems or board.benchmarks))
    names = [path.name if len({each.name for each in paths}) == len(paths) else str(path) for path in paths]
    fetch_what_it_needs("\n".join(sources))
    files = [
        (name, clock_submission(source, problems, functools.partial(profile_call, submission=name)))
        for name, source in zip(names, sources, strict=True)
    ]
    with progress_bars(summaries=False) as bars:
        for problem in bars.track(problems, description="shapes"):
            calls = []
            for name, profiles in files:
                try:
                    calls.append((name, next(profiles)))
                except (SubmissionFailed, CannotCheck) as failure:
                    typer.echo(f"error: {name} cannot be profiled. At {failure}", err=True)
                    raise typer.Exit(Verdict.CANNOT_CHECK if type(failure) is CannotCheck else 1) from None
            yield shape_label(problem), calls


def _report(profiles: Profiles, top: int, as_json: bool, asm: Path | None, timeline: Path | None) -> None:
    from fp4gemm.tools.profile import exports, report

    kept: list[tuple[str, str, CallProfile]] = []
    totals = []
    for title, calls in profiles:
        kept += [(title, name, call) for name, call in calls]
        totals.append([call.us for _, call in calls])
        if not as_json:
            names, each = zip(*calls, strict=True)
            if len(calls) == 1:
                lines = report.call_lines(f"{title}, {names[0]}", each[0], top)
            else:
                lines = report.comparison_lines(title, names, each, top)
            print("\n" * (len(totals) > 1) + "\n".join(lines), flush=True)
    if as_json:
        print(json.dumps([{"of": name, **exports.call_record(call)} for _, name, call in kept], indent=1))
    elif len(totals) > 1:
        means = " and ".join(f"{statistics.geometric_mean(us):.2f}" for us in zip(*totals, strict=True))
        print(f"\nThe estimates' geometric mean is {means} us. It is not a score.")
    titled = {f"{title}, {name}": call for title, name, call in kept}
    if asm:
        listing = (line for title, call in titled.items() for line in exports.assembly_lines(title, call))
        write_atomically(asm, "\n".join(listing).encode())
    if timeline:
        write_atomically(timeline, json.dumps(exports.timeline(titled)).encode())
