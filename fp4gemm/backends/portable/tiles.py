"""The options of the portable GEMM's tile, and how a tile is cut down until the GPU can hold it."""

from collections.abc import Sequence
from typing import Any

import torch

from fp4gemm.backends.portable.chips import capability, keeps_weights_in_registers, shared_bytes_of
from fp4gemm.backends.route import Config
from fp4gemm.format.rounding import BLOCK
from fp4gemm.problem import Problem, precision_of
from fp4gemm.target import Target

TILE_OPTIONS: dict[str, Sequence[int]] = {
    "block_m": (16, 32, 64, 128, 256),
    "block_n": (16, 32, 64, 128, 256),
    "block_k": (64, 128, 256, 512, 1024, 2048),
    "num_warps": (1, 2, 4, 8, 16),
    "num_stages": range(1, 7),
}
# `linear` has a second K loop, for more than one team, which takes two more sizes.
LINEAR_OPTIONS = TILE_OPTIONS | {
    "warps_k": (1, 2, 4, 8),
    "block_m": (8, *TILE_OPTIONS["block_m"]),
    "block_n": sorted((48, *TILE_OPTIONS["block_n"])),
}
# The down GEMM shares block_m, and has its own of the others.
DOWN_OPTIONS = {f"down_{option}": values for option, values in TILE_OPTIONS.items() if option != "block_m"}
# For each thread. With more, the compiler spills.
_MOST_ACCUMULATORS, _MOST_DECODED = 128, 256


def tile_of(
    block_m: int, block_n: int, block_k: int, num_warps: int = 4, num_stages: int = 3
) -> dict[str, Any]:
    return dict(zip(TILE_OPTIONS, (block_m, block_n, block_k, num_warps, num_stages), strict=True))


def team_tile(block_m: int, block_n: int, teams: int) -> dict[str, Any]:
    """A team is a warp, which takes four blocks in a step and keeps its own loads one step ahead."""
    return tile_of(block_m, block_n, 4 * BLOCK * teams, teams, 1) | {"warps_k": teams}


def moe_tiles(config: Config) -> tuple[Config, Config]:
    up = {option: config[option] for option in TILE_OPTIONS}
    return up, up | {option.removeprefix("down_"): config[option] for option in DOWN_OPTIONS}


def splits_x(problem: Problem) -> bool:
    """fp16 lacks the range of the weights' scales, so unquantised it is multiplied as two parts of bf16."""
    return problem.dtype == torch.float16 and not precision_of(problem).quantizes


def fitted_tile(wanted: Config, problem: Problem, target: Target) -> dict[str, Any]:
    """The tile itself if it fits. Otherwise its loop is shortened first, and then its sides."""
    tile = {option: wanted[option] for option in TILE_OPTIONS}
    for side in "block_m", "block_n":  # Only teams take the sizes in between.
        tile[side] = max(16, 1 << (tile[side].bit_length() - 1))
    if not capability(target):
        # AMD's waves are twice as large. Triton prefetches into their registers, and fails at four stages.
        tile["num_warps"], tile["num_stages"] = min(tile["num_warps"], 8), min(tile["num_stages"], 2)
    while True:
        sums_fit = _per_thread(tile, tile["block_m"]) <= _MOST_ACCUMULATORS
        loop_fits = _per_thread(tile, tile["block_k"]) <= _MOST_DECODED
        if sums_fit and loop_fits and most_shared_bytes(tile, problem, target) <= shared_bytes_of(target):
            return tile
        if sums_fit and tile["num_stages"] > 3:
            tile["num_stages"] -= 1
        elif sums_fit and tile["block_k"] > 64:
            tile["block_k"] //= 2
        else:
            tile[max("block_m", "block_n", key=tile.__getitem__)] //= 2


def fitted_team_tile(wanted: Config, target: Target) -> dict[str, Any]:
    """Registers hold two steps of at most 16 tokens and 64 rows. AMD's MMA takes no fewer tokens."""
    block_m = 8 if wanted["block_m"] <= 8 and capability(target) else 16
    return team_tile(block_m, min(wanted["block_n"], 64), wanted["warps_k"])


def _per_thread(tile: Config, columns: int) -> int:
    return tile["block_n"] * columns // (32 * tile["num_warps"])


def most_shared_bytes(tile: Config, problem: Problem, target: Target) -> int:
    """An upper bound on what Triton allocates. The tests compile tiles to check it."""
    x_bytes, weights = 2 * tile["block_m"] * tile["block_k"], tile["block_n"] * tile["block_k"]
    loop = max(tile["num_stages"] - 1, 1) * (x_bytes + weights * 17 // 32)
    loop += x_bytes * (1 + splits_x(problem))
    if not keeps_weights_in_registers(target, tile):
        loop += 2 * weights
    return max(loop, 4 * tile["block_m"] * tile["block_n"])
