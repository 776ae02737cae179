"""The sm_90 configs that the tuner tries: a spread of tilings, then small changes to the best of them."""

import itertools
from collections.abc import Iterator

from fp4gemm.format.hopper_layout import STEP
from fp4gemm.format.layouts import ceil_div, round_up
from fp4gemm.problem import LinearProblem, MoeProblem
from fp4gemm.routing.route import Config
from fp4gemm.target import Target

# Each block of `direct` rounds its own copy of x, which stops paying at about this much work.
_MOST_DIRECT_WORK = 1 << 29


def _one_launch_candidates(
    problem: LinearProblem, target: Target, splits: tuple[int, ...]
) -> Iterator[Config]:
    if problem.m > 64 or max(problem.m, 8) * problem.n * problem.k > _MOST_DIRECT_WORK:
        return
    block_ms = [size for size in (8, 16, 32) if problem.m / 4 <= size < 2 * max(problem.m, 8)]
    for block_m, block_n, warps_k, split in itertools.product(
        block_ms, (16, 32, 64, 128), (2, 4, 8, 16), splits
    ):
        blocks = ceil_div(problem.m, block_m) * ceil_div(problem.n, block_n) * split
        warps, steps = block_n // 16 * warps_k, ceil_div(problem.k, STEP * split)
        fills_gpu = 4 <= blocks * warps / target.compute_units <= 40 and blocks > target.compute_units / 2
        if fills_gpu and warps_k <= steps and block_n >= 2 * block_m and ceil_div(steps, warps_k) <= 8:
            config = {"block_m": block_m, "block_n": block_n, "warps_k": warps_k}
            yield (
                config
                | {"steps": min(ceil_div(steps, warps_k), 4)}
                | ({"splits": split} if split > 1 else {})
            )


def direct_candidates(problem: LinearProblem, target: Target) -> Iterator[Config]:
    return _one_launch_candidates(problem, target, (1,))


def split_k_candidates(problem: LinearProblem, target: Target) -> Iterator[Config]:
    return _one_launch_candidates(problem, target, (2, 4) if problem.k >= 2048 else ())


def direct_variations(config: Config, problem: LinearProblem, target: Target) -> Iterator[Config]:
    yield {**config, "evict": not config["evict"]}
    for steps in 1, 2, 4, 7:
        if steps <= ceil_div(problem.k, STEP * config["warps_k"] * config.get("splits", 1)):
            yield {**config, "steps": steps}


def _token_tiles(m: int) -> set[int]:
    """Widths that cut m tokens into a few even tiles, with little to spare."""
    if m > 1024:
        return {128, 192, 256}
    widths = {8 if m <= 8 else round_up(ceil_div(m, tiles), 16) for tiles in range(1, 9)}
    widths = {width if width <= 160 else round_up(width, 32) for width in widths if width <= 256}
    return set(sorted(widths)[-3 if m > 64 else -2 if m > 16 else -1 :])


def two_pass_candidates(problem: LinearProblem, target: Target) -> Iterator[Config]:
    steps = ceil_div(problem.k, STEP)
    for block_m, block_n, splits in itertools.product(
        _token_tiles(problem.m), (64, 128, 192, 256), (1, 2, 3, 4, 8)
    ):
        blocks = ceil_div(problem.m, block_m) * ceil_div(problem.n, block_n) * splits
        too_few = blocks < target.compute_units * 0.45 and block_n > 64
        if too_few or (splits > 1 and (blocks > target.compute_units or steps < 4 * splits)):
            continue
        for groups_k in (1, 2, 4) if blocks <= target.compute_units else (1,):
            tiling = {"block_m": block_m, "block_n": block_n, "splits": splits, "groups_k": groups_k}
            yield tiling
            if blocks > target.compute_units and block_n <= 128:
                yield tiling | {"resident": 2}


def two_pass_variations(config: Config, problem: LinearProblem, target: Target) -> Iterator[Config]:
    # Changing the loop changes a stage's size, so the ring's depth is chosen afresh.
    free = {name: value for name, value in config.items() if name != "stages"}
    for steps, batch, ahead in itertools.product((1, 2, 3, 4), (1, 2), (False, True)):
        if batch == 1 or steps == 1:
            yield {**free, "steps": steps, "batch": batch, "ahead": ahead}
    for stages in config["stages"] // 2, config["stages"] * 3 // 4:
        yield {**config, "stages": max(stages, 2)}
    for threads in 256, 512, 1024:
        yield {**config, "staging_threads": threads}
    for flag in "evict", "share_sm":
        yield {**config, flag: not config[flag]}
    if problem.m > 64:
        yield {**config, "multicast": 3 - config["multicast"]}


def _down_tilings(problem: MoeProblem, target: Target) -> Iterator[Config]:
    for block_n, resident in (64, 2), (64, 3), (128, 1), (128, 2), (192, 1), (256, 1):
        turns = min(max(target.compute_units * resident // ceil_div(problem.k, block_n), 1), 8)
        yield {"down_block_n": block_n, "down_resident": resident, "turns": turns}


def two_stage_candidates(problem: MoeProblem, target: Target) -> Iterator[Config]:
    usual_load = problem.m * problem.top_k / problem.experts
    for block_m in 8, 16, 32, 48, 64, 96, 128, 144, 160:
        if min(usual_load, 128) <= block_m <= round_up(problem.m, 8) + 8:
            yield {"block_m": block_m}


def two_stage_variations(config: Config, problem: MoeProblem, target: Target) -> Iterator[Config]:
    for block_n, resident in (64, 2), (64, 3), (64, 4), (128, 1), (128, 2), (192, 1), (256, 1):
        yield {**config, "up_block_n": block_n, "up_resident": resident}
    for tiling in _down_tilings(problem, target):
        yield {**config, **tiling}
    for stage, steps, ahead in itertools.product(("up", "down"), (1, 2, 4), (False, True)):
        yield {**config, f"{stage}_steps": steps, f"{stage}_ahead": ahead}
    yield {**config, "evict": not config["evict"]}
