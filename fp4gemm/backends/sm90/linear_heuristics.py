"""sm_90's rule for dense shapes with no row, which also fills in the options that a row or a caller omits."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from fp4gemm.backends.route import Config
from fp4gemm.backends.sm90.cost_model import estimated_us
from fp4gemm.backends.sm90.geometry.dense import (
    DensePipeline,
    FusedPipeline,
)
from fp4gemm.backends.sm90.geometry.pipeline import Pipeline
from fp4gemm.backends.sm90.layout import STEP
from fp4gemm.backends.sm90.tilings import split_k_tilings, two_pass_tilings
from fp4gemm.format.layouts import ceil_div, round_up
from fp4gemm.problem import LinearProblem
from fp4gemm.target import Target

# A config, or part of one, as a cache's key.
Options = tuple[tuple[str, Any], ...]
# Which route: DensePipeline for two_pass, FusedPipeline for split_k.
Role = type[DensePipeline]

# About what an H100's memory delivers in a clock.
_MEMORY_PACE = 1500
# Weights in flight beyond this much for each SM only lengthen the memory's queues.
_USEFUL_WEIGHT_BYTES = 72 * 1024
_WHOLE_TILE = {"block_m": 64, "block_n": 64, "splits": 1, "groups_k": 1, "resident": 1}


def linear_rule(problem: LinearProblem, target: Target) -> Sequence[str]:
    if problem.m <= 32 and problem.k <= 1024 and problem.n <= 8192:
        return ("direct",)
    fused, two_launches = (
        _fastest(_bucketed(problem), target, role, ())[0] for role in (FusedPipeline, DensePipeline)
    )
    return (*(("split_k",) if fused < two_launches else ()), "two_pass", "direct")


def _bucketed(problem: LinearProblem) -> LinearProblem:
    """M rounded up by less than a tile's widths can tell apart, so that a new M seldom needs a new search."""
    power = 1 << (problem.m - 1).bit_length()
    step = power if power <= 32 else max(power // 128, 16)
    return replace(problem, m=round_up(problem.m, step))


def smallest_holding(count: float, sizes: Sequence[int]) -> int:
    return next((size for size in sizes if size >= count), sizes[-1])


def first_sound(configs: Iterable[Config], pipeline_of: Callable[[Config], Pipeline]) -> Config:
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
    return _fastest(_bucketed(problem), target, FusedPipeline, tuple(given.items()))[1]


def complete_two_pass(given: Config, problem: LinearProblem, target: Target) -> Config:
    return _fastest(_bucketed(problem), target, DensePipeline, tuple(given.items()))[1]


@functools.lru_cache(4096)
def _fastest(problem: LinearProblem, target: Target, role: Role, given: Options) -> tuple[float, Config]:
    """The config with these given options whose estimated time is least, and that time."""

    layer = replace(problem, m=1)

    def cost(tiling: Options) -> tuple[float, Config]:
        config, pipeline, penalty = _with_loop(tiling, layer, role)  # type: ignore[arg-type]
        return estimated_us(problem, pipeline, target) * penalty, config

    tilings = (
        tuple({**_WHOLE_TILE, **tiling, **dict(given)}.items()) for tiling in _tilings(problem, target, role)
    )
    us, config = min(map(cost, tilings), key=lambda pair: pair[0])
    return us, {**config, **_load_options(problem, config["block_m"], role), **dict(given)}


def _tilings(problem: LinearProblem, target: Target, role: Role) -> Iterator[Config]:
    """Some that fit any shape, then those that suit this one."""
    if role is DensePipeline:
        yield {"block_m": smallest_holding(problem.m, (8, 16, 32, 64))}
        yield from two_pass_tilings(problem, target)
        return
    for block_m in 16, 8, 1:
        yield {
            "block_m": min(block_m, problem.m),
            "block_n": 256,
            "splits": min(ceil_div(problem.k, 4 * STEP), 8),
        }
    yield from split_k_tilings(problem, target)


def _load_options(problem: LinearProblem, block_m: int, role: Role) -> Config:
    weights_are_reread = problem.m > 4 * block_m
    options = {
        "pace": 0 if role is FusedPipeline or weights_are_reread else _MEMORY_PACE,
        "evict": not weights_are_reread,
    }
    if role is DensePipeline:
        threads = 1024 if problem.m <= 32 else 512 if problem.m <= 256 else 256
        options |= {"staging_threads": threads, "share_sm": 128 < problem.m <= 512}
    return options


@functools.lru_cache(16384)
def _with_loop(options: Options, problem: LinearProblem, role: Role) -> tuple[Config, DensePipeline, float]:
    """A tiling with its K loop and ring, none of which depends on M, and a factor for how badly it fits."""
    tiling = dict(options)
    rest = {"ahead": False, "fp8": True} | ({"batch": 1} if role is DensePipeline else {})

    # Longer batches wait less often, but start later, and may have to be padded.
    steps = ceil_div(problem.k, STEP * tiling["groups_k"] * tiling["splits"])
    lengths = [
        n
        for n in ((4, 3, 2) if tiling["block_m"] > 64 else (2,))
        if steps >= 4 * n and -steps % n <= steps // 16
    ]
    configs = ({**tiling, "steps": length, **rest, **tiling} for length in (*lengths, 1))
    config = first_sound(configs, lambda config: role.of(problem, problem.k, config))
    pipeline = role.of(problem, problem.k, config)
    stage_weight_bytes = pipeline.stage_weight_bytes * pipeline.resident
    useful = max(ceil_div(_USEFUL_WEIGHT_BYTES, stage_weight_bytes), pipeline.fewest_stages, 3)
    config = {**config, "stages": min(pipeline.stages, useful), **tiling}
    pipeline = role.of(problem, problem.k, config)
    return config, pipeline, math.inf if pipeline.fault() else 1 + pipeline.is_cramped
