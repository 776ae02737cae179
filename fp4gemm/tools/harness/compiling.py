"""Fills the compilers' disk caches from a worker process, before anything is timed."""

import torch

from fp4gemm.backends.route import Choice
from fp4gemm.ops.planning import decide_here
from fp4gemm.problem import Problem
from fp4gemm.target import Target
from fp4gemm.tools.harness.cases import case_for

COMPILE_SECONDS = 180.0


def compile_trial(trial: tuple[Problem, Choice | None], target: Target, device: str, load: str) -> None:
    problem, choice = trial
    decision = decide_here(problem, target, choice)
    if decision.route.precompile:
        decision.route.precompile(problem, decision.config)
    else:
        case = case_for(problem, device, load)
        case.run(case.x, problem.precision, choice).sum().item()
        torch.cuda.empty_cache()
