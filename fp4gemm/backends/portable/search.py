"""The portable configs that the tuner tries: a spread of tiles, then small changes to the best of them."""

import itertools
from collections.abc import Iterator

from fp4gemm.backends.portable.heuristics import GEMM_TILES
from fp4gemm.backends.portable.tiles import LINEAR_OPTIONS, TILE_OPTIONS, team_tile, tile_of
from fp4gemm.backends.route import Config
from fp4gemm.format.layouts import ceil_div
from fp4gemm.problem import LinearProblem, MoeProblem, Problem
from fp4gemm.target import Target


def linear_candidates(route: str, problem: LinearProblem, target: Target) -> Iterator[Config]:
    rows = max(1 << (problem.m - 1).bit_length(), 8)
    if rows > 64 and route != "two_pass":
        return
    tiles = [tile for tile in GEMM_TILES if min(rows // 8, 128) <= tile["block_m"] <= rows]
    if rows <= 32:
        tiles += [team_tile(min(rows, 16), n, teams) for n in (16, 32, 48, 64) for teams in (4, 8)]
    if rows <= 16:
        tiles += [tile_of(16, n, 256, num_warps=n // 16, num_stages=4) for n in (64, 128)]
    splits = {"direct": (1,), "split_k": (2, 4, 8), "two_pass": (1, 2, 4)}[route]
    for tile, parts in itertools.product(tiles, splits):
        programs = ceil_div(problem.m, tile["block_m"]) * ceil_div(problem.n, tile["block_n"]) * parts
        if parts == 1 or (programs <= 4 * target.compute_units and "warps_k" not in tile):
            yield tile if route == "direct" else tile | {"splits": parts}


def moe_candidates(problem: MoeProblem, target: Target) -> Iterator[Config]:
    load = problem.load
    return ({"block_m": rows} for rows in (16, 32, 64, 128) if min(load / 4, 128) <= rows <= 4 * load + 16)


def tile_variations(config: Config, problem: Problem, target: Target) -> Iterator[Config]:
    """Each option of a tile, one value up and one down."""
    options = LINEAR_OPTIONS if config.get("warps_k", 1) > 1 else TILE_OPTIONS
    for option, value in config.items():
        values = options.get(option.removeprefix("down_"), ())
        if option != "block_m" and value in values:
            place = values.index(value)
            yield from ({**config, option: other} for other in values[max(place - 1, 0) : place + 2])
