"""Runs a submission in a process of its own, so that a crash or a hang ends in a report."""

import multiprocessing
import os
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fp4gemm.leaderboard.boards import Board, shape_label
from fp4gemm.leaderboard.trials import (
    ShapeResult,
    SubmissionFailed,
    TrialSettings,
    import_submission,
    run_shape,
    simulator_if,
)
from fp4gemm.problem import Problem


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
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, receiver:
        path = Path(folder, "submission.py")
        path.write_bytes(source.encode())
        worker = context.Process(target=_work, args=(path, cases, settings, sender))
        worker.start()
        sender.close()
        try:
            deadline = time.monotonic() + time_limit_s
            cold_start_s = _receive(receiver, worker, deadline, "import")
            for case in cases:
                result = _receive(receiver, worker, deadline, f"{case.kind} {shape_label(case.problem)}")
                cold_start_s += result.first_call_s
                yield CaseReport(case, result, cold_start_s)
        finally:
            worker.kill()
            worker.join()


def _receive(receiver: Connection, worker: BaseProcess, deadline: float, step: str) -> Any:
    if not receiver.poll(max(0, deadline - time.monotonic())):
        raise SubmissionFailed(f"{step}: the time limit ran out")
    try:
        message = receiver.recv()
    except EOFError:
        worker.join(10)
        raise SubmissionFailed(f"{step}: the process ended with status {worker.exitcode}") from None
    if isinstance(message, str):
        raise SubmissionFailed(f"{step}: {message}")
    return message


def _work(path: Path, cases: Sequence[Case], settings: TrialSettings, sender: Connection) -> None:
    """Sends the import's seconds, then a result for each case, or a string that says what went wrong."""
    os.dup2(2, 1)  # what the submission prints stays out of the report
    os.chdir(path.parent)
    if not settings.simulated:
        for cache in ("TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR"):
            os.environ[cache] = str(path.parent / cache.lower())
    try:
        with simulator_if(settings.simulated):
            began = time.perf_counter()
            module = import_submission(path)
            sender.send(time.perf_counter() - began)
            for kind, problem in cases:
                timed = kind == "benchmark" and not settings.simulated
                sender.send(run_shape(module, problem, settings, timed=timed))
                torch.cuda.empty_cache()
    except SubmissionFailed as failure:
        sender.send(str(failure))
    except Exception as error:
        sender.send(f"it raised an exception.\n{_traceback_from(path, error)}")


def _traceback_from(path: Path, error: Exception) -> str:
    """The traceback from the submission's first frame on, or all of it if the submission has none."""
    report = traceback.TracebackException.from_exception(error)
    first = next((i for i, frame in enumerate(report.stack) if frame.filename == str(path)), 0)
    del report.stack[:first]
    return "".join(report.format()).replace(str(path), path.name).rstrip()
