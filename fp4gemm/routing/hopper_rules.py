"""sm_90's rule for shapes with no row, which also fills in the options that a row or a caller leaves out."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from fp4gemm.format.hopper_layout import PIECE_BYTES, STEP
from fp4gemm.format.layouts import ceil_div, round_up
from fp4gemm.kernels.hopper.geometry import Pipeline
from fp4gemm.kernels.hopper.pipelines import dense_pipeline, moe_pipeline
from fp4gemm.problem import CHUNK_TOKENS, LinearProblem, MoeProblem, Problem
from fp4gemm.routing.hopper_costs import blocks_at_once, estimated_us
from fp4gemm.routing.hopper_search import split_k_candidates, two_pass_candidates
from fp4gemm.routing.route import Config
from fp4gemm.target import Target

# About what an H100's memory delivers in a clock.
_MEMORY_PACE = 1500
# Weights in flight beyond this much for each SM only lengthen the memory's queues.
_USEFUL_WEIGHT_BYTES = 72 * 1024
_CACHED_SUM_BYTES = 30_000_000
_WHOLE_TILE = {"block_m": 64, "block_n": 64, "splits": 1, "groups_k": 1, "resident": 1}


def rank_hopper_routes(problem: Problem, target: Target) -> Sequence[str]:
    if isinstance(problem, MoeProblem):
        return ("two_stage",)
    if problem.m <= 32 and problem.k <= 1024 and problem.n <= 8192:
        return ("direct",)
    fused, two_launches = (_fastest(_bucketed(problem), target, role, ())[0] for role in ("fused", "gemm"))
    return (*(("split_k",) if fused < two_launches else ()), "two_pass", "direct")


def _bucketed(problem: LinearProblem) -> LinearProblem:
    """M rounded up to one of a few sizes an octave, so that a new M seldom needs a new kernel."""
    power = 1 << (problem.m - 1).bit_length()
    step = power if power <= 32 else max(power // 8, 16) if power <= 1024 else power // 16
    return replace(problem, m=round_up(problem.m, step))


def _smallest_holding(count: float, sizes: Sequence[int]) -> int:
    return next((size for size in sizes if size >= count), sizes[-1])


def _first_sound(configs: Iterable[Config], pipeline_of: Callable[[Config], Pipeline]) -> Config:
    """The first config that fits comfortably, or else the first that fits, or else the first."""
    return min(
        configs, key=lambda config: (bool(pipeline_of(config).fault()), pipeline_of(config).is_cramped)
    )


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


def complete_split_k(given: Config, problem: LinearProblem, target: Target) -> Config:
    return _fastest(_bucketed(problem), target, "fused", tuple(given.items()))[1]


def complete_two_pass(given: Config, problem: LinearProblem, target: Target) -> Config:
    return _fastest(_bucketed(problem), target, "gemm", tuple(given.items()))[1]


@functools.lru_cache(4096)
def _fastest(
    problem: LinearProblem, target: Target, role: str, given: tuple[tuple[str, Any], ...]
) -> tuple[float, Config]:
    """The config with these given options whose estimated time is least, and that time."""

    def cost(config: Config) -> tuple[float, Config]:
        pipeline = dense_pipeline(problem, config, role)
        return math.inf if pipeline.fault() else estimated_us(problem, pipeline, target) * (
            1 + pipeline.is_cramped
        ), config

    tilings = {
        tuple({**_WHOLE_TILE, **tiling, **dict(given)}.items()): None
        for tiling in _tilings(problem, target, role)
    }
    return min(
        (cost(_with_loop(dict(tiling), problem, role)) for tiling in tilings), key=lambda pair: pair[0]
    )


def _tilings(problem: LinearProblem, target: Target, role: str) -> Iterator[Config]:
    """The tuner's candidates, after some that fit any shape."""
    if role == "gemm":
        yield {"block_m": _smallest_holding(problem.m, (8, 16, 32, 64))}
        yield from two_pass_candidates(problem, target)
        return
    for block_m in 16, 8, 1:
        yield {
            "block_m": min(block_m, problem.m),
            "block_n": 256,
            "splits": min(ceil_div(problem.k, 4 * STEP), 8),
        }
    yield from split_k_candidates(problem, target)


