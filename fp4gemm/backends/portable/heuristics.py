"""The portable rule. Its thresholds are an H100's; of another GPU it knows the SMs and the shared memory."""

import functools
from typing import Any

import torch

from fp4gemm.backends.portable.chips import capability, shared_bytes_of
from fp4gemm.backends.portable.tiles import (
    DOWN_OPTIONS,
    fitted_team_tile,
    fitted_tile,
    moe_tiles,
    splits_x,
    team_tile,
    tile_of,
)
from fp4gemm.backends.route import Config
from fp4gemm.format.layouts import ceil_div
from fp4gemm.problem import LinearProblem, MoeProblem, precision_of
from fp4gemm.target import Target

_LONG_K = 8192
_LAUNCH_US = 2.6
_SMALL_WEIGHTS_PER_SM = 200_000
_LARGE_GRADIENT_TILE_BYTES = 128 * 1024
# The tiles for more than a few tokens. Two programs of each fit on an H100's SM, and overlap one another.
GEMM_TILES = (
    tile_of(32, 64, 256, num_stages=4),
    tile_of(64, 64, 256),
    tile_of(128, 64, 128),
    tile_of(256, 64, 64),
    tile_of(128, 128, 128),
)


def linear_rule(problem: LinearProblem, target: Target) -> tuple[str, ...]:
    if not _has_few_tokens(problem, target):
        return (
            *(("blas",) if _blas_cost(problem, target) < _best_tiling(problem, target)[0] else ()),
            "two_pass",
        )
    return ("direct" if _rounding_cost(problem, target) < _LAUNCH_US else "two_pass",)


def complete_linear(route: str, given: Config, problem: LinearProblem, target: Target) -> Config:
    if problem.batch_invariant:
        wanted = _invariant_tile(problem, target)
    elif _has_few_tokens(problem, target):
        wanted = _few_tokens_tile(problem, target)
    else:
        wanted = _best_tiling(problem, target)[1]
    if given.keys() & {"block_m", "block_n", "block_k", "num_warps"}:
        wanted["warps_k"] = 1  # The teams suit only the rule's own tile.
    wanted |= given
    if wanted.get("warps_k", 1) > 1:
        tile = fitted_team_tile(wanted, target)
    else:
        tile = fitted_tile(wanted, problem, target) | {"warps_k": 1}
    splits = given.get("splits", max(wanted["splits"], 2 if route == "split_k" else 1))
    return tile if route == "direct" else tile | {"splits": splits}


def linear_sum_order(problem: LinearProblem, target: Target) -> Config:
    return {**_tile_sum_order(64, target), "warps_k": 1, "splits": 1}


def moe_sum_order(problem: MoeProblem, target: Target) -> Config:
    up = _tile_sum_order(128, target)
    return {
        **up,
        **{option: up[name] for option in DOWN_OPTIONS if (name := option.removeprefix("down_")) in up},
    }


def _tile_sum_order(block_n: int, target: Target) -> Config:
    """Triton picks the MMA by these. On other GPUs than sm_80 to sm_90 it looks at the tile's tokens too."""
    sides = {"block_n": block_n} if 80 <= capability(target) <= 90 else {"block_m": 32, "block_n": 64}
    return {**sides, "block_k": 128, "num_warps": 4}


def _invariant_tile(problem: LinearProblem, target: Target) -> dict[str, Any]:
    tiles = (tile_of(block_m, 64, 128, num_stages=4) | {"splits": 1} for block_m in (16, 32, 64, 128, 256))
    return min(tiles, key=functools.partial(_tiling_cost, problem, target))


def _has_few_tokens(problem: LinearProblem, target: Target) -> bool:
    """A second tile of 16 tokens decodes the weights again, which only a small layer can afford."""
    is_small = problem.n * problem.k <= _SMALL_WEIGHTS_PER_SM * target.compute_units
    return problem.m <= (32 if is_small else 16)


