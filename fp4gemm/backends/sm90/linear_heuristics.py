"""sm_90's rule for dense shapes with no row, which also fills in the options that a row or a caller omits."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fp4gemm.backends.route import Config
from fp4gemm.backends.sm90.cost_model import estimated_us
from fp4gemm.backends.sm90.geometry.dense import (
    DensePipeline,
    FusedPipeline,
    InPlacePipeline,
)
from fp4gemm.backends.sm90.geometry.pipeline import USEFUL_WEIGHT_BYTES, Pipeline
from fp4gemm.backends.sm90.layout import STEP
from fp4gemm.backends.sm90.shortlist import shortlisted
from fp4gemm.backends.sm90.tilings import split_k_tilings, two_pass_tilings
from fp4gemm.format.layouts import ceil_div, round_up
from fp4gemm.problem import LinearProblem, precision_of
from fp4gemm.target import Target

# A config, or part of one, as a cache's key.
Options = tuple[tuple[str, Any], ...]
# A route, as the class of its blocks.
Role = type[DensePipeline]
ROLES: dict[str, Role] = {"two_pass": DensePipeline, "one_pass": InPlacePipeline, "split_k": FusedPipeline}

# About what an H100's memory delivers in a clock.
_MEMORY_PACE = 1500
# Up to here, starting and reading the weights hide most of what padded products cost.
_FREE_PADDING_TOKENS = 512
# Up to here, two_pass's copy of unquantised x costs no more than one_pass's slower decoding.
_MOST_COPIED_TOKENS = 64
# Beyond this, split_k never wins, and one_pass's tiles hold enough tokens to hide its decoding.
_MOST_RANKED_TOKENS = 512
# Narrow tiles are another kernel, which takes twice as long to compile.
_NARROW_PAYS_UNDER = 0.95
_WHOLE_TILE = {"block_m": 64, "block_n": 64, "splits": 1, "groups_k": 1, "resident": 1}


def linear_rule(problem: LinearProblem, target: Target) -> Sequence[str]:
    if problem.m <= 32 and problem.k <= 1024 and problem.n <= 8192:
        return ("direct",)
    in_place = problem.m > _MOST_COPIED_TOKENS and not precision_of(problem).quantizes
    unfused = ("one_pass", "two_pass") if in_place else ("two_pass",)
    if problem.m > _MOST_RANKED_TOKENS:
        return (*unfused, "direct")
    names = *unfused, "split_k"
    us = {name: _pick(_bucketed(problem), target, ROLES[name], ())[0] for name in names}  # type: ignore[arg-type]
    return (*sorted(us, key=us.__getitem__), "direct")


def _bucketed(problem: LinearProblem) -> LinearProblem:
    """M rounded up by less than a tile's widths can tell apart, so that a new M seldom needs a new search."""
    return replace(problem, m=round_up(problem.m, -_octave(problem.m).step))


