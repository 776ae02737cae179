"""`two_stage`: what it takes, and its tiles for shapes with no row.

The rule was tuned by the simulator's clock, and has not been timed on an MI355X. `block_n`, `block_k`,
`num_warps` and `lds_stages` belong to the gate/up GEMM; the down GEMM has its own.
"""

import itertools
from collections.abc import Callable, Iterator

from fp4gemm.activation import GeGLU, ReLU2, SwiGLU
from fp4gemm.backends.gfx950.kernels.specs import busy_block_k
from fp4gemm.backends.gfx950.tiles import (
    TILE_OPTIONS,
    TRITON_SUPPORTS,
    leanest_block_k,
    row_weight,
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
_STAGE_OPTIONS = ("block_n", "block_k", "num_warps", "lds_stages")


def _two_stage_limits(problem: MoeProblem, target: Target) -> str | None:
    if max(problem.n, problem.k) > _LARGEST_MOE_SIDE or problem.n * problem.k > _LARGEST_EXPERT_BYTES:
        return (
            f"I is {problem.n} and H is {problem.k}; the Triton kernels take up to {_LARGEST_MOE_SIDE}, "
            "and under 2 GiB for one expert"
        )
    return None


def _complete_two_stage(given: Config, problem: MoeProblem, target: Target) -> Config:
    """A light tile holds an average expert with room to spare. Only crowded experts get a busy size."""
    tokens = rows_bucket(problem.m)
    load = rows_bucket(ceil_div(3 * tokens * problem.top_k, 2 * problem.experts))
    tallest = {4: 128, 8: 64, 16: 64}[precision_of(problem).activation_bits] // row_weight(problem)
    busy = given.get("busy_block_m", max(min(load, tokens, tallest), given.get("block_m", 16)))
    light = given.get("block_m", min(busy, 32))
    config = {
        "block_m": light,
        "busy_block_m": busy,
        "num_stages": 2,
        "waves_per_eu": 2,
        # It marks the light tiles' loads, which are a busy expert's too if there is only one size of tile.
        "non_temporal": light < busy or tokens <= light,
        "fp32_partials": False,
        **given,
    }
    tiles = max(min(problem.experts, tokens * problem.top_k), tokens * problem.top_k // busy)
    for stage, n, k in (
        ("", problem.activation.projections * problem.n, problem.k),
        ("down_", problem.k, problem.n),
    ):
        # The widest tile that gives each compute unit two workgroups. Wide ones pay only with many rows.
        widths = (256, 128) if busy > 64 and k > 1024 else (128,)
        filling = (width for width in widths if tiles * ceil_div(n, width) >= 2 * target.compute_units)
        block_n = config.setdefault(stage + "block_n", next(filling, 64 if busy <= 32 else 128))
        config.setdefault(stage + "num_warps", max(2, block_n // 32))
        ring = {stage + "block_k": 256, stage + "lds_stages": 2, **config}
        if ring[stage + "lds_stages"] and not _stage_fault(stage, ring, problem):
            config = ring
        config.setdefault(stage + "block_k", leanest_block_k(k, light, problem))
        config.setdefault(stage + "lds_stages", 0)
    return config


def _stage_fault(stage: str, config: Config, problem: MoeProblem) -> str | None:
    own = {**config, **{option: config[stage + option] for option in _STAGE_OPTIONS}}
    steps = own["block_k"], busy_block_k(problem, own["block_k"], own["lds_stages"])
    faults = (
        tile_fault((m, own["block_n"], k), own, problem, packed=precision_of(problem).quantizes)
        for m, k in zip((own["block_m"], own["busy_block_m"]), steps, strict=True)
    )
    return next(filter(None, faults), None)


def _two_stage_rejects(config: Config, problem: MoeProblem, target: Target) -> str | None:
    if (busy := config["busy_block_m"]) < (light := config["block_m"]):
        return f"busy_block_m is {busy}, which is less than block_m, {light}"
    return _stage_fault("", config, problem) or _stage_fault("down_", config, problem)


def _two_stage_candidates(problem: MoeProblem, target: Target) -> Iterator[Config]:
    yield {}
    heights = [rows for rows in (16, 32, 64, 128) if rows <= rows_bucket(problem.m)]
    for light, busy in itertools.combinations_with_replacement(heights, 2):
        yield {"block_m": light, "busy_block_m": busy}
    for option, values in (
        ("block_n", (64, 128, 256)),
        ("down_block_n", (128, 256)),
        ("block_k", (256, 512)),
        ("lds_stages", (0, 3)),
        ("down_lds_stages", (0, 1, 3)),
        ("non_temporal", (False,)),
    ):
        yield from ({option: value} for value in values)


def triton_moe_route(name: str, build: Callable[..., MoeLauncher]) -> Route:
    return Route(
        op="moe",
        name=name,
        build=build,
        supports=TRITON_SUPPORTS | ANY_MOE_OPERANDS | {"activation": (SwiGLU, GeGLU, ReLU2)},
        options={
            **TILE_OPTIONS,
            "block_m": (16, 32, 64, 128),
            "busy_block_m": (16, 32, 64, 128, 256),
            "block_n": (64, 128, 256),  # gate and up rows together
            **{f"down_{option}": TILE_OPTIONS[option] for option in _STAGE_OPTIONS},
            "fp32_partials": (False, True),
        },
        limits=_two_stage_limits,
        complete=_complete_two_stage,
        rejects=_two_stage_rejects,
        candidates=_two_stage_candidates,
    )
