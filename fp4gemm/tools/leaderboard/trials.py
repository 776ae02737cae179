"""Runs a submission on one shape after another and judges its results. harness.py gives it a process."""

import functools
import importlib.util
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from fp4gemm.format.tensor import describe
from fp4gemm.problem import Problem
from fp4gemm.routing.table.format import sizes_of
from fp4gemm.tools.harness.timing import time_cold
from fp4gemm.tools.leaderboard.boards import cut_down, shape_label
from fp4gemm.tools.leaderboard.entries import BoardInput
from fp4gemm.tools.leaderboard.inputs import draw_into, draw_trial
from fp4gemm.tools.leaderboard.surroundings import AsOnTheBoard


class SubmissionFailed(Exception):
    """The submission is wrong, or did not run. The message is the report."""


class CannotCheck(Exception):
    """The submission needs something that the simulator lacks. The message says what."""


@dataclass(frozen=True)
class ShapeResult:
    shape: str  # as it was run
    route: str | None  # known for a file that fp4gemm built
    first_call_s: float  # compiling included
    tolerance_used: float  # by the worst element of any repeat; 1 is the limit
    time_us: float | None
    gaps: tuple[str, ...] = ()  # what the submission might do on the chip, and did not do here


@dataclass(frozen=True)
class TrialSettings:
    tolerance: float
    repeats: int
    seed: int
    simulated: bool
    quick: bool


def import_submission(path: Path) -> ModuleType:
    """Imports the file as the board does: as `submission`, with the board's `task` module at hand."""
    task = sys.modules["task"] = ModuleType("task")
    vars(task).update(input_t=BoardInput, output_t=torch.Tensor, TestSpec=dict)
    spec = importlib.util.spec_from_file_location("submission", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules["submission"] = importlib.util.module_from_spec(spec)
    with AsOnTheBoard():
        spec.loader.exec_module(module)
    if not callable(getattr(module, "custom_kernel", None)):
        raise SubmissionFailed("the file defines no function custom_kernel(data)")
    return module


def run_shape(module: ModuleType, problem: Problem, settings: TrialSettings, *, timed: bool) -> ShapeResult:
    device = torch.device("cpu" if settings.simulated else "cuda")
    run = cut_down(problem) if settings.quick else problem
    data, expected = draw_trial(run, device, settings.seed)
    with _routed_as(module, problem, run) as routes:
        began = time.perf_counter()
        result = _call(module.custom_kernel, data)
        first_call_s = time.perf_counter() - began
        used = [tolerance_used(result, expected, settings.tolerance)]
        time_us = time_cold(functools.partial(module.custom_kernel, data)) if timed else None
        for repeat in range(1, settings.repeats):
            earlier = expected
            # Into the same tensors, so that nothing remembered by address or identity holds.
            expected = draw_into(data, run, settings.seed + repeat)
            result = _call(module.custom_kernel, data)
            try:
                used.append(tolerance_used(result, expected, settings.tolerance))
            except SubmissionFailed as failure:
                remembered = _is_close(result, earlier, settings.tolerance)
                hint = "\nIt is the result for the previous inputs, remembered." if remembered else ""
                raise SubmissionFailed(f"repeat {repeat + 1}, with new inputs: {failure}{hint}") from None
    return ShapeResult(shape_label(run), ", ".join(routes) or None, first_call_s, max(used), time_us)


def tolerance_used(result: object, expected: torch.Tensor, tolerance: float) -> float:
    """The worst element's error as a share of what the board allows it. Raises if any element has more."""
    if not isinstance(result, torch.Tensor) or (result.shape, result.dtype) != (
        expected.shape,
        expected.dtype,
    ):
        raise SubmissionFailed(f"the result is {describe(result)}; it must be {describe(expected)}")
    if result.device != expected.device:
        raise SubmissionFailed(f"the result is on {result.device}; it must be on {expected.device}")
    # The board works out the allowance in bf16.
    shares = (result.float() - expected.float()).abs() / (tolerance + tolerance * expected.abs())
    shares = shares.nan_to_num(torch.inf)
    if misses := int((shares > 1).sum()):
        row, column = divmod(int(shares.argmax()), shares.shape[1])
        raise SubmissionFailed(
            f"{misses:,} of {shares.numel():,} elements are off by more than {tolerance} * (1 + |ref|). "
            f"The worst, [{row}, {column}], is {result[row, column]:.5g} and should be "
            f"{expected[row, column]:.5g}."
        )
    return shares.max().item()


def _is_close(result: object, expected: torch.Tensor, tolerance: float) -> bool:
    try:
        tolerance_used(result, expected, tolerance)
    except SubmissionFailed:
        return False
    return True


def _call(custom_kernel: Callable[[BoardInput], object], data: BoardInput) -> object:
    with AsOnTheBoard():
        result = custom_kernel(data)
    if data[0].is_cuda:
        torch.cuda.synchronize()
    return result


@contextmanager
def _routed_as(module: ModuleType, problem: Problem, run: Problem) -> Iterator[list[str]]:
    """Lists the routes of a file that fp4gemm built, and gives a cut-down shape that of the real one."""
    names, routes = vars(module), list[str]()
    if (row_for := names.get("row_for")) is None or "BUILDERS" not in names:
        yield routes
        return

    def row_at_full_size(shape: tuple[int, ...], target: Any) -> Any:
        route, config = row_for(shape if run == problem else tuple(sizes_of(problem).values()), target)
        routes.append(route)
        return route, config

    if run != problem:  # several shapes are cut down to the same one
        names["gemm_launcher" if problem.op == "linear" else "moe_launcher"].cache_clear()
    names["row_for"] = row_at_full_size
    try:
        yield routes
    finally:
        names["row_for"] = row_for
