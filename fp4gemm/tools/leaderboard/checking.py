"""The whole of `submission check`, and the report that it prints."""

import os
import re
import statistics
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from fp4gemm.sim.context import AITER_KERNELS_VARIABLE
from fp4gemm.target import target_of
from fp4gemm.tools.leaderboard.boards import Board, shape_label
from fp4gemm.tools.leaderboard.estimating import estimate_submission
from fp4gemm.tools.leaderboard.harness import board_cases, run_cases
from fp4gemm.tools.leaderboard.rules import RulesBroken, check_rules, imports_fp4gemm, read_submission
from fp4gemm.tools.leaderboard.trials import ShapeResult, SubmissionFailed, TrialSettings

Echo = Callable[[str], None]


class CheckOptions(NamedTuple):
    board: Board | None
    only: str | None
    repeats: int
    seed: int
    simulate: bool
    time_limit_s: int | None
    kernelguard: bool
    estimate: bool = True


def check_submission(path: Path, options: CheckOptions, echo: Echo) -> bool:
    try:
        source = read_submission(path)
        board = check_rules(source, path.name, options.board, kernelguard=options.kernelguard)
    except RulesBroken as broken:
        echo(f"FAIL: the server would refuse {path}\n{textwrap.indent(str(broken), '  ')}")
        return False
    guard = "kernelguard" if options.kernelguard else "kernelguard not run"
    echo(f"{board.name}: {path} meets the rules (size, header, banned word, {guard})")
    try:
        _run_and_report(source, board, options, echo)
    except SubmissionFailed as failure:
        echo(f"FAIL: {failure}")
        return False
    if options.estimate and options.only != "test" and _is_simulated(options) and not imports_fp4gemm(source):
        _report_estimates(source, board, echo)
    if imports_fp4gemm(source):
        echo(
            f"FAIL: the results are right, but the server cannot run {path}: it imports fp4gemm, which the "
            f"server lacks. `fp4gemm submission build {board.key} -o FILE` writes a file that it can run."
        )
        return False
    gaps = list(_not_checked(source, options))
    echo(f"PASS, in part. Not checked: {'; '.join(gaps)}" if gaps else "PASS")
    return True


def _not_checked(source: str, options: CheckOptions) -> Iterator[str]:
    if not options.kernelguard:
        yield "kernelguard"
    if options.only:
        yield f"all but the {options.only} shapes"
    if re.search(r"^\s*(from|import) aiter\b", source, re.MULTILINE):
        if _is_simulated(options) and not os.environ.get(AITER_KERNELS_VARIABLE):
            yield f"rows that need aiter, as ${AITER_KERNELS_VARIABLE} is not set"
        if not _is_simulated(options) and target_of(torch.device("cuda")).arch != "gfx950":
            yield "rows that need aiter, as this GPU is not a gfx950"


def _is_simulated(options: CheckOptions) -> bool:
    return options.simulate or not torch.cuda.is_available()


def _run_and_report(source: str, board: Board, options: CheckOptions, echo: Echo) -> None:
    simulated = _is_simulated(options)
    place = "in the gfx950 simulator, cut down" if simulated else f"on {torch.cuda.get_device_name()}"
    echo(f"Each shape runs {place}, with {options.repeats} sets of inputs.")
    cases = board_cases(board, options.only)
    width = max(len(shape_label(case.problem)) for case in cases)
    row = f"{{:9}}  {{:{width}}}  {{:9}}  {{:>14}}  {{}}".format
    echo(row("", "shape", "route", "tolerance used", "run as" if simulated else "first call        time"))

    settings = TrialSettings(board.tolerance, options.repeats, options.seed, simulated)
    reports = []
    for report in run_cases(source, cases, settings, options.time_limit_s or board.time_limit_s):
        (kind, problem), result, _ = report
        last = result.shape if simulated else _times(result)
        echo(row(kind, shape_label(problem), result.route or "-", f"{result.tolerance_used:.0%}", last))
        reports.append(report)
    if not simulated:
        echo(f"cold start: {reports[-1].cold_start_s:.1f} s (the import and every first call, caches empty)")
    if times_us := [report.result.time_us for report in reports if report.result.time_us is not None]:
        echo(f"geomean: {statistics.geometric_mean(times_us):.2f} us")


def _report_estimates(source: str, board: Board, echo: Echo) -> None:
    echo(
        "Estimates of the kernels' time at full size. They leave out the harness's overhead and any torch op."
    )
    totals = []
    for problem, estimate in zip(
        board.benchmarks, estimate_submission(source, board.benchmarks), strict=False
    ):
        if isinstance(estimate, str):
            echo(f"  {shape_label(problem)} has no estimate: {estimate}")
            return
        echo(textwrap.indent(f"{shape_label(problem)}, {estimate}", "  "))
        totals.append(estimate.us)
    echo(f"  The estimates' geometric mean is {statistics.geometric_mean(totals):.1f} us. It is not a score.")


def _times(result: ShapeResult) -> str:
    return f"{result.first_call_s:8.1f} s" + ("" if result.time_us is None else f"{result.time_us:9.1f} us")
