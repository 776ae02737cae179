"""How sm_90's routes fill in the options that a row or a caller leaves out."""

from collections.abc import Callable, Iterable, Sequence

from fp4gemm.format.hopper_layout import PIECE_BYTES, STEP
from fp4gemm.format.layouts import ceil_div
from fp4gemm.kernels.hopper.geometry import Pipeline
from fp4gemm.kernels.hopper.pipelines import dense_pipeline, moe_pipeline
from fp4gemm.problem import LinearProblem, MoeProblem, Problem
from fp4gemm.routing.route import Config
from fp4gemm.target import Target

# About what an H100's memory delivers in a clock.
_MEMORY_PACE = 1500
# Weights in flight beyond this much for each SM only lengthen the memory's queues.
_USEFUL_WEIGHT_BYTES = 72 * 1024


def rank_hopper_routes(problem: Problem, target: Target) -> Sequence[str]:
    if isinstance(problem, MoeProblem):
        return ("two_stage",)
    return ("direct",) if problem.m <= 32 and problem.k <= 1024 else ("two_pass", "direct")


def smallest_holding(count: float, sizes: Sequence[int]) -> int:
    return next((size for size in sizes if size >= count), sizes[-1])


def _first_sound(configs: Iterable[Config], pipeline_of: Callable[[Config], Pipeline]) -> Config:
    """The first config that fits with room to load ahead, or else the last."""
    for config in configs:
        pipeline = pipeline_of(config)
        if not pipeline.fault() and not pipeline.is_cramped:
            break
    return config


def complete_direct(given: Config, problem: LinearProblem, target: Target) -> Config:
    block_m = given.get("block_m", 8 if problem.m <= 8 else 16)
    warps_k = min(ceil_div(problem.k, STEP), 4)
    return {
        "block_m": block_m,
        "block_n": 4 * min(block_m, 16),
        "warps_k": warps_k,
        "steps": 1,
        "evict": True,
        **given,
    }


def complete_dense_loop(tiling: Config, problem: LinearProblem, role: str) -> Config:
    """Adds the options of the K loop and its ring to a tiling."""
    weights_are_reread = problem.m > 4 * tiling["block_m"]
    defaults = {
        "groups_k": 1,
        "splits": 1,
        "resident": 1,
        "ahead": False,
        "pace": 0 if role == "fused" or weights_are_reread else _MEMORY_PACE,
        "fp8": True,
        "evict": not weights_are_reread,
    }
    steps = ceil_div(problem.k, STEP * tiling.get("groups_k", 1) * tiling.get("splits", 1))
    # Longer batches wait less often, but start later, and may have to be padded.
    lengths = [
        n
        for n in (4, 3, 2)
        if steps >= 4 * n and -steps % n <= steps // 16 and (n == 2 or tiling["block_m"] > 64)
    ]
    config = _first_sound(
        ({**tiling, "steps": length, **defaults, **tiling} for length in (*lengths, 1)),
        lambda config: dense_pipeline(problem, config, role),
    )
    pipeline = dense_pipeline(problem, config, role)
    stage_weight_bytes = pipeline.steps * pipeline.groups * 2 * PIECE_BYTES * pipeline.resident
    useful = max(ceil_div(_USEFUL_WEIGHT_BYTES, stage_weight_bytes), pipeline.fewest_stages, 3)
    return {**config, "stages": min(pipeline.stages, useful), **tiling}


def complete_split_k(given: Config, problem: LinearProblem, target: Target) -> Config:
    tiling = {
        "block_m": smallest_holding(problem.m, (1, 2, 4, 8, 16)),
        "block_n": 256,
        "splits": min(ceil_div(problem.k, 4 * STEP), 8),
    }
    return complete_dense_loop({**tiling, **given}, problem, "fused")


def complete_two_pass(given: Config, problem: LinearProblem, target: Target) -> Config:
    tiling = {"block_m": smallest_holding(problem.m, (8, 16, 32, 64, 128)), "block_n": 128}
    staging_threads = 1024 if problem.m <= 32 else 512 if problem.m <= 256 else 256
    rest = {
        "batch": 1,
        "staging_threads": staging_threads,
        "share_sm": problem.m > 128 and problem.m <= 512,
        **given,
    }
    return complete_dense_loop({**tiling, **rest}, problem, "gemm")


def complete_two_stage(given: Config, problem: MoeProblem, target: Target) -> Config:
    """A tile holds nearly every routed expert's tokens, and is wide enough for a shared expert's."""
    load = problem.m * problem.top_k / problem.experts
    wanted = min(max(load + 2 * load**0.5, 32 if problem.m <= 256 else 64), problem.m)
    block_m = given.get("block_m", smallest_holding(wanted, (8, 16, 32, 48, 64, 96, 128, 144, 160)))
    shared = {"block_m": block_m, "fp8": True, "evict": load <= 2 * block_m, "sort_threads": 512, **given}

    def first_sound(stage: str, blocks: Iterable[Config]) -> Config:
        lengths = (2, 1) if (problem.k if stage == "up" else problem.n) > STEP else (1,)
        options = ({**block, "steps": steps, "resident": 1} for block in blocks for steps in lengths)
        configs = (
            {**shared, **{f"{stage}_{name}": value for name, value in option.items()}, **given}
            for option in options
        )
        return _first_sound(configs, lambda config: moe_pipeline(problem, config, stage))

    # With few jobs, narrow ones keep the last round short.
    jobs = min(problem.experts, problem.m * problem.top_k) * problem.n // 64
    narrow = [{"block_n": 64, "groups_k": 2}] if block_m <= 64 and jobs < 5 * target.compute_units else []
    up = first_sound("up", [*narrow, {"block_n": 128, "groups_k": 1}])
    teams = [{"block_n": 128, "teams": 2}] if block_m <= 64 and problem.n <= 4 * STEP else []
    down = first_sound("down", [*teams, {"block_n": 128, "teams": 1}])
    turns = target.compute_units * down["down_resident"] // ceil_div(problem.k, down["down_block_n"])
    return {**up, **down, "down_turns": min(max(turns, 1), 8), **given}
