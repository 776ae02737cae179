"""From a problem on a device to a launcher."""

import functools
import warnings
from typing import Any

import torch

from fp4gemm.backends.registry import backends_for
from fp4gemm.backends.route import Choice, is_among
from fp4gemm.ops.rehearsal import Call, active_rehearsal
from fp4gemm.problem import Launcher, Problem
from fp4gemm.routing.recording import note_decision
from fp4gemm.routing.router import Decision, decide_installed
from fp4gemm.routing.table.files import active_rows, overlay_path
from fp4gemm.target import Target, active_triton_driver, target_of

PLANS_KEPT = 16384


def routing_state(device: torch.device) -> tuple[Any, ...]:
    """What a cached plan depends on besides its arguments."""
    return overlay_path(), active_triton_driver() if device.type == "cpu" else None, active_rehearsal.get()


def decide_here(problem: Problem, target: Target, route: str | Choice | None = None) -> Decision:
    """The router's decision, given the active tables and what is installed."""
    # A Choice is complete in itself, so the tuner can try one while it writes the overlay.
    rows = () if isinstance(route, Choice) else active_rows(overlay_path())
    return decide_installed(problem, target, rows, route)


def build_launcher(problem: Problem, device: torch.device, route: str | Choice | None) -> Launcher:
    target = target_of(device)
    decision = decide_here(problem, target, route)
    fastest = backends_for(target.arch)[0].routes
    if route is None and not any(is_among(problem.layout, each.supports["layout"]) for each in fastest):
        _warn_unprepared()
    if rehearsal := active_rehearsal.get():
        return rehearsal.launcher(Call(problem, device, route))
    note_decision(problem, target, decision, route is not None)
    with torch.cuda.device(device if device.type == "cuda" else -1):
        return decision.route.build(problem, target, **decision.config)


@functools.cache
def _warn_unprepared() -> None:
    message = "this weight is not prepared, so it takes a much slower kernel; call w = w.prepare() once"
    warnings.warn(message, stacklevel=7)