def _octave(m: int) -> range:
    """The sizes that the rule tells apart, from the power of two that holds m down to the one before."""
    power = 1 << (m - 1).bit_length()
    return range(power, power // 2, -power if power <= 32 else -max(power // 128, 16))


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
    return _pick(_bucketed(problem), target, FusedPipeline, tuple(given.items()))[1]


def complete_one_pass(given: Config, problem: LinearProblem, target: Target) -> Config:
    problem, tiling = _bucketed(problem), {name: value for name, value in given.items() if name != "narrow"}
    config = _pick(problem, target, InPlacePipeline, tuple(tiling.items()))[1]
    plain, narrow = (
        InPlacePipeline.of(problem, problem.k, {**config, "narrow": flag}) for flag in (False, True)
    )
    sizes = problem.m, problem.n, target.compute_units * plain.resident
    pays = narrow.busiest_tokens(*sizes) < _NARROW_PAYS_UNDER * plain.busiest_tokens(*sizes)
    return {**config, "narrow": given.get("narrow", pays and not narrow.fault())}


def complete_two_pass(given: Config, problem: LinearProblem, target: Target) -> Config:
    return _pick(_bucketed(problem), target, DensePipeline, tuple(given.items()))[1]


def two_pass_sum_order(problem: LinearProblem, target: Target) -> Config:
    """K is whole. In FP8 a batch of steps has a sum of its own, and in 16 bits there is only one."""
    whole = {"splits": 1, "groups_k": 1, "fp8": True}
    return whole | (
        {"steps": min(ceil_div(problem.k, STEP), 2), "batch": 1} if precision_of(problem).quantizes else {}
    )


@functools.lru_cache(4096)
def _pick(problem: LinearProblem, target: Target, role: Role, given: Options) -> tuple[float, Config]:
    """A config with these given options whose estimated time is least, or nearly so, and that time."""
    # A power of two is the commonest size, and always has its best.
    if given or problem.m == (power := _octave(problem.m)[0]):
        tiling = _fastest(problem, target, role, given)
    else:
        tiling = _octave_tilings(replace(problem, m=power), target, role)[problem.m]  # type: ignore[arg-type]
    config, pipeline, penalty = _with_loop(tiling, _without_sizes(problem), role)  # type: ignore[arg-type]
    options = {**config, **_load_options(problem, config["block_m"], role), **dict(given)}
    return estimated_us(problem, pipeline, target) * penalty, options


def _fastest(problem: LinearProblem, target: Target, role: Role, given: Options) -> Options:
    layer = _without_sizes(problem)

    def cost(tiling: Options) -> float:
        _, pipeline, penalty = _with_loop(tiling, layer, role)  # type: ignore[arg-type]
        return estimated_us(problem, pipeline, target) * penalty

    return min((_as_options(tiling, given) for tiling in _tilings(problem, target, role)), key=cost)


@functools.lru_cache(1024)
def _octave_tilings(largest: LinearProblem, target: Target, role: Role) -> dict[int, Options]:
    """The tiling of each size in the octave that ends at this problem's M. They share as few as will do."""
    layer, problems = _without_sizes(largest), [replace(largest, m=m) for m in _octave(largest.m)]
    kept = _fastest(largest, target, role, ())
    eighths = [*problems[:: ceil_div(len(problems), 8)], problems[-1]]
    suggested = (_as_options(tiling) for each in eighths for tiling in _tilings(each, target, role))
    loops = {tiling: _with_loop(tiling, layer, role) for tiling in dict.fromkeys(suggested)}  # type: ignore[arg-type]
    tilings = [tiling for tiling, (_, _, penalty) in loops.items() if penalty < math.inf]
    if kept not in tilings:  # Nothing fits.
        return {each.m: kept for each in problems}
    costs = np.array(
        [[_us_and_work(each, *loops[tiling][1:], target) for each in problems] for tiling in tilings]
    )
    picks = shortlisted(costs[..., 0], costs[..., 1], tilings.index(kept))
    return {each.m: tilings[pick] for each, pick in zip(problems, picks, strict=True)}


def _us_and_work(
    problem: LinearProblem, pipeline: DensePipeline, penalty: float, target: Target
) -> tuple[float, float]:
    """The estimated time, and the products that its waves of blocks have room for, over those needed."""
    blocks = ceil_div(problem.m, pipeline.block_m) * ceil_div(problem.n, pipeline.block_n) * pipeline.splits
    # The model is fitted to two_pass with K split only where that takes one wave.
    if blocks > target.compute_units and pipeline.is_split and not isinstance(pipeline, FusedPipeline):
        return math.inf, math.inf
    room = round_up(blocks, target.compute_units) * pipeline.block_m * pipeline.block_n / pipeline.splits
    fewest_tokens = problem.m + _octave(problem.m).step + 1
    work = room / (fewest_tokens * problem.n) if problem.m > _FREE_PADDING_TOKENS else 1
    return estimated_us(problem, pipeline, target) * penalty, work


def _without_sizes(problem: LinearProblem) -> LinearProblem:
    return replace(problem, m=1, n=1)


def _as_options(tiling: Config, given: Options = ()) -> Options:
    return tuple({**_WHOLE_TILE, **tiling, **dict(given)}.items())


def _tilings(problem: LinearProblem, target: Target, role: Role) -> Iterator[Config]:
    """Some that fit any shape, then those that suit this one."""
    if role is not FusedPipeline:
        yield {"block_m": smallest_holding(problem.m, (8, 16, 32, 64))}
        yield from two_pass_tilings(problem, target, role.widths)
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
    """A tiling with its K loop and ring, none of which depends on M or N, and a penalty for a bad fit."""
    tiling = dict(options)
    rest = ({} if role is InPlacePipeline else {"fp8": True}) | (
        {} if role is FusedPipeline else {"batch": 1}
    )

    # Longer batches wait less often, but start later, and may have to be padded.
    steps = ceil_div(problem.k, STEP * tiling["groups_k"] * tiling["splits"])
    lengths = [
        n
        for n in ((4, 3, 2) if tiling["block_m"] > 64 else (2,))
        if steps >= 4 * n and -steps % n <= steps // 16
    ]
    # Decoding in k's own order takes long enough that it pays to start it early.
    loops = [(1, True)] if role is InPlacePipeline else [(length, False) for length in lengths]
    # A warpgroup with the SM to itself has no other to multiply while it decodes.
    is_alone = tiling["block_n"] * tiling["groups_k"] * tiling["resident"] == 64 and tiling["block_m"] > 64
    if is_alone and precision_of(problem).quantizes and 2 in lengths and tiling.get("steps", 2) == 2:
        loops.insert(0, (2, True))
    configs = (
        {**tiling, "steps": length, "ahead": ahead, **rest, **tiling}
        for length, ahead in (*loops, (1, False))
    )
    config = first_sound(configs, lambda config: role.of(problem, problem.k, config))
    pipeline = role.of(problem, problem.k, config)
    stage_weight_bytes = pipeline.stage_weight_bytes * pipeline.resident
    useful = max(ceil_div(USEFUL_WEIGHT_BYTES, stage_weight_bytes), pipeline.fewest_stages, 3)
    config = {**config, "stages": min(pipeline.stages, useful), **tiling}
    pipeline = role.of(problem, problem.k, config)
    return config, pipeline, math.inf if pipeline.fault() else 1 + pipeline.is_cramped
