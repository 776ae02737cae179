"""How a submission routes: by gfx950's rows on every GPU, in the kernels' portable form off gfx950."""

from dataclasses import replace
from typing import Any

import torch

from fp4gemm.kernels.aiter_bridge import why_aiter_is_missing
from fp4gemm.ops.backends import builders_of
from fp4gemm.problem import Problem
from fp4gemm.routing.route import Choice
from fp4gemm.routing.router import Decision, decide
from fp4gemm.routing.table_files import active_rows
from fp4gemm.target import Target, named_target, target_of


def decide_as_gfx950(problem: Problem, target: Target, route: str | Choice | None = None) -> Decision:
    rows = active_rows(None)
    if target.arch != "gfx950":
        without_aiter = replace(named_target("gfx950"), aiter_missing="aiter's kernels need gfx950")
        native = decide(problem, without_aiter, rows, route)
        return decide(problem, target, (), replace(native.choice, form="portable"))
    decision = decide(problem, target, rows, route)
    if decision.route.backend == "aiter" and (reason := why_aiter_is_missing()):
        return decide(problem, replace(target, aiter_missing=reason), rows, route)
    return decision


def build_launcher(problem: Problem, device: torch.device, route: str | Choice | None) -> Any:
    target = target_of(device)
    if target.arch == "cpu":
        raise ValueError(f"the inputs are on {device}; this file needs a GPU, or fp4gemm's simulator")
    decision = decide_as_gfx950(problem, target, route)
    return builders_of(decision.route.backend)[problem.op, decision.route.name](
        problem, target, **decision.config
    )