def _with_loop(tiling: Config, problem: LinearProblem, role: str) -> Config:
    """Adds the options of the K loop, its ring and its loads to a tiling."""
    weights_are_reread = problem.m > 4 * tiling["block_m"]
    pace = 0 if role == "fused" or weights_are_reread else _MEMORY_PACE
    rest = {"ahead": False, "pace": pace, "fp8": True, "evict": not weights_are_reread}
    if role == "gemm":
        threads = 1024 if problem.m <= 32 else 512 if problem.m <= 256 else 256
        rest |= {"batch": 1, "staging_threads": threads, "share_sm": 128 < problem.m <= 512}

    # Longer batches wait less often, but start later, and may have to be padded.
    steps = ceil_div(problem.k, STEP * tiling["groups_k"] * tiling["splits"])
    lengths = [
        n
        for n in ((4, 3, 2) if tiling["block_m"] > 64 else (2,))
        if steps >= 4 * n and -steps % n <= steps // 16
    ]
    configs = ({**tiling, "steps": length, **rest, **tiling} for length in (*lengths, 1))
    config = _first_sound(configs, lambda config: dense_pipeline(problem, config, role))
    pipeline = dense_pipeline(problem, config, role)
    stage_weight_bytes = pipeline.steps * pipeline.groups * 2 * PIECE_BYTES * pipeline.resident
    useful = max(ceil_div(_USEFUL_WEIGHT_BYTES, stage_weight_bytes), pipeline.fewest_stages, 3)
    return {**config, "stages": min(pipeline.stages, useful), **tiling}


def complete_two_stage(given: Config, problem: MoeProblem, target: Target) -> Config:
    """Works in chunks whose sums stay in L2, if a chunk still keeps the experts busy."""
    turns = _two_stage_blocks(given, problem, target)["down_turns"]
    fitting = _CACHED_SUM_BYTES // (4 * turns * problem.k) // 256 * 256
    stays_busy = fitting * problem.top_k >= 128 * problem.experts
    # Under 1,024 tokens, the launches of each further chunk cost more than L2 saves.
    chunk = given.get("chunk", min(max(fitting, 1024), CHUNK_TOKENS) if stays_busy else CHUNK_TOKENS)
    return {**_two_stage_blocks(given, replace(problem, m=min(problem.m, chunk)), target), "chunk": chunk}


def _two_stage_blocks(given: Config, problem: MoeProblem, target: Target) -> Config:
    """A tile holds nearly every routed expert's tokens, and is wide enough for a shared expert's."""
    load = problem.m * problem.top_k / problem.experts
    wanted = min(max(load + 2 * load**0.5, 32 if problem.m <= 256 else 64), problem.m)
    block_m = given.get("block_m", _smallest_holding(wanted, (8, 16, 32, 48, 64, 96, 128, 144, 160)))
    shared = {"block_m": block_m, "fp8": True, "sort_threads": 512}

    def first_sound(stage: str, blocks: Iterable[Config]) -> Config:
        lengths = (2, 1) if (problem.k if stage == "up" else problem.n) > STEP else (1,)
        options = (
            {**block, "steps": steps, "resident": 1, "evict": load <= 2 * block_m}
            for block in blocks
            for steps in lengths
        )
        configs = (
            {**shared, **{f"{stage}_{name}": value for name, value in option.items()}, **given}
            for option in options
        )
        return _first_sound(configs, lambda config: moe_pipeline(problem, config, stage))

    # With few jobs, narrow ones keep the last round short.
    jobs = min(problem.experts, problem.m * problem.top_k) * problem.n // 64
    narrow, wide = {"block_n": 64, "groups_k": 2}, {"block_n": 128, "groups_k": 1}
    up = first_sound(
        "up", [narrow, wide] if block_m <= 64 and jobs < 5 * target.compute_units else [wide, narrow]
    )
    # Teams hide one another's epilogues, but need a ring that holds a whole tile for each.
    down = first_sound(
        "down", [{"block_n": block_n, "teams": teams} for block_n, teams in ((64, 3), (64, 2), (128, 1))]
    )
    column_tiles = ceil_div(problem.k, down["down_block_n"])
    fitting = [
        turns
        for turns in range(2, 9)
        if column_tiles * turns <= blocks_at_once(target, down["down_resident"], turns)
    ]
    config = {**up, **down, "down_turns": max(fitting, default=1)}
    return {
        name: given.get(name, config[name])
        for name in sorted(config, key=lambda name: name.startswith("up_") + 2 * name.startswith("down_"))
    }
