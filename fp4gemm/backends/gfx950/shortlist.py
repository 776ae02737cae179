"""The tiles that the rule chooses among, and their order by the cost model."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from fp4gemm.backends.gfx950.aiter.asm_gemm import HIP_ASM
from fp4gemm.backends.gfx950.cost_model import modelled_us
from fp4gemm.backends.gfx950.tiles import (
    deepest_ring,
    is_triton_3_6,
    leanest_block_k,
    row_weight,
    rows_bucket,
    tile_fault,
)
from fp4gemm.backends.route import Config
from fp4gemm.format.layouts import ceil_div, round_up
from fp4gemm.problem import LinearProblem, precision_of
from fp4gemm.target import Target

# (block_m, block_n, block_k, num_warps, lds_stages). None spills on Triton 3.6. A ring of 3 stages takes 2
# where 3 do not fit. One listed with fewer leaves room for a second workgroup, to multiply while it loads.
_Tiles = tuple[tuple[int, int, int, int, int], ...]
# fmt: off
_ROUNDING_TILES: _Tiles = (
    (4, 32, 1024, 2, 0), (4, 64, 512, 4, 0), (4, 64, 1024, 4, 0), (4, 128, 512, 4, 0), (8, 64, 512, 4, 0),
    (8, 64, 1024, 4, 0), (8, 128, 512, 4, 0), (16, 128, 256, 4, 0), (16, 128, 512, 4, 0),
    (16, 256, 512, 8, 0), (32, 128, 256, 4, 0), (32, 256, 256, 8, 0), (32, 256, 512, 8, 0),
    (64, 256, 256, 8, 0), (16, 128, 256, 4, 3), (32, 128, 256, 4, 3),
)
_PACKED_TILES: _Tiles = (
    (16, 32, 1024, 2, 3), (16, 64, 512, 2, 3), (32, 32, 1024, 2, 3), (32, 64, 512, 4, 3),
    (32, 64, 1024, 4, 3), (32, 128, 512, 4, 3), (64, 64, 512, 4, 3), (64, 128, 512, 8, 3),
    (64, 128, 256, 4, 3), (64, 256, 256, 4, 3), (128, 128, 256, 8, 3), (128, 256, 256, 8, 3),
    (256, 256, 256, 8, 3), (64, 128, 256, 4, 2), (128, 256, 128, 4, 2),
)
_BANDED_TILE = (256, 256, 128, 8, 3)  # a8w4's alone
_UPCASTING_TILES: _Tiles = (
    (32, 256, 128, 4, 0), (64, 256, 128, 4, 0), (128, 256, 128, 8, 0), (16, 32, 512, 2, 3),
    (16, 32, 512, 4, 3), (16, 64, 256, 4, 3), (16, 128, 256, 4, 3), (32, 64, 128, 4, 3), (32, 64, 256, 4, 3),
    (32, 128, 128, 4, 3), (32, 128, 256, 4, 3), (64, 128, 128, 4, 3), (64, 128, 256, 4, 3),
    (64, 256, 256, 8, 3), (64, 256, 128, 4, 2), (64, 256, 128, 8, 2),
)
# fmt: on
_MOST_SPLITS = 16


class Ranked(NamedTuple):
    us: float
    route: str
    config: Config


def ranked_configs(problem: LinearProblem, target: Target) -> list[Ranked]:
    """Best first. M is rounded up by at most a sixteenth: more would often add a round of workgroups."""
    return _ranked(replace(problem, m=round_up(problem.m, max(4, rows_bucket(problem.m) // 32))), target)


@functools.lru_cache(1024)
def _ranked(problem: LinearProblem, target: Target) -> list[Ranked]:
    choices = list(_triton_configs(problem, target))
    if not HIP_ASM.declines(problem, target):
        choices.append((HIP_ASM.name, HIP_ASM.complete({}, problem, target)))
    ranked = (Ranked(modelled_us(route, config, problem, target), route, config) for route, config in choices)
    return sorted(ranked, key=lambda each: each.us)


def _triton_configs(problem: LinearProblem, target: Target) -> Iterator[tuple[str, Config]]:
    quantizes = precision_of(problem).quantizes
    for config in _fitting(_ROUNDING_TILES if quantizes else _UPCASTING_TILES, problem, packed=False):
        yield "direct", config
        tiles = ceil_div(problem.m, config["block_m"]) * ceil_div(problem.n, config["block_n"])
        steps = ceil_div(problem.k, config["block_k"])
        # Enough to give each compute unit one workgroup, two or three.
        for splits in {
            max(2, min(each * target.compute_units // tiles, steps, _MOST_SPLITS)) for each in (1, 2, 3)
        }:
            yield "split_k", {**config, "splits": ceil_div(steps, ceil_div(steps, splits))}
    packed = _PACKED_TILES + (_BANDED_TILE,) * (problem.precision == "a8w4")
    for config in _fitting(packed if quantizes else _UPCASTING_TILES, problem, packed=quantizes):
        yield "two_pass", config


def _fitting(tiles: _Tiles, problem: LinearProblem, packed: bool) -> Iterator[Config]:
    listed = tiles if problem.layout == "aiter" else _in_loop(tiles, problem)
    for m, n, k, warps, stages in dict.fromkeys(listed):
        config = {"block_m": m, "block_n": n, "block_k": k, "num_warps": warps, "num_stages": 2}
        config |= {"waves_per_eu": 2, "non_temporal": problem.m <= m, "lds_stages": stages}
        fault = functools.partial(tile_fault, (m, n, k), problem=problem, packed=packed)
        if stages == 3:
            config["lds_stages"] = deepest_ring(config, fault) or stages
        tallest = min(rows_bucket(problem.m), 256 if stages else 128 // row_weight(problem))
        if n > 128 and not (stages or precision_of(problem).quantizes or is_triton_3_6()):
            continue  # later Tritons spill as they upcast so many weights
        if config["lds_stages"] == 2 and problem.m <= m <= 64:
            continue  # weights that are read once come from HBM, and need two steps in flight
        if m <= tallest and not fault(config):
            yield config


def _in_loop(tiles: _Tiles, problem: LinearProblem) -> _Tiles:
    """Plain weights cannot take the ring. Its deep tiles go to Triton's loop, which holds less."""
    return tuple(
        (m, n, min(256, leanest_block_k(problem.k, m, problem)) if stages else k, warps, 0)
        for m, n, k, warps, stages in tiles
        if stages in (0, 3)
    )
