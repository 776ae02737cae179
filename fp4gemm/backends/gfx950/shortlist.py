"""The tiles that the rule chooses among, and their order by the cost model."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from fp4gemm.backends.gfx950.aiter.asm_gemm import HIP_ASM
from fp4gemm.backends.gfx950.cost_model import modelled_us
from fp4gemm.backends.gfx950.tiles import deepest_ring, is_triton_3_6, leanest_block_k, row_weight, tile_fault
from fp4gemm.backends.route import Config
from fp4gemm.format.layouts import ceil_div, round_up
from fp4gemm.problem import LinearProblem, precision_of
from fp4gemm.target import Target

# (block_m, block_n, block_k, num_warps), for Triton's loop and then for the ring. None spills on Triton 3.6.
_Tiles = tuple[tuple[int, int, int, int], ...]
# fmt: off
_ROUNDING_TILES: tuple[_Tiles, _Tiles] = (
    ((4, 32, 1024, 2), (4, 64, 512, 4), (4, 64, 1024, 4), (4, 128, 512, 4), (8, 64, 1024, 4),
     (8, 128, 512, 4), (16, 128, 512, 4), (32, 128, 256, 4), (32, 256, 512, 8)),
    ((16, 128, 256, 4), (32, 128, 256, 4)),
)
_PACKED_TILES: tuple[_Tiles, _Tiles] = (
    (),
    ((16, 32, 1024, 2), (16, 64, 512, 2), (32, 32, 1024, 2), (32, 64, 1024, 4), (32, 128, 512, 4),
     (64, 64, 512, 4), (64, 128, 512, 8), (64, 128, 256, 4), (64, 256, 256, 4), (128, 128, 256, 8),
     (128, 256, 256, 8), (256, 256, 256, 8)),
)
_UPCASTING_TILES: tuple[_Tiles, _Tiles] = (
    ((32, 64, 256, 4), (64, 128, 128, 4), (64, 256, 128, 4), (128, 256, 128, 8)),
    ((16, 32, 512, 2), (16, 64, 256, 4), (16, 128, 256, 4), (32, 64, 256, 4), (32, 128, 256, 4),
     (32, 256, 256, 4), (64, 128, 256, 4), (64, 256, 256, 8)),
)
# fmt: on
# Of `_paired_tile`. In a4w4 its loads would take longer than its MFMAs.
_PAIRED_STAGES = {"a8w4": 2, "a16w4": 1}
_MOST_SPLITS = 16


class Ranked(NamedTuple):
    us: float
    route: str
    config: Config


def ranked_configs(problem: LinearProblem, target: Target) -> list[Ranked]:
    """Best first. M is rounded up to 4, 8, or a multiple of 16 with three significant bits."""
    power = max(4, 1 << (problem.m - 1).bit_length())
    return _ranked(replace(problem, m=round_up(problem.m, max(min(power, 16), power // 8))), target)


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
        # Enough to give each compute unit one workgroup, or two.
        for splits in {
            max(2, min(each * target.compute_units // tiles, steps, _MOST_SPLITS)) for each in (1, 2)
        }:
            yield "split_k", {**config, "splits": ceil_div(steps, ceil_div(steps, splits))}
    for config in _fitting(_PACKED_TILES if quantizes else _UPCASTING_TILES, problem, packed=quantizes):
        yield "two_pass", config
    if config := _paired_tile(problem, target):
        yield "two_pass" if quantizes or problem.rotation else "direct", config


def _paired_tile(problem: LinearProblem, target: Target) -> Config:
    """A tile of the ring of which two fit a compute unit, so that one multiplies while the other loads."""
    packed = precision_of(problem).quantizes
    for width in (256, 128) if problem.precision in _PAIRED_STAGES and problem.m >= 128 else ():
        config = {"block_m": 128, "block_n": width, "block_k": 128, "num_warps": 4, "num_stages": 2}
        config |= {"waves_per_eu": 2, "non_temporal": False, "lds_stages": _PAIRED_STAGES[problem.precision]}
        if not tile_fault((128, width, 128), config, problem, packed=packed):
            tiles = ceil_div(problem.m, 128) * ceil_div(problem.n, width)
            return config if tiles >= 2 * target.compute_units else {}
    return {}


def _fitting(tiles: tuple[_Tiles, _Tiles], problem: LinearProblem, packed: bool) -> Iterator[Config]:
    """Plain weights cannot take the ring. Its tiles go to Triton's loop, which holds less."""
    for in_ring, listed in enumerate(tiles):
        for m, n, k, warps in listed:
            ring = in_ring and problem.layout == "aiter"
            k = min(256, leanest_block_k(problem.k, m, problem)) if in_ring and not ring else k
            config = {"block_m": m, "block_n": n, "block_k": k, "num_warps": warps, "num_stages": 2}
            config |= {"waves_per_eu": 2, "non_temporal": problem.m <= m, "lds_stages": 0}
            fault = functools.partial(tile_fault, (m, n, k), problem=problem, packed=packed)
            config["lds_stages"] = deepest_ring(config, fault) if ring else 0
            tallest = min(max(problem.m, 16), 256 if ring else 128 // row_weight(problem))
            if n > 128 and not (ring or precision_of(problem).quantizes or is_triton_3_6()):
                continue  # later Tritons spill as they upcast so many weights
            if m <= tallest and bool(config["lds_stages"]) == bool(ring) and not fault(config):
                yield config
