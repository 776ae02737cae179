"""`two_stage`: what it takes, and its tiles for shapes with no row. The rule has not been timed on an MI355X.

`block_n`, `block_k` and `num_warps` belong to the gate/up GEMM; the down GEMM has its own.
"""

import itertools
from collections.abc import Callable, Iterator

from fp4gemm.backends.gfx950.tiles import (
    TILE_OPTIONS,
    TRITON_SUPPORTS,
    leanest_block_k,
    rows_bucket,
    tile_fault,
)
from fp4gemm.backends.route import Config, Route
from fp4gemm.format.layouts import ceil_div
from fp4gemm.problem import ANY_MOE_OPERANDS, MoeLauncher, MoeProblem, precision_of
from fp4gemm.target import Target

# Offsets inside one expert, and inside one chunk of tokens, have 32 bits.
_LARGEST_MOE_SIDE = 1 << 17
_LARGEST_EXPERT_BYTES = 2**31 - 1


def _two_stage_limits(problem: MoeProblem, target: Target) -> str | None:
    if max(problem.n, problem.k) > _LARGEST_MOE_SIDE or problem.n * problem.k > _LARGEST_EXPERT_BYTES:
        return (
            f"I is {problem.n} and H is {problem.k}; the Triton kernels take up to {_LARGEST_MOE_SIDE}, "
            "and under 2 GiB for one expert"
        )
    return None


def _complete_two_stage(given: Config, problem: MoeProblem, target: Target) -> Config:
    """A light tile holds an average expert with room to spare, and a busy one as many tokens as it can."""
    tokens, packed = rows_bucket(problem.m), precision_of(problem).quantizes
    slots = tokens * problem.top_k
    tallest = given.get("busy_block_m", min(tokens, 128 if problem.precision == "a4w4" else 64))
    block_m = given.get("block_m", min(rows_bucket(ceil_div(3 * slots, 2 * problem.experts)), 64, tallest))
    starved = min(problem.experts, slots) * ceil_div(2 * problem.n, 128) < target.compute_units
    crowded = packed and slots // 128 * ceil_div(2 * problem.n, 256) >= 2 * target.compute_units
    block_n = given.get("block_n", 256 if crowded else 64 if starved and max(tallest, block_m) <= 32 else 128)
    down_block_n = given.get("down_block_n", 256 if problem.k >= 2048 and packed else 128)
    return {
        "block_m": block_m,
        "busy_block_m": max(tallest, block_m),
        "block_n": block_n,
        "block_k": leanest_block_k(problem.k, block_m, problem),
        "num_warps": max(2, block_n // 32),
        "down_block_n": down_block_n,
        "down_block_k": leanest_block_k(problem.n, block_m, problem),
        "down_num_warps": max(2, down_block_n // 32),
        "num_stages": 2,
        "waves_per_eu": 2,
        # It marks the light tiles' loads, which are a busy expert's too if there is only one size of tile.
        "non_temporal": block_m < tallest or tokens <= block_m,
        **given,
    }


def _two_stage_rejects(config: Config, problem: MoeProblem, target: Target) -> str | None:
    light, busy, packed = config["block_m"], config["busy_block_m"], precision_of(problem).quantizes
    for stage in ("", "down_"):
        n, k, warps = (config[stage + option] for option in ("block_n", "block_k", "num_warps"))
        for tile in (light, n, k), (busy, n, min(k, 256 if packed else 128)):
            if fault := tile_fault(tile, {**config, "num_warps": warps}, problem, packed=packed):
                return fault
    return f"busy_block_m is {busy}, which is less than block_m, {light}" if busy < light else None


def _two_stage_candidates(problem: MoeProblem, target: Target) -> Iterator[Config]:
    yield {}
    heights = [rows for rows in (16, 32, 64, 128) if rows <= rows_bucket(problem.m)]
    for light, busy in itertools.combinations_with_replacement(heights, 2):
        yield {"block_m": light, "busy_block_m": busy}
    for option, values in (
        ("block_n", (64, 128, 256)),
        ("down_block_n", (128, 256)),
        ("block_k", (256, 512)),
        ("num_stages", (1, 3)),
        ("non_temporal", (False,)),
    ):
        yield from ({option: value} for value in values)


def triton_moe_route(name: str, build: Callable[..., MoeLauncher]) -> Route:
    return Route(
        op="moe",
        name=name,
        build=build,
        supports=TRITON_SUPPORTS | ANY_MOE_OPERANDS,
        options={
            **TILE_OPTIONS,
            "block_m": (16, 32, 64, 128),
            "busy_block_m": (16, 32, 64, 128, 256),
            "block_n": (64, 128, 256),  # gate and up rows together
            **{f"down_{option}": TILE_OPTIONS[option] for option in ("block_n", "block_k", "num_warps")},
        },
        limits=_two_stage_limits,
        complete=_complete_two_stage,
        rejects=_two_stage_rejects,
        candidates=_two_stage_candidates,
    )
