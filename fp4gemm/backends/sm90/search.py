"""The sm_90 configs that the tuner tries: a spread of tilings, then small changes to the best of them."""

import itertools
from collections.abc import Iterator

from fp4gemm.backends.route import Config
from fp4gemm.backends.sm90.geometry.moe import SUMS_OPTIONS
from fp4gemm.backends.sm90.layout import STEP
from fp4gemm.backends.sm90.per_slot_heuristics import MOST_SPLITS, gate_up_tilings
from fp4gemm.format.layouts import ceil_div, round_up
from fp4gemm.problem import CHUNK_TOKENS, LinearProblem, MoeProblem
from fp4gemm.target import Target

# Each block of `direct` rounds its own copy of x, which stops paying at about this much work.
_MOST_DIRECT_WORK = 1 << 29


def direct_candidates(problem: LinearProblem, target: Target) -> Iterator[Config]:
    if problem.m > 64 or max(problem.m, 8) * problem.n * problem.k > _MOST_DIRECT_WORK:
        return
    block_ms = [size for size in (8, 16, 32) if problem.m / 4 <= size < 2 * max(problem.m, 8)]
    steps = ceil_div(problem.k, STEP)
    for block_m, block_n, warps_k in itertools.product(block_ms, (16, 32, 64, 128), (2, 4, 8, 16)):
        blocks = ceil_div(problem.m, block_m) * ceil_div(problem.n, block_n)
        fills_gpu = 4 <= blocks * block_n // 16 * warps_k / target.compute_units <= 40
        if fills_gpu and block_n >= 2 * block_m and warps_k <= steps <= 4 * warps_k:
            yield {
                "block_m": block_m,
                "block_n": block_n,
                "warps_k": warps_k,
                "steps": ceil_div(steps, warps_k),
            }


def direct_variations(config: Config, problem: LinearProblem, target: Target) -> Iterator[Config]:
    yield {**config, "evict": not config["evict"]}
    yield {**config, "steps": ceil_div(config["steps"], 2)}


def split_k_variations(config: Config, problem: LinearProblem, target: Target) -> Iterator[Config]:
    # Changing the loop changes a stage's size, so the ring's depth is chosen afresh.
    free = {name: value for name, value in config.items() if name != "stages"}
    for steps, ahead in itertools.product((1, 2), (False, True)):
        yield {**free, "steps": steps, "ahead": ahead}
    for stages in config["stages"] // 2, config["stages"] * 3 // 4:
        yield {**config, "stages": max(stages, 2)}
    for pace in 0, 1300, 1600, 2200:
        yield {**config, "pace": pace}
    yield {**config, "evict": not config["evict"]}


def one_pass_variations(config: Config, problem: LinearProblem, target: Target) -> Iterator[Config]:
    yield from _loop_variations(config, problem, target)
    yield {**config, "narrow": not config["narrow"]}


def _loop_variations(config: Config, problem: LinearProblem, target: Target) -> Iterator[Config]:
    yield from split_k_variations(config, problem, target)
    free = {name: value for name, value in config.items() if name != "stages"}
    for steps, batch in (3, 1), (4, 1), (1, 2), (2, 2):
        yield {**free, "steps": steps, "batch": batch, "ahead": False}


def two_pass_variations(config: Config, problem: LinearProblem, target: Target) -> Iterator[Config]:
    yield from _loop_variations(config, problem, target)
    for threads in 256, 512, 1024:
        yield {**config, "staging_threads": threads}
    yield {**config, "share_sm": not config["share_sm"]}


def two_stage_candidates(problem: MoeProblem, target: Target) -> Iterator[Config]:
    usual_load = problem.load
    for block_m in 8, 16, 32, 48, 64, 96, 128, 144, 160:
        if min(usual_load, 128) <= block_m <= min(round_up(problem.m, 8), 4 * usual_load + 32):
            yield {"block_m": block_m}


def two_stage_variations(config: Config, problem: MoeProblem, target: Target) -> Iterator[Config]:
    def without(prefix: str) -> Config:
        return {name: value for name, value in config.items() if not name.startswith(prefix)}

    for block_n, groups_k, resident in (
        (64, 2, 1),
        (64, 4, 1),
        (64, 1, 2),
        (128, 1, 1),
        (128, 2, 1),
        (192, 1, 1),
    ):
        yield {**without("up_"), "up_block_n": block_n, "up_groups_k": groups_k, "up_resident": resident}
    for block_n, teams in (64, 2), (64, 3), (64, 4), (128, 1), (128, 2), (192, 1):
        yield {**without("down_"), "down": "sums", "down_block_n": block_n, "down_teams": teams}
    yield {**without("down_"), **SUMS_OPTIONS, "down": "rows"}
    for gemm, steps in itertools.product(("up", "down"), (1, 2, 3, 4)):
        yield {**config, f"{gemm}_steps": steps}
    for flag in "up_evict", "down_evict", "up_ahead", "down_ahead", "joint_sums":
        yield {**config, flag: not config[flag]}
    yield {**config, "down_pace": 0 if config["down_pace"] else 1500}
    yield {**config, "overlap": False}
    for sms, percent in (1, 7), (2, 0), (2, 7), (4, 0), (4, 7), (4, 12):
        yield {**config, "overlap": True, "prepare_sms": sms, "late_percent": percent}
    yield {**without("chunk"), "shared_sums": not config["shared_sums"]}
    for chunk in 512, 1024, 2048, CHUNK_TOKENS:
        if problem.m > min(chunk, config["chunk"]):
            yield {**without("down_"), "chunk": chunk}


def per_slot_candidates(problem: MoeProblem, target: Target) -> Iterator[Config]:
    if problem.m * problem.top_k <= max(problem.experts, problem.top_k):
        yield from gate_up_tilings()


def per_slot_variations(config: Config, problem: MoeProblem, target: Target) -> Iterator[Config]:
    for block_n, groups_k in (64, 1), (64, 2), (128, 1), (128, 2):
        yield {**config, "down_block_n": block_n, "down_groups_k": groups_k}
    for splits in sorted({ceil_div(problem.top_k, slots) for slots in (1, 2, 4)}):
        yield {**config, "down_splits": min(splits, MOST_SPLITS)}
