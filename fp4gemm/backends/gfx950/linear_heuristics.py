"""`direct`, `split_k` and `two_pass`: what they take, and how a config's missing options are filled in."""

import functools
from collections.abc import Callable

from fp4gemm.backends.common.gfx950_options import TILE_OPTIONS
from fp4gemm.backends.gfx950.search import linear_candidates, linear_variations
from fp4gemm.backends.gfx950.shortlist import ranked_configs
from fp4gemm.backends.gfx950.tiles import (
    TRITON_SUPPORTS,
    deepest_ring,
    leanest_block_k,
    row_weight,
    rows_bucket,
    tile_fault,
)
from fp4gemm.backends.route import Config, Route
from fp4gemm.format.layouts import ceil_div
from fp4gemm.problem import ANY_BIAS, LinearLauncher, LinearProblem, precision_of
from fp4gemm.target import Target

_LARGEST_LINEAR_SIDE = 1 << 22  # offsets inside a tile of 256 rows have 32 bits
# (block_m, block_n), largest first, for activations quantised in the loop, beforehand, or never.
_LINEAR_TILES = {
    "fused": ((64, 128), (32, 128), (16, 128), (16, 64)),
    "packed": ((128, 256), (128, 128), (64, 128), (32, 128), (32, 64)),
    "unquantized": ((128, 256), (64, 128), (32, 128), (16, 128), (16, 64)),
}
# Beside a given tall or wide tile, only short steps on many warps fit.
_SHORT_STEPS: list[Config] = [{"block_k": 256, "num_warps": warps} for warps in (4, 8)]
# Where x is quantised in the loop, Triton's own pipeline is quicker over a K this short.
_LONGEST_K_WITHOUT_RING = 1024


def _activation_kind(route: str, problem: LinearProblem) -> str:
    return (
        ("packed" if route == "two_pass" else "fused") if precision_of(problem).quantizes else "unquantized"
    )


def _tile_count(problem: LinearProblem, block_m: int, block_n: int) -> int:
    return ceil_div(rows_bucket(problem.m), block_m) * ceil_div(problem.n, block_n)


def _fitting_tiles(route: str, problem: LinearProblem) -> list[tuple[int, int]]:
    tiles = _LINEAR_TILES[_activation_kind(route, problem)]
    tallest = min(max(rows_bucket(problem.m), tiles[-1][0]), 128 // row_weight(problem))
    return [tile for tile in tiles if tile[0] <= tallest]


def _complete_linear(route: str, given: Config, problem: LinearProblem, target: Target) -> Config:
    """The route's best config by the cost model. What is given gets a tile of the ring if one suits it."""
    ranked = [each.config for each in ranked_configs(problem, target) if each.route == route]
    if ranked and not given:
        return dict(ranked[0])
    plain = _complete_tile(route, {"lds_stages": 0, **given}, problem, target)
    packed = _activation_kind(route, problem) == "packed"
    short = problem.k <= _LONGEST_K_WITHOUT_RING * plain.get("splits", 1)
    # The ring's waves would each rotate x for themselves, which costs all that the ring gains.
    if given.get("lds_stages", packed or not (short or problem.rotation)):
        for shape in [*ranked, *_SHORT_STEPS] if packed else [_fused_shape(plain)]:
            sizes = {name: size for name, size in shape.items() if name != "non_temporal"}
            config = _complete_tile(route, {**sizes, "lds_stages": 0, **given}, problem, target)
            stages = deepest_ring(config, lambda each: _linear_rejects(route, each, problem, target))
            if stages and given.get("lds_stages", stages) <= stages:
                return {**config, "lds_stages": stages, **given}
    return plain


def _fused_shape(plain: Config) -> Config:
    """In the ring each wave quantises for itself, so there is one for each 32 weight rows and no more."""
    return {"block_k": 256, "num_warps": plain["block_n"] // 32}


def _complete_tile(route: str, given: Config, problem: LinearProblem, target: Target) -> Config:
    """The largest tile that leaves at most a quarter of the compute units idle. `split_k` fills them by K."""
    tiles, kind = _fitting_tiles(route, problem), _activation_kind(route, problem)
    busy = (tile for tile in tiles if 4 * _tile_count(problem, *tile) >= 3 * target.compute_units)
    block_m, block_n = tiles[0] if route == "split_k" else next(busy, tiles[-1])
    block_m, block_n = given.get("block_m", block_m), given.get("block_n", block_n)
    # A wave multiplies 32 columns. More waves than that repeat each other's MFMAs, but share the quantising.
    fewest_warps = 8 if block_m * block_n * row_weight(problem) > 128 * 128 else 4 if kind == "fused" else 2
    config = {
        "block_m": block_m,
        "block_n": block_n,
        "block_k": leanest_block_k(problem.k, block_m, problem),
        "num_warps": max(fewest_warps, block_n // 32),
        "num_stages": 2,
        "waves_per_eu": 2,
        # Weights that only one tile reads should not push the activations out of the cache.
        "non_temporal": rows_bucket(problem.m) <= block_m,
        **given,
    }
    if route == "split_k":
        wanted = ceil_div(2 * target.compute_units, _tile_count(problem, block_m, block_n))
        config.setdefault("splits", max(2, min(wanted, ceil_div(problem.k, config["block_k"]), 16)))
    return config


def _linear_limits(problem: LinearProblem, target: Target) -> str | None:
    if max(problem.n, problem.k) > _LARGEST_LINEAR_SIDE:
        return f"N is {problem.n} and K is {problem.k}; the Triton kernels take up to {_LARGEST_LINEAR_SIDE}"
    return None


def _linear_rejects(route: str, config: Config, problem: LinearProblem, target: Target) -> str | None:
    tile = config["block_m"], config["block_n"], config["block_k"]
    return tile_fault(tile, config, problem, packed=_activation_kind(route, problem) == "packed")


def triton_linear_route(name: str, build: Callable[..., LinearLauncher], **more_options: range) -> Route:
    return Route(
        op="linear",
        name=name,
        build=build,
        supports=TRITON_SUPPORTS | ANY_BIAS,
        options={**TILE_OPTIONS, **more_options},
        limits=_linear_limits,
        complete=functools.partial(_complete_linear, name),
        rejects=functools.partial(_linear_rejects, name),
        candidates=functools.partial(linear_candidates, name),
        variations=functools.partial(linear_variations, name),
    )
