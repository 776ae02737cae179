"""How a submission routes: by gfx950's rows on every GPU, in the kernels' portable form off gfx950."""

from dataclasses import replace
from typing import Any

import torch

from fp4gemm.backends.registry import named_target
from fp4gemm.backends.route import Choice
from fp4gemm.problem import Launcher, Problem
from fp4gemm.routing.router import Decision, decide, decide_installed
from fp4gemm.routing.table.row import Row
from fp4gemm.target import Target, active_triton_driver, target_of

# The first row that matches wins. Sizes are inclusive ranges.
BOARD_ROWS: tuple[Row, ...] = ()


def routing_state(device: torch.device) -> Any:
    return active_triton_driver() if device.type == "cpu" else None


def decide_as_gfx950(problem: Problem, target: Target, route: str | Choice | None = None) -> Decision:
    if target.arch == "gfx950":
        return decide_installed(problem, target, BOARD_ROWS, route)
    without_aiter = named_target("gfx950").lacking("aiter", "aiter's kernels need gfx950")
    native = decide(problem, without_aiter, BOARD_ROWS, route)
    return decide(problem, target, (), replace(native.choice, form="portable"))


def build_launcher(problem: Problem, device: torch.device, route: str | Choice | None) -> Launcher:
    target = target_of(device)
    if target.arch == "cpu":
        raise ValueError(f"the inputs are on {device}; this file needs a GPU, or fp4gemm's simulator")
    decision = decide_as_gfx950(problem, target, route)
    return decision.route.build(problem, target, **decision.config)
