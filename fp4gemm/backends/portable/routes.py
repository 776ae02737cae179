"""The routes of a GPU with none of its own. They are tuned on an H100, and have run on no other GPU."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fp4gemm.activation import ACTIVATIONS
from fp4gemm.backends.common import gfx950_options
from fp4gemm.backends.portable.builders import (
    build_blas,
    build_fused,
    build_two_pass,
    build_two_stage,
    linear_backward,
    moe_backward,
)
from fp4gemm.backends.portable.chips import USUAL_COMPUTE_UNITS
from fp4gemm.backends.portable.heuristics import (
    complete_linear,
    complete_moe,
    linear_rule,
    linear_sum_order,
    moe_sum_order,
)
from fp4gemm.backends.portable.search import linear_candidates, moe_candidates, tile_variations
from fp4gemm.backends.portable.tiles import DOWN_OPTIONS, LINEAR_OPTIONS, TILE_OPTIONS
from fp4gemm.backends.route import Backend, Gradients, Route
from fp4gemm.format.rotation import ROTATIONS
from fp4gemm.problem import (
    ANY_BIAS,
    ANY_DTYPE_AND_ROUNDING,
    ANY_MOE_OPERANDS,
    LinearLauncher,
    Problem,
)
from fp4gemm.target import Target

_SUPPORTS = {
    "precision": ("a4w4", "a8w4", "a16w4"),
    "layout": ("plain", "aiter"),
    "rotation": ROTATIONS,
    **ANY_DTYPE_AND_ROUNDING,
}
_ANY_BLOCK_M = {"block_m": gfx950_options.TILE_OPTIONS["block_m"]}
_SPLITS = {"splits": range(1, 65)}
_LARGEST_SIDE = 1 << 22  # offsets along a row have 32 bits in every layout


def _side_limits(problem: Problem, target: Target) -> str | None:
    if max(problem.n, problem.k) > _LARGEST_SIDE:
        return f"N is {problem.n} and K is {problem.k}; the portable kernels take up to {_LARGEST_SIDE}"
    return None


def _gemm_route(
    name: str, build: Callable[..., LinearLauncher], options: Mapping[str, Sequence[Any]]
) -> Route:
    return Route(
        op="linear",
        name=name,
        form="portable",
        build=build,
        supports=_SUPPORTS | ANY_BIAS,
        limits=_side_limits,
        # A gfx950 config runs here too, without the options that these kernels do not have.
        options={**gfx950_options.TILE_OPTIONS, **LINEAR_OPTIONS, **_ANY_BLOCK_M, **options},
        complete=functools.partial(complete_linear, name),
        candidates=functools.partial(linear_candidates, name),
        variations=tile_variations,
    )


# One kernel, which rounds x in its K loop and decodes the weights in registers.
DIRECT = _gemm_route("direct", build_fused, {})
# The same kernel over slices of K, then a sum in a fixed order.
SPLIT_K = _gemm_route("split_k", build_fused, _SPLITS)
# A launch that rounds x once, then that kernel.
TWO_PASS = replace(_gemm_route("two_pass", build_two_pass, _SPLITS), sum_order=linear_sum_order)
# Slabs of the weight are decoded to bf16 for the vendor's GEMM.
BLAS = Route(
    op="linear",
    name="blas",
    form="portable",
    build=build_blas,
    supports=_SUPPORTS | ANY_BIAS,
    limits=_side_limits,
    options={"slab_mb": range(1, 1025)},
    complete=lambda given, problem, target: {"slab_mb": 128, **given},
    candidates=lambda problem, target: [{"slab_mb": size} for size in (32, 64, 128, 256) if problem.m >= 128],
)
TWO_STAGE = Route(
    op="moe",
    name="two_stage",
    form="portable",
    build=build_two_stage,
    supports=_SUPPORTS | ANY_MOE_OPERANDS | {"activation": ACTIVATIONS},
    limits=_side_limits,
    options={**gfx950_options.MOE_OPTIONS, **TILE_OPTIONS, **DOWN_OPTIONS},
    complete=complete_moe,
    sum_order=moe_sum_order,
    candidates=moe_candidates,
    variations=tile_variations,
)

PORTABLE = Backend(
    routes=(DIRECT, SPLIT_K, TWO_PASS, BLAS, TWO_STAGE),
    rules={"linear": linear_rule, "moe": lambda problem, target: ("two_stage",)},
    compute_units=USUAL_COMPUTE_UNITS,
    gradients=Gradients(linear_backward, moe_backward),
)