def _few_tokens_tile(problem: LinearProblem, target: Target) -> dict[str, Any]:
    """Every program reads its tokens whole, so there are as few as will load the SMs evenly.

    An SM has the registers for eight teams of four strips: as one program if that is enough, or else as two.
    It holds four programs of eight tokens and two strips, which on a wide layer was faster.
    """
    block_m = 8 if problem.m <= 8 else 16
    strips = ceil_div(problem.n * ceil_div(problem.m, block_m), 16 * target.compute_units)
    if strips <= 4:
        teams = 8
    else:
        teams, strips = 4, 2 if block_m == 8 else ceil_div(strips, 2 * ceil_div(strips, 8))
    most_teams = 1 << (max(problem.k // 128, 2) - 1).bit_length()
    return team_tile(block_m, 16 * strips, min(teams, most_teams)) | {"splits": 1}


def _rounding_cost(problem: LinearProblem, target: Target) -> float:
    """In microseconds on an H100, what `direct` adds to its GEMM by rounding x in every program."""
    tile = _few_tokens_tile(problem, target)
    programs = ceil_div(problem.m, tile["block_m"]) * ceil_div(problem.n, tile["block_n"])
    values = ceil_div(programs, target.compute_units) * tile["block_m"] * problem.k
    in_pairs = problem.dtype == torch.bfloat16 and capability(target) >= 80
    rounding = (7e-6 if in_pairs else 17e-6) if precision_of(problem).quantizes else 0
    return values * (rounding + (40e-6 if problem.rotation else 0))


def _best_tiling(problem: LinearProblem, target: Target) -> tuple[float, dict[str, Any]]:
    # The square tile was the faster only where a long K is split.
    tilings = (
        tile | {"splits": splits}
        for tile in GEMM_TILES
        for splits in (1, 2, 4)
        if splits == 1 or problem.k >= 512 * splits
        if tile["block_n"] == 64 or (splits > 1 and problem.k >= _LONG_K)
    )
    cost = functools.partial(_tiling_cost, problem, target)
    best = min(tilings, key=cost)
    return cost(best), best


def _tiling_cost(problem: LinearProblem, target: Target, tiling: Config) -> float:
    """In microseconds on an H100, without what every tiling costs.

    There, with K = 4096, two programs on each SM take 18, 24, 37, 62 and 58 µs for the tiles of GEMM_TILES:
    decoding, reading x and multiplying. One alone takes two thirds as long (`fp4gemm tune --portable`).
    """
    block_m, block_n, splits = tiling["block_m"], tiling["block_n"], tiling["splits"]
    programs = ceil_div(problem.m, block_m) * ceil_div(problem.n, block_n) * splits
    products = block_m * block_n * (2 if splits_x(problem) else 1)
    pair = (43 * block_n + 31 * block_m + 0.29 * products) * 1e-6 * problem.k / splits
    summing = _LAUNCH_US + 2e-6 * splits * problem.m * problem.n if splits > 1 else 0
    pairs, alone = divmod(ceil_div(programs, target.compute_units), 2)
    return (pairs + 2 / 3 * alone) * pair + summing


def _blas_cost(problem: LinearProblem, target: Target) -> float:
    """Likewise. For each SM, an H100 decodes 9,500 weights a microsecond, and cuBLAS does 5.5 TFLOP/s.

    Under 256 tokens that GEMM is bound by reading the decoded weights.
    """
    rows = max(problem.m * (2 if splits_x(problem) else 1), 256)
    return problem.n * problem.k * (1 / 9500 + 2 * rows / 5.5e6) / target.compute_units + _LAUNCH_US * (
        problem.m < 256
    )


def complete_moe(given: Config, problem: MoeProblem, target: Target) -> Config:
    """A tile holds about an average expert's tokens. A shared expert has many tiles."""
    load = problem.load
    block_m = given.get("block_m", 16 if load <= 8 else 32 if load <= 48 else 64 if load <= 160 else 128)
    up = tile_of(block_m, 64, 256, num_stages=4) if block_m <= 32 else tile_of(block_m, 128, 128)
    down = tile_of(block_m, 128, 128, num_warps=4 if block_m <= 32 else 8)
    wanted = {**up, **{f"down_{option}": value for option, value in down.items()}, **given}
    up, down = (fitted_tile(tile, problem, target) for tile in moe_tiles(wanted))
    shared = {"block_m": min(up["block_m"], down["block_m"])}
    return up | shared | {option: down[option.removeprefix("down_")] for option in DOWN_OPTIONS}


def gradient_tile(problem: MoeProblem, target: Target) -> Config:
    """For `grad @ w`: block_m rows of grad, by block_k columns of w, summed block_n rows of w at a time."""
    if problem.m * problem.top_k <= 32 * problem.experts:
        return tile_of(32, 32, 128, num_stages=2)
    if shared_bytes_of(target) < _LARGE_GRADIENT_TILE_BYTES:
        return tile_of(64, 32, 128, num_stages=2)
    return tile_of(128, 64, 128, num_warps=8)
