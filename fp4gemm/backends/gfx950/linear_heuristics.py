"""`direct`, `split_k` and `two_pass`: what they take, and their tiles for shapes with no row.

The rules were tuned by the simulator's clock. None of them has been timed on an MI355X.
"""

import functools
import itertools
from collections.abc import Callable, Iterator

from fp4gemm.backends.common.gfx950_options import TILE_OPTIONS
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
# The ring's tiles for quantised activations, as (block_m, block_n, block_k, num_warps), largest first.
_PACKED_RING_TILES = (
    (256, 256, 256, 8),
    (128, 256, 256, 8),
    (128, 128, 512, 8),
    (128, 128, 256, 4),
    (64, 128, 512, 4),
    (64, 64, 512, 4),
    (32, 128, 512, 4),
    (32, 64, 1024, 4),
    (32, 32, 1024, 2),
)
# Where x is quantised in the loop, Triton's own pipeline is quicker over a K this short.
_LONGEST_K_WITHOUT_RING = 1024


def _activation_kind(route: str, problem: LinearProblem) -> str:
    return (
        ("packed" if route == "two_pass" else "fused") if precision_of(problem).quantizes else "unquantized"
    )


def tile_count(problem: LinearProblem, block_m: int, block_n: int) -> int:
    return ceil_div(rows_bucket(problem.m), block_m) * ceil_div(problem.n, block_n)


def _fitting_tiles(route: str, problem: LinearProblem) -> list[tuple[int, int]]:
    tiles = _LINEAR_TILES[_activation_kind(route, problem)]
    tallest = min(max(rows_bucket(problem.m), tiles[-1][0]), 128 // row_weight(problem))
    return [tile for tile in tiles if tile[0] <= tallest]


def _complete_linear(route: str, given: Config, problem: LinearProblem, target: Target) -> Config:
    """The ring's best tile if that suits what is given, and otherwise one for Triton's own loop."""
    plain = _complete_tile(route, {"lds_stages": 0, **given}, problem, target)
    packed = _activation_kind(route, problem) == "packed"
    short = problem.k <= _LONGEST_K_WITHOUT_RING * plain.get("splits", 1)
    # The ring's waves would each rotate x for themselves, which costs all that the ring gains.
    if given.get("lds_stages", packed or not (short or problem.rotation)):
        for shape in _packed_shapes(problem, target) if packed else [_fused_shape(plain)]:
            config = _complete_tile(route, {**shape, "lds_stages": 0, **given}, problem, target)
            stages = deepest_ring(config, lambda each: _linear_rejects(route, each, problem, target))
            if stages and given.get("lds_stages", stages) <= stages:
                return {**config, "lds_stages": stages, **given}
    return plain


def _packed_shapes(problem: LinearProblem, target: Target) -> list[Config]:
    """Best first, by the rows of x and w that the busiest compute unit loads, and a little by its MFMAs."""
    # One tile serves every M from the power of two below, and the power of two itself is the commonest.
    heights = [rows_bucket(problem.m) * eighths // 8 for eighths in (5, 6, 8, 8)]

    def cost(tile: tuple[int, ...]) -> int:
        m, n = tile[:2]
        tiles = (ceil_div(height, m) * ceil_div(problem.n, n) for height in heights)
        return sum(ceil_div(count, target.compute_units) for count in tiles) * (m + n + m * n // 2048)

    bits = precision_of(problem).activation_bits
    return [
        {"block_m": m, "block_n": n, "block_k": max(256, k * 4 // bits), "num_warps": warps}
        for m, n, k, warps in sorted(_PACKED_RING_TILES, key=cost)
    ]


def _fused_shape(plain: Config) -> Config:
    """In the ring each wave quantises for itself, so there is one for each 32 weight rows and no more."""
    return {"block_k": 256, "num_warps": plain["block_n"] // 32}


def _complete_tile(route: str, given: Config, problem: LinearProblem, target: Target) -> Config:
    """The largest tile that leaves at most a quarter of the compute units idle. `split_k` fills them by K."""
    tiles, kind = _fitting_tiles(route, problem), _activation_kind(route, problem)
    busy = (tile for tile in tiles if 4 * tile_count(problem, *tile) >= 3 * target.compute_units)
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
        wanted = ceil_div(2 * target.compute_units, tile_count(problem, block_m, block_n))
        config.setdefault("splits", max(2, min(wanted, ceil_div(problem.k, config["block_k"]), 16)))
    return config


def _linear_limits(problem: LinearProblem, target: Target) -> str | None:
    if max(problem.n, problem.k) > _LARGEST_LINEAR_SIDE:
        return f"N is {problem.n} and K is {problem.k}; the Triton kernels take up to {_LARGEST_LINEAR_SIDE}"
    return None


def _linear_rejects(route: str, config: Config, problem: LinearProblem, target: Target) -> str | None:
    tile = config["block_m"], config["block_n"], config["block_k"]
    return tile_fault(tile, config, problem, packed=_activation_kind(route, problem) == "packed")


def _linear_candidates(route: str, problem: LinearProblem, target: Target) -> Iterator[Config]:
    if route == "two_pass" and not (precision_of(problem).quantizes or problem.rotation):
        return  # the same kernel as direct
    yield {}
    tiles = _fitting_tiles(route, problem)
    if route == "split_k":
        if tile_count(problem, *tiles[0]) < target.compute_units:
            for (block_m, block_n), splits in itertools.product(tiles, (2, 4, 7, 14, 28)):
                if splits * 256 <= problem.k:
                    yield {"block_m": block_m, "block_n": block_n, "splits": splits}
        return
    if _activation_kind(route, problem) == "packed":
        for shape in _packed_shapes(problem, target)[:5]:
            yield from ({**shape, "lds_stages": stages} for stages in (2, 3))
        return
    tiles += [(16, 256), (16, 32), (8, 128)] if problem.m <= 256 else []
    for (block_m, block_n), block_k, stages in itertools.product(tiles, (256, 512), (0, 3)):
        yield {"block_m": block_m, "block_n": block_n, "block_k": block_k, "lds_stages": stages}
    yield from ({"non_temporal": False}, {"non_temporal": True}, {"block_k": 1024}, {"num_stages": 3})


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
        candidates=functools.partial(_linear_candidates, name),
    )
