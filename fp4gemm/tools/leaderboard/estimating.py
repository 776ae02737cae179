"""Estimates a submission's launches on the board's full shapes, in a process of its own."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

import fp4gemm.sim
from fp4gemm.problem import Problem
from fp4gemm.tools.estimate.calls import estimate_of
from fp4gemm.tools.harness.compiling import COMPILE_SECONDS
from fp4gemm.tools.harness.workers import CallFailedError, Worker
from fp4gemm.tools.leaderboard.inputs import blank_input
from fp4gemm.tools.leaderboard.trials import import_submission


def estimate_submission(source: str, problems: Sequence[Problem]) -> Iterator[fp4gemm.sim.Estimate | str]:
    """Each shape's estimate. The first that has none gives the reason instead, and is the last."""
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Worker()) as worker:
        path = Path(folder, "submission.py")
        path.write_bytes(source.encode())
        for problem in problems:
            try:
                estimate = worker.call(_estimate, path, problem, timeout=COMPILE_SECONDS)
            except CallFailedError as failure:
                yield str(failure)
                return
            if not estimate.kernels:
                yield "it launches no kernel that the simulator sees"
                return
            yield estimate


def _estimate(path: Path, problem: Problem) -> fp4gemm.sim.Estimate:
    os.dup2(2, 1)  # what the submission prints stays out of the report
    with fp4gemm.sim.gfx950(execute=False, clock=True) as run, torch.no_grad():
        module = sys.modules.get("submission") or import_submission(path)
        run.launches.clear()
        module.custom_kernel(blank_input(problem))
    return estimate_of(run, problem.op)
