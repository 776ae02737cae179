"""The sm_90 routes: their options, and what each declines."""

from fp4gemm.kernels.hopper.geometry import MOST_STAGES, shared_limit
from fp4gemm.kernels.hopper.pipelines import dense_pipeline, direct_shared_bytes, moe_pipelines
from fp4gemm.problem import CHUNK_TOKENS, LinearProblem, MoeProblem, Problem
from fp4gemm.routing.hopper_moe_rule import MOST_SLABS, complete_two_stage
from fp4gemm.routing.hopper_rules import (
    complete_direct,
    complete_split_k,
    complete_two_pass,
    rank_hopper_routes,
)
from fp4gemm.routing.hopper_search import (
    direct_candidates,
    direct_variations,
    split_k_candidates,
    split_k_variations,
    two_pass_candidates,
    two_pass_variations,
    two_stage_candidates,
    two_stage_variations,
)
from fp4gemm.routing.route import Config, Route, RouteSet
from fp4gemm.target import Target

LONGEST_STAGED_ROW = 1 << 17  # a block holds a whole token in registers
LONGEST_SPLIT_K = 1 << 16
_FLAG = (False, True)
_WGMMA_WIDTHS = (8, 16, 32, 48, 64, 80, 96, 112, 128, 144, 160)
_BLOCK_N = (64, 128, 192, 256)
_BLOCK_OPTIONS = {"block_n": _BLOCK_N, "steps": range(1, 9), "resident": range(1, 5), "evict": _FLAG}

_DIRECT_OPTIONS = {
    "block_m": (8, 16, 32),
    "block_n": (16, 32, 64, 128),
    "warps_k": range(1, 17),
    "steps": range(1, 9),
    "evict": _FLAG,
}
_DENSE_WGMMA_OPTIONS = {
    **_BLOCK_OPTIONS,
    "ahead": _FLAG,
    "stages": range(1, MOST_STAGES + 1),
    "groups_k": range(1, 5),
    "splits": range(1, 9),
    "pace": range(10_001),
    "fp8": _FLAG,
}
_SPLIT_K_OPTIONS = {"block_m": (1, 2, 4, 8, 16, 32, 48, 64), **_DENSE_WGMMA_OPTIONS}
_TWO_PASS_OPTIONS = {
    "block_m": (*_WGMMA_WIDTHS, *range(176, 257, 16)),
    **_DENSE_WGMMA_OPTIONS,
    "batch": (1, 2),
    "staging_threads": (128, 256, 512, 1024),
    "share_sm": _FLAG,
}
_TWO_STAGE_OPTIONS = {
    "block_m": _WGMMA_WIDTHS,
    **{f"{stage}_{name}": values for stage in ("up", "down") for name, values in _BLOCK_OPTIONS.items()},
    "up_groups_k": range(1, 5),
    "down_teams": range(1, 5),
    "down_turns": range(9),
    "down_slabs": range(1, MOST_SLABS + 1),
    "sort_threads": (256, 512, 1024),
    "chunk": range(256, CHUNK_TOKENS + 1, 256),
    "fp8": _FLAG,
}


def _declines_layout(problem: Problem, target: Target) -> str | None:
    if problem.layout != "hopper":
        return f"it reads only prepared weights, and this one's layout is {problem.layout!r}"
    return None


def _declines_staging(problem: Problem, target: Target) -> str | None:
    longest = max(problem.k, problem.n) if isinstance(problem, MoeProblem) else problem.k
    if longest > LONGEST_STAGED_ROW:
        return f"it stages rows of at most {LONGEST_STAGED_ROW} values, and these have {longest}"
    return _declines_layout(problem, target)


def _declines_split_k(problem: LinearProblem, target: Target) -> str | None:
    if problem.k > LONGEST_SPLIT_K:
        return f"it holds x in shared memory, for K up to {LONGEST_SPLIT_K}, and K is {problem.k}"
    return _declines_layout(problem, target)


def _rejects_direct(config: Config, problem: LinearProblem, target: Target) -> str | None:
    if (warps := config["block_n"] // 16 * config["warps_k"]) > 32:
        return f"it has {warps} warps, and the most is 32"
    if (needed := direct_shared_bytes(config)) > shared_limit(1):
        return f"it needs {needed} bytes of shared memory, and has {shared_limit(1)}"
    return None


def _rejects_two_pass(config: Config, problem: LinearProblem, target: Target) -> str | None:
    return dense_pipeline(problem, config, "gemm").fault()


def _rejects_split_k(config: Config, problem: LinearProblem, target: Target) -> str | None:
    return dense_pipeline(problem, config, "fused").fault()


def _rejects_two_stage(config: Config, problem: MoeProblem, target: Target) -> str | None:
    for name, pipeline in zip(("gate/up", "down"), moe_pipelines(problem, config), strict=True):
        if fault := pipeline.fault():
            return f"in the {name} kernel, {fault}"
    return None


HOPPER_ROUTES = RouteSet(
    (
        Route(
            "linear",
            "direct",
            "hopper",
            _DIRECT_OPTIONS,
            _declines_layout,
            complete_direct,
            _rejects_direct,
            direct_candidates,
            direct_variations,
        ),
        Route(
            "linear",
            "split_k",
            "hopper",
            _SPLIT_K_OPTIONS,
            _declines_split_k,
            complete_split_k,
            _rejects_split_k,
            split_k_candidates,
            split_k_variations,
        ),
        Route(
            "linear",
            "two_pass",
            "hopper",
            _TWO_PASS_OPTIONS,
            _declines_staging,
            complete_two_pass,
            _rejects_two_pass,
            two_pass_candidates,
            two_pass_variations,
        ),
        Route(
            "moe",
            "two_stage",
            "hopper",
            _TWO_STAGE_OPTIONS,
            _declines_staging,
            complete_two_stage,
            _rejects_two_stage,
            two_stage_candidates,
            two_stage_variations,
        ),
    ),
    rank_hopper_routes,
)
