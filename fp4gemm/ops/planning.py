"""From a problem on a device to a launcher."""

import functools
import warnings
from dataclasses import replace
from typing import Any

import torch

from fp4gemm.kernels.aiter_bridge import why_aiter_is_missing
from fp4gemm.ops.backends import builders_of
from fp4gemm.problem import Problem
from fp4gemm.routing.recording import note_decision
from fp4gemm.routing.route import Choice
from fp4gemm.routing.router import Decision, decide
from fp4gemm.routing.table_files import active_rows, overlay_path
from fp4gemm.target import Target, active_triton_driver, target_of

PLANS_KEPT = 16384


def routing_state(device: torch.device) -> tuple[Any, ...]:
    """What a cached plan depends on besides its arguments."""
    return overlay_path(), active_triton_driver() if device.type == "cpu" else None


def decide_here(problem: Problem, target: Target, route: str | Choice | None = None) -> Decision:
    """The router's decision, given the active tables and whether aiter imports."""
    # A Choice is complete in itself, so the tuner can try one while it writes the overlay.
    rows = () if isinstance(route, Choice) else active_rows(overlay_path())
    decision = decide(problem, target, rows, route)
    if decision.route.backend == "aiter" and (reason := why_aiter_is_missing()):
        return decide(problem, replace(target, aiter_missing=reason), rows, route)
    return decision


def build_launcher(problem: Problem, device: torch.device, route: str | Choice | None) -> Any:
    target = target_of(device)
    decision = decide_here(problem, target, route)
    note_decision(problem, target, decision, route is not None)
    if route is None and target.arch == "sm_90" and problem.layout != "hopper":
        _warn_unprepared()
    builder = builders_of(decision.route.backend)[problem.op, decision.route.name]
    with torch.cuda.device(device if device.type == "cuda" else -1):
        return builder(problem, target, **decision.config)


@functools.cache
def _warn_unprepared() -> None:
    message = "this weight is not prepared, so it takes a much slower kernel; call w = w.prepare() once"
    warnings.warn(message, stacklevel=7)
