"""sm_90's choices for shapes with no row."""

from collections.abc import Sequence

from fp4gemm.format.hopper_layout import STEP
from fp4gemm.format.layouts import ceil_div
from fp4gemm.kernels.hopper.pipelines import dense_pipeline, moe_pipelines
from fp4gemm.problem import LinearProblem, MoeProblem, Problem
from fp4gemm.routing.route import Config
from fp4gemm.target import Target


def rank_hopper_routes(problem: Problem, target: Target) -> Sequence[str]:
    if isinstance(problem, MoeProblem):
        return ("two_stage",)
    return ("direct",) if problem.m <= 32 and problem.k <= 1024 else ("two_pass", "direct")


def _smallest_holding(count: float, sizes: Sequence[int]) -> int:
    return next((size for size in sizes if size >= count), sizes[-1])


def complete_direct(given: Config, problem: LinearProblem, target: Target) -> Config:
    steps = ceil_div(problem.k, STEP * given.get("splits", 1))
    block_m = given.get("block_m", 8 if problem.m <= 8 else 16)
    return {
        "block_m": block_m,
        "block_n": 4 * min(block_m, 16),
        "warps_k": min(steps, 4),
        "steps": 1,
        "evict": True,
        **given,
    }


def complete_split_k(given: Config, problem: LinearProblem, target: Target) -> Config:
    return complete_direct({"splits": 4, **given}, problem, target)


def complete_two_pass(given: Config, problem: LinearProblem, target: Target) -> Config:
    block_m = given.get("block_m", _smallest_holding(problem.m, (8, 16, 32, 64, 128)))
    config = {
        "block_m": block_m,
        "block_n": 128,
        "steps": 1,
        "ahead": False,
        "resident": 1,
        "batch": 1,
        "groups_k": 1,
        "splits": 1,
        "multicast": 1,
        "fp8": True,
        "evict": problem.m <= 512,
        "share_sm": False,
        "staging_threads": 1024 if problem.m <= 32 else 512 if problem.m <= 256 else 256,
        **given,
    }
    return {**config, "stages": dense_pipeline(problem, config).stages}


def complete_two_stage(given: Config, problem: MoeProblem, target: Target) -> Config:
    return {
        "block_m": _smallest_holding(problem.m, (8, 16, 32, 64, 128)),
        "up_block_n": 128,
        "up_steps": 1,
        "up_ahead": False,
        "up_resident": 1,
        "down_block_n": 128,
        "down_steps": 1,
        "down_ahead": False,
        "down_resident": 1,
        "turns": 2,
        "fp8": True,
        "evict": True,
        **given,
    }
