"""Estimates a submission's launches on the board's full shapes, in a process of its own."""

import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import fp4gemm.sim
from fp4gemm.problem import Problem
from fp4gemm.tools.harness.workers import CallFailedError
from fp4gemm.tools.leaderboard.boards import shape_label
from fp4gemm.tools.leaderboard.harness import saved_submission, simulated_runner, submission_worker
from fp4gemm.tools.leaderboard.inputs import blank_input
from fp4gemm.tools.leaderboard.surroundings import AsOnTheBoard
from fp4gemm.tools.leaderboard.trials import CannotCheck, SubmissionFailed, import_submission

Summary = TypeVar("Summary")
_SHAPE_SECONDS = 900.0


def clock_submission(
    source: str, problems: Sequence[Problem], summarise: Callable[["fp4gemm.sim.Run", Problem], Summary]
) -> Iterator[Summary]:
    """`summarise(run, problem)` of each shape's launches, which are estimated and not executed."""
    with saved_submission(source) as path, submission_worker() as worker:
        for problem in problems:
            try:
                outcome = worker.call(_clock, path, problem, summarise, timeout=_SHAPE_SECONDS)
            except CallFailedError as failure:
                outcome = SubmissionFailed(str(failure))
            if isinstance(outcome, Exception):
                raise type(outcome)(f"{shape_label(problem)}: {outcome}")
            yield outcome


def _clock(
    path: Path, problem: Problem, summarise: Callable[["fp4gemm.sim.Run", Problem], Summary]
) -> Summary | Exception:
    try:
        with simulated_runner(path, execute=False, clock=True) as run:
            module, data = sys.modules.get("submission") or import_submission(path), blank_input(problem)
            run.launches.clear()
            with AsOnTheBoard():
                module.custom_kernel(data)
    except (SubmissionFailed, CannotCheck) as failure:
        return failure
    if not run.launches:
        return CannotCheck("it launches no kernel that the simulator sees")
    return summarise(run, problem)
