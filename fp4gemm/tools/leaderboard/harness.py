"""Runs a submission in a process of its own, so that a crash or a hang ends in a report."""

import contextlib
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

import fp4gemm.sim
from fp4gemm.problem import Problem
from fp4gemm.tools.harness.workers import CallFailedError, Worker
from fp4gemm.tools.leaderboard.boards import Board, shape_label
from fp4gemm.tools.leaderboard.trials import (
    ShapeResult,
    SubmissionFailed,
    TrialSettings,
    import_submission,
    run_shape,
)


class Case(NamedTuple):
    kind: str  # "test" or "benchmark"
    problem: Problem


class CaseReport(NamedTuple):
    case: Case
    result: ShapeResult
    # The file's import and every first call so far. On a GPU the compilers' caches start empty.
    cold_start_s: float


def board_cases(board: Board, only: str | None = None) -> list[Case]:
    kinds = {"test": board.tests, "benchmark": board.benchmarks}
    return [Case(kind, problem) for kind in kinds if only in (None, kind) for problem in kinds[kind]]


def run_cases(
    source: str, cases: Sequence[Case], settings: TrialSettings, time_limit_s: float
) -> Iterator[CaseReport]:
    """Yields each case as it passes, and raises SubmissionFailed at the first that does not."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        contextlib.closing(Worker()) as worker,
    ):
        path = Path(folder, "submission.py")
        path.write_bytes(source.encode())
        deadline = time.monotonic() + time_limit_s

        def step(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
            left_s = max(0, deadline - time.monotonic())
            try:
                outcome = worker.call(_attempt, path, settings, function, *arguments, timeout=left_s)
            except CallFailedError as failure:
                outcome = (
                    f"the time limit of {time_limit_s} s ran out" if failure.kind == "hang" else str(failure)
                )
            if isinstance(outcome, str):
                raise SubmissionFailed(f"{name}: {outcome}")
            return outcome

        cold_start_s = step("import", _import_cold, path)
        for case in cases:
            result = step(f"{case.kind} {shape_label(case.problem)}", _run_case, case)
            cold_start_s += result.first_call_s
            yield CaseReport(case, result, cold_start_s)


# The rest runs in the worker.


def _attempt(path: Path, settings: TrialSettings, function: Callable[..., Any], *arguments: Any) -> Any:
    """The function's result, or a string that says what went wrong."""
    try:
        with fp4gemm.sim.gfx950() if settings.simulated else contextlib.nullcontext():
            return function(settings, *arguments)
    except (SubmissionFailed, fp4gemm.sim.MissingTool) as failure:
        return str(failure)
    except Exception as error:
        return f"it raised an exception.\n{_traceback_from(path, error)}"


def _import_cold(settings: TrialSettings, path: Path) -> float:
    os.dup2(2, 1)  # what the submission prints stays out of the report
    if not settings.simulated:
        for cache in ("TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR"):
            os.environ[cache] = str(path.parent / cache.lower())
    began = time.perf_counter()
    import_submission(path)
    return time.perf_counter() - began


def _run_case(settings: TrialSettings, case: Case) -> ShapeResult:
    torch.cuda.empty_cache()
    timed = case.kind == "benchmark" and not settings.simulated
    return run_shape(sys.modules["submission"], case.problem, settings, timed=timed)


def _traceback_from(path: Path, error: Exception) -> str:
    """The traceback from the submission's first frame on, or all of it if the submission has none."""
    report = traceback.TracebackException.from_exception(error)
    first = next((i for i, frame in enumerate(report.stack) if frame.filename == str(path)), 0)
    del report.stack[:first]
    return "".join(report.format()).replace(str(path), path.name).rstrip()
