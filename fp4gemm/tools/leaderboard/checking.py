"""The whole of `submission check`, and the report that it prints."""

import enum
import statistics
import textwrap
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

import fp4gemm.sim
from fp4gemm.problem import Problem
from fp4gemm.target import target_of
from fp4gemm.tools.estimate.calls import estimate_of
from fp4gemm.tools.leaderboard.boards import CUT_DOWN_LEAVES_OUT, Board, shape_label
from fp4gemm.tools.leaderboard.estimating import clock_submission
from fp4gemm.tools.leaderboard.harness import (
    CaseReport,
    board_cases,
    board_runs,
    divide_cases,
    fetch_what_it_needs,
    run_cases,
    uses_aiter,
)
from fp4gemm.tools.leaderboard.rules import RulesBroken, check_rules, imports_fp4gemm, read_submission
from fp4gemm.tools.leaderboard.trials import CannotCheck, ShapeResult, SubmissionFailed, TrialSettings

Echo = Callable[[str], None]
Track = Callable[[Iterable[CaseReport], int], Iterable[CaseReport]]  # shows progress through so many

_SIMULATED_LIMIT_S = 3600


class Verdict(enum.IntEnum):
    """As the exit status. 2 is that of a mistyped command."""

    PASS = 0
    FAIL = 1
    CANNOT_CHECK = 3


class CheckOptions(NamedTuple):
    board: Board | None
    only: str | None
    repeats: int
    seed: int
    simulated: bool
    quick: bool
    jobs: int
    time_limit_s: int | None
    kernelguard: bool
    estimate: bool


def check_submission(path: Path, options: CheckOptions, echo: Echo, track: Track) -> Verdict:
    try:
        source = read_submission(path)
        board = check_rules(source, path.name, options.board, kernelguard=options.kernelguard)
    except RulesBroken as broken:
        echo(f"FAIL: the server would refuse {path}\n{textwrap.indent(str(broken), '  ')}")
        return Verdict.FAIL
    guard = "kernelguard" if options.kernelguard else "kernelguard not run"
    echo(f"{board.name}: {path} meets the rules (size, header, banned word, {guard})")
    try:
        reports = _run_and_report(source, board, options, echo, track)
    except SubmissionFailed as failure:
        echo(f"FAIL: {failure}")
        return Verdict.FAIL
    except CannotCheck as lack:
        echo(f"NO VERDICT: {path} cannot be checked without a GPU. At {lack}")
        return Verdict.CANNOT_CHECK
    if imports_fp4gemm(source):
        echo(
            f"FAIL: the results are right, but the server cannot run {path}: it imports fp4gemm, which the "
            f"server lacks. `fp4gemm submission build {board.key} -o FILE` writes a file that it can run."
        )
        return Verdict.FAIL
    if options.estimate and options.only != "test" and options.simulated:
        _report_estimates(source, board, echo)
    gaps = dict.fromkeys(_not_checked(source, board, options, reports))
    echo(f"PASS, in part. Not checked: {'; '.join(gaps)}" if gaps else "PASS")
    return Verdict.PASS


def _not_checked(
    source: str, board: Board, options: CheckOptions, reports: list[CaseReport]
) -> Iterator[str]:
    if options.quick:
        yield f"the true sizes ({CUT_DOWN_LEAVES_OUT[board.key]}), and any kernel chosen by exact shape"
    if not options.kernelguard:
        yield "kernelguard"
    if options.only:
        yield f"all but the {options.only} shapes"
    cases = board_cases(board, options.only)
    if options.simulated and len(divide_cases(cases, options.jobs)) > len(board_runs(cases)):
        yield "what one shape leaves for the next, as --jobs is above 2"
    if not options.simulated and uses_aiter(source) and target_of(torch.device("cuda")).arch != "gfx950":
        yield "rows that need aiter, as this GPU is not a gfx950"
    for report in reports:
        yield from report.result.gaps


def _run_and_report(
    source: str, board: Board, options: CheckOptions, echo: Echo, track: Track
) -> list[CaseReport]:
    simulated, cases = options.simulated, board_cases(board, options.only)
    if simulated:
        fetch_what_it_needs(source)
    place = "in the gfx950 simulator" if simulated else f"on {torch.cuda.get_device_name()}"
    size = "cut down" if options.quick else "at its true size"
    echo(f"Each shape runs {place}, {size}, with {options.repeats} sets of inputs.")
    width = max(len(shape_label(case.problem)) for case in cases)
    row = f"{{:>5}}  {{:9}}  {{:{width}}}  {{:9}}  {{:>14}}  {{}}".format
    last = "run as" if options.quick else "checked in" if simulated else "first call        time"
    echo(row("", "", "shape", "route", "tolerance used", last))

    settings = TrialSettings(board.tolerance, options.repeats, options.seed, simulated, options.quick)
    limit_s = options.time_limit_s or (_SIMULATED_LIMIT_S if simulated else board.time_limit_s)
    runs = divide_cases(cases, options.jobs if simulated else 1)
    reports = []
    for report in track(run_cases(source, runs, settings, limit_s), len(cases)):
        reports.append(report)
        (kind, problem), result, seconds, _ = report
        last = result.shape if options.quick else f"{seconds:8.1f} s" if simulated else _times(result)
        done, used = f"{len(reports)}/{len(cases)}", f"{result.tolerance_used:.0%}"
        echo(row(done, kind, shape_label(problem), result.route or "-", used, last))
    if not simulated:
        echo(f"cold start: {reports[-1].cold_start_s:.1f} s (the import and every first call, caches empty)")
    if times_us := [report.result.time_us for report in reports if report.result.time_us is not None]:
        echo(f"geomean: {statistics.geometric_mean(times_us):.2f} us")
    return reports


def _report_estimates(source: str, board: Board, echo: Echo) -> None:
    echo(
        "Estimates of the kernels' time at full size. They leave out the harness's overhead and any torch op."
    )
    totals = []
    try:
        estimates = clock_submission(source, board.benchmarks, _estimate)
        for problem, estimate in zip(board.benchmarks, estimates, strict=True):
            echo(textwrap.indent(f"{shape_label(problem)}, {estimate}", "  "))
            totals.append(estimate.us)
    except (SubmissionFailed, CannotCheck) as reason:
        echo(f"  There is no estimate for {reason}")
    else:
        mean_us = statistics.geometric_mean(totals)
        echo(f"  The estimates' geometric mean is {mean_us:.1f} us. It is not a score.")


def _estimate(run: "fp4gemm.sim.Run", problem: Problem) -> "fp4gemm.sim.Estimate":
    return estimate_of(run, problem.op)


def _times(result: ShapeResult) -> str:
    return f"{result.first_call_s:8.1f} s" + ("" if result.time_us is None else f"{result.time_us:9.1f} us")
