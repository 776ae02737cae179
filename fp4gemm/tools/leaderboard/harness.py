"""Runs a submission in processes of its own, so that a crash or a hang ends in a report."""

import contextlib
import itertools
import os
import queue
import re
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

import fp4gemm.sim
from fp4gemm.problem import Problem
from fp4gemm.sim.hazards import has_reported_erratum
from fp4gemm.tools.estimate.simulator import simulator
from fp4gemm.tools.harness.workers import START_SECONDS, CallFailedError, Worker
from fp4gemm.tools.leaderboard.boards import Board, shape_label
from fp4gemm.tools.leaderboard.surroundings import Needs, standing_in_for_the_runner
from fp4gemm.tools.leaderboard.trials import (
    CannotCheck,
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
    seconds: float  # drawing, running and judging it
    # The file's import and every first call so far. On a GPU the compilers' caches start empty.
    cold_start_s: float


def board_cases(board: Board, only: str | None = None) -> list[Case]:
    kinds = {"test": board.tests, "benchmark": board.benchmarks}
    return [Case(kind, problem) for kind in kinds if only in (None, kind) for problem in kinds[kind]]


def board_runs(cases: Sequence[Case]) -> list[list[Case]]:
    """The board runs the tests in one process and the benchmarks in another, each in order."""
    return [list(run) for _, run in itertools.groupby(cases, lambda case: case.kind)]


def divide_cases(cases: Sequence[Case], jobs: int) -> list[list[Case]]:
    """What each process runs. The board's own two runs are divided only to make more than two."""
    runs = board_runs(cases) if jobs > 1 else [list(cases)]
    while jobs > 2 and len(runs) < min(jobs, len(cases)):
        runs.remove(longest := max(runs, key=len))
        runs += [longest[::2], longest[1::2]]
    return runs


@contextlib.contextmanager
def saved_submission(source: str) -> Iterator[Path]:
    """Under the name that the board gives it."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "submission.py")
        path.write_bytes(source.encode())
        yield path


@contextlib.contextmanager
def submission_worker() -> Iterator[Worker]:
    with contextlib.closing(Worker()) as worker:
        worker.call(
            os.dup2, 2, 1, timeout=START_SECONDS
        )  # what the submission prints stays out of the report
        yield worker


def fetch_what_it_needs(source: str) -> None:
    """If aiter's kernels cannot be had, the submission is run without, and the report says so."""
    with contextlib.suppress(ImportError), simulator(fetch_aiter=uses_aiter(source)):
        pass


def uses_aiter(source: str) -> bool:
    return bool(re.search(r"^\s*(from|import) aiter\b", source, re.MULTILINE))


def run_cases(
    source: str, runs: Sequence[Sequence[Case]], settings: TrialSettings, time_limit_s: float
) -> Iterator[CaseReport]:
    """Runs side by side, and yields each case as it passes. Raises at the first that does not."""
    outcomes: queue.Queue[CaseReport | Exception] = queue.Queue()

    def report_each(worker: Worker, path: Path, cases: Sequence[Case]) -> None:
        try:
            for report in _run_in_order(worker, path, cases, settings, time_limit_s):
                outcomes.put(report)
        except Exception as error:  # raised again in the caller's thread
            outcomes.put(error)

    with saved_submission(source) as path, contextlib.ExitStack() as workers:
        for cases in runs:
            worker = workers.enter_context(submission_worker())
            threading.Thread(target=report_each, args=(worker, path, cases), daemon=True).start()
        for _ in itertools.chain(*runs):
            if isinstance(outcome := outcomes.get(), Exception):
                raise outcome
            yield outcome


def _run_in_order(
    worker: Worker, path: Path, cases: Sequence[Case], settings: TrialSettings, time_limit_s: float
) -> Iterator[CaseReport]:
    deadline = time.monotonic() + time_limit_s

    def step(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        if not worker.alive:
            raise SubmissionFailed("another process has failed")
        left_s = max(0, deadline - time.monotonic())
        try:
            outcome = worker.call(_attempt, path, settings, function, *arguments, timeout=left_s)
        except CallFailedError as failure:
            late = f"the time limit of {time_limit_s} s ran out"
            outcome = SubmissionFailed(late if failure.kind == "hang" else str(failure))
        if isinstance(outcome, Exception):
            raise type(outcome)(f"{name}: {outcome}")
        return outcome

    cold_start_s = step("import", _import_cold, path)
    for case in cases:
        began = time.monotonic()
        result = step(f"{case.kind} {shape_label(case.problem)}", _run_case, case)
        cold_start_s += result.first_call_s
        yield CaseReport(case, result, time.monotonic() - began, cold_start_s)


# The rest runs in the worker.

_needs = Needs()  # since the submission's import


@contextlib.contextmanager
def simulated_runner(path: Path, **options: bool) -> Iterator["fp4gemm.sim.Run"]:
    """A block of the simulator for the submission's code. It raises only SubmissionFailed or CannotCheck."""
    with _reporting(path), simulator(**options) as run, standing_in_for_the_runner(run, _needs):
        if sys.modules["aiter"] is None and uses_aiter(path.read_text(encoding="utf-8")):
            _needs.names["aiter's ASM kernels, which `python -m fp4gemm.sim.fetch` gets"] = None
        try:
            yield run
        finally:
            if run.faults:  # on the chip it would have raised nothing to catch
                raise run.faults[0]


@contextlib.contextmanager
def _reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except fp4gemm.sim.UnsupportedInstruction as error:
        raise CannotCheck(f"the simulator has no model for {error}") from None
    except fp4gemm.sim.SimulationError as error:
        raise SubmissionFailed(f"{type(error).__name__}: {error}") from None
    except Exception as error:  # whatever the submission raises is its result
        _needs.note_error(error)
        if isinstance(error.__context__, fp4gemm.sim.MissingTool):
            raise CannotCheck(str(error)) from None
        # After a need that was not met, the file is not running as it would on the board.
        if _needs.names:
            without = f". Without that, {error}" if isinstance(error, SubmissionFailed) else ""
            raise CannotCheck(f"it needs {', '.join(_needs.names)}{without}") from None
        if isinstance(error, SubmissionFailed):
            raise
        raise SubmissionFailed(f"it raised an exception.\n{_traceback_from(path, error)}") from None


def _attempt(path: Path, settings: TrialSettings, function: Callable[..., Any], *arguments: Any) -> Any:
    """The function's result, or the exception that says what went wrong."""
    try:
        with simulated_runner(path) if settings.simulated else _reporting(path) as run:
            outcome = function(settings, *arguments)
    except (SubmissionFailed, CannotCheck) as failure:
        return failure
    if run is None or not isinstance(outcome, ShapeResult):
        return outcome
    gaps = [f"what it does with {name}" for name in _needs.names]
    gaps += ["the configs that triton.autotune passed over, which the chip may prefer"] * run.autotuned
    gaps += [
        f"`v_pk_fma_f32 op_sel:[0,1,0]` in {launch.name}, which gfx950 is reported to get wrong now and then"
        for launch in run.launches
        if has_reported_erratum(launch.kernel.lines)
    ]
    return replace(outcome, gaps=tuple(gaps))


def _import_cold(settings: TrialSettings, path: Path) -> float:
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
