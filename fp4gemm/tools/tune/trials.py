"""Compiles, checks and times the tuner's candidates through the real dispatch, in worker processes."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import torch

from fp4gemm.backends.gfx950.aiter.bridge import why_aiter_is_missing
from fp4gemm.backends.route import Choice
from fp4gemm.problem import Problem
from fp4gemm.target import Target
from fp4gemm.tools.harness.cases import WrongResultError, case_for, forget_cases
from fp4gemm.tools.harness.compiling import COMPILE_SECONDS, compile_trial
from fp4gemm.tools.harness.timing import time_cold
from fp4gemm.tools.harness.workers import DEFAULT_JOBS, CallFailedError, Worker, WorkerPool

Trial = tuple[Problem, Choice]
Timer = Callable[[Callable[[], object], int], float]
_TUNING_TIMER = functools.partial(time_cold, pause_us=150.0)


@dataclass
class TrialRunner:
    """Each method raises CallFailedError for a candidate that is wrong, raises, crashes or hangs."""

    phase: ClassVar[str] = "timing"
    target: Target
    device: str = "cuda"
    load: str = "even"
    jobs: int = DEFAULT_JOBS
    timeout: float = 10.0
    timer: Timer = _TUNING_TIMER
    # Runs first in each worker process.
    setup: Callable[[], object] | None = None
    _worker: Worker = field(init=False)
    _pool: WorkerPool = field(init=False)
    _ready: Problem | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        self._worker, self._pool = Worker(self.setup), WorkerPool(self.jobs, self.setup)

    def compile(self, trials: Sequence[Trial]) -> Iterator[tuple[Trial, CallFailedError | None]]:
        """Fills the backends' disk caches."""
        work = functools.partial(compile_trial, target=self.target, device=self.device, load=self.load)
        return self._pool.run(work, trials, COMPILE_SECONDS)

    def check(self, problem: Problem, choice: Choice) -> None:
        self._prepare(problem)
        self._worker.call(_check, problem, choice, self.device, self.load, timeout=self.timeout)

    def time(self, problem: Problem, choice: Choice, repeats: int) -> float:
        self._prepare(problem)
        arguments = problem, choice, self.device, self.load, self.timer, repeats
        return self._worker.call(_time, *arguments, timeout=self.timeout)

    def close(self) -> None:
        self._worker.close()
        self._pool.close()

    def _prepare(self, problem: Problem) -> None:
        if problem != self._ready or not self._worker.alive:
            self._ready = None
            self._worker.call(_make_case, problem, self.device, self.load, timeout=COMPILE_SECONDS)
            self._ready = problem


def _make_case(problem: Problem, device: str, load: str) -> None:
    """Does what is slow beforehand, so that it does not count against the first candidate's timeout."""
    if torch.version.hip:
        why_aiter_is_missing()
    case_for(problem, device, load).expected(problem.precision).sum().item()


def _check(problem: Problem, choice: Choice, device: str, load: str) -> None:
    case = case_for(problem, device, load)
    try:
        case.check(problem.precision, choice)
    finally:
        if case.fingerprint() != case.first_fingerprint:
            forget_cases()
            raise WrongResultError("it wrote over its inputs")


def _time(problem: Problem, choice: Choice, device: str, load: str, timer: Timer, repeats: int) -> float:
    case = case_for(problem, device, load)
    return timer(lambda: case.run(case.timed_x, problem.precision, choice), repeats)
