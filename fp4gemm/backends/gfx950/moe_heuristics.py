"""`two_stage`: what it takes, and its tiles for shapes with no row.

The rule was tuned by the simulator's clock, and has not been timed on an MI355X. `block_n`, `block_k`,
`num_warps` and `lds_stages` belong to the gate/up GEMM; the down GEMM has its own.
"""

from collections.abc import Callable
from typing import Any

from fp4gemm.activation import ACTIVATIONS
from fp4gemm.backends.common.gfx950_options import MOE_OPTIONS, STAGE_OPTIONS
from fp4gemm.backends.gfx950.kernels.specs import FUSED_SORT_TOKENS, busy_block_k, down_block_m
from fp4gemm.backends.gfx950.search import moe_candidates, moe_variations
from fp4gemm.backends.gfx950.tiles import (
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
_FUSED_SORT_TOP_K = 32  # every wave holds all the slots
# A fused combine's threads each hold a token's slots, and its code has every step of I.
_FUSED_COMBINE_TOP_K, _FUSED_COMBINE_INTER = 16, 1024


def _two_stage_limits(problem: MoeProblem, target: Target) -> str | None:
    if max(problem.n, problem.k) > _LARGEST_MOE_SIDE or problem.n * problem.k > _LARGEST_EXPERT_BYTES:
        return (
            f"I is {problem.n} and H is {problem.k}; the Triton kernels take up to {_LARGEST_MOE_SIDE}, "
            "and under 2 GiB for one expert"
        )
    return None


def _complete_two_stage(given: Config, problem: MoeProblem, target: Target) -> Config:
    """A tile holds an average expert with room to spare. A shared expert just takes more tiles."""
    tokens, slots = rows_bucket(problem.m), problem.expected_slots
    fitting = min(rows_bucket(ceil_div(3 * slots, 2 * problem.experts)), tokens, _tallest(problem, target))
    busy = given.get("busy_block_m", max(fitting, given.get("block_m", 16)))
    # Experts that outgrow the tallest tile gain nothing by a light one, which would read their weights again.
    light = given.get("block_m", min(busy, max(busy // 2, 32) if problem.load < 64 else 128))
    config = {
        "block_m": light,
        "busy_block_m": busy,
        "num_stages": 2,
        "waves_per_eu": 2,
        # It marks the light tiles' loads, which are a busy expert's too if there is only one size of tile.
        "non_temporal": light < min(busy, 128) or busy <= 32,
        "fp32_partials": False,
        **given,
    }
    tiles_a_unit = max(min(problem.experts, slots), slots // busy) / target.compute_units
    for fused_sort in (True, False) if _fusing_pays(problem, tiles_a_unit) else (False,):
        whole = {**config, "fused_sort": fused_sort, **given}
        whole = _complete_stage("", whole, problem, tiles_a_unit)
        whole = _complete_stage("down_", whole, problem, tiles_a_unit)
        if not _two_stage_rejects({**whole, "combine_tokens": 0}, problem, target):
            break
    # A config that says how down is to store its rows keeps them.
    stores_rows = any(option.startswith(("down_", "fp32_")) for option in given)
    if stores_rows or _combine_fault(whole, problem) or not _combining_pays(problem, target):
        return {"combine_tokens": 0, **whole}
    return {"combine_tokens": max(tokens, 64), **whole}


def _tallest(problem: MoeProblem, target: Target) -> int:
    """A tile in bands costs only what its rows do. It has a compute unit alone, so there must be plenty."""
    width = problem.activation.projections * problem.n
    plenty = problem.experts * ceil_div(width, 256) >= 2 * target.compute_units
    bands = plenty and problem.layout == "aiter" and row_weight(problem) == 1
    if problem.precision == "a8w4":
        return 64 if problem.load < 112 else 256 if bands else 128
    return 128 if bands or problem.precision == "a4w4" else 64 // row_weight(problem)


def _combining_pays(problem: MoeProblem, target: Target) -> bool:
    """Its H / 32 workgroups must fill the chip once. Each reads the whole intermediate, so keep it small."""
    fills = 0.75 * target.compute_units <= problem.k // 32 <= target.compute_units
    light = problem.m <= max(MOE_OPTIONS["combine_tokens"]) and problem.load <= 72
    return fills and light and not (problem.down_bias or problem.padded)


def _combine_fault(config: Config, problem: MoeProblem) -> str | None:
    if not (config["lds_stages"] and precision_of(problem).quantizes):
        return "combine_tokens needs lds_stages, and a4w4 or a8w4"
    if problem.top_k > _FUSED_COMBINE_TOP_K or problem.n > _FUSED_COMBINE_INTER:
        return (
            f"top_k is {problem.top_k} and I is {problem.n}; "
            f"combine_tokens takes up to {_FUSED_COMBINE_TOP_K} and {_FUSED_COMBINE_INTER}"
        )
    return None


def _fusing_pays(problem: MoeProblem, tiles_a_unit: float) -> bool:
    """A fused sort saves a launch, but rounds x in its loop, which must be short or else wait for HBM."""
    # Many of its programs should find a token. And rotating in its loop costs more than a launch.
    few = (
        problem.m <= FUSED_SORT_TOKENS
        and problem.experts * problem.sparsity <= 2 * FUSED_SORT_TOKENS * problem.top_k
    )
    hidden = problem.k <= 3072 or tiles_a_unit * problem.activation.projections * problem.n >= 128
    return few and hidden and not problem.rotation


def _complete_stage(stage: str, given: Config, problem: MoeProblem, tiles_a_unit: float) -> dict[str, Any]:
    n, k = (problem.k, problem.n) if stage else (problem.activation.projections * problem.n, problem.k)
    quantizes = precision_of(problem).quantizes
    x_bits = _busy_rows(stage, given, problem) * precision_of(problem).activation_bits  # for each value of K
    tall, short_k = x_bits >= 512, k <= 512
    # Where x is much of what a tile loads, it is made wide. Otherwise each unit wants two workgroups or more.
    # Over a short K a wide tile needs a second beside it on each unit. Steps of 128 leave room for that.
    rounds, halves = tiles_a_unit * ceil_div(n, 256), k == 384 and quantizes
    wide = tall and (halves and rounds >= 4 if short_k else rounds >= 0.5)
    wide &= problem.precision != "a4w4" or problem.load >= 96 or bool(stage)
    # The last workgroups leave HBM partly idle. Many narrow tiles with short rings make that brief.
    many = tiles_a_unit * ceil_div(n, 128) >= 2
    crowded = many and not given["fused_sort"]
    small = crowded and quantizes and given["busy_block_m"] <= 32 and not short_k
    width = 256 if wide else 128 if tall or (many and (stage or not small)) else 64
    config = dict(given)
    block_n = config.setdefault(stage + "block_n", width)
    config.setdefault(stage + "num_warps", max(2, block_n // 32))
    # Over a short K, it is a compute unit's other workgroups that keep loads in flight. Triton's loop has
    # shorter steps, which leave more room for those beside 16-bit rows, and pad K less.
    short_steps = short_k and (bool(stage and k % 256) or (tall and not quantizes))
    # A workgroup that has its compute unit to itself needs long steps to keep as much in flight.
    alone = tiles_a_unit * ceil_div(n, block_n) <= 1 and not (short_k or given["fused_sort"])
    loops = [(128, 3)] * (not stage and (x_bits == 2048 if tall else crowded and not quantizes))
    loops += [(512, 3)] * alone + [(128, 2)] * (wide and (short_k or (k <= 1024 and x_bits == 1024)))
    loops += [(128, 0)] * short_steps
    shallow = small or (tall and many and not wide)
    loops += [(256, 1)] if short_k else [(256, 2)] if shallow else [(256, 3), (256, 2)]
    for step, stages in loops:
        loop = config | {stage + "block_k": step, stage + "lds_stages": stages} | config
        if bool(loop[stage + "lds_stages"]) == bool(stages) and not _stage_fault(stage, loop, problem):
            return loop
    block_k = leanest_block_k(k, given["block_m"], problem)
    return config | {stage + "block_k": block_k, stage + "lds_stages": 0} | config


def _busy_rows(stage: str, config: Config, problem: MoeProblem) -> int:
    return down_block_m(problem, config["busy_block_m"], config) if stage else config["busy_block_m"]


def _stage_fault(stage: str, config: Config, problem: MoeProblem) -> str | None:
    own = {**config, **{option: config[stage + option] for option in STAGE_OPTIONS}}
    packed = precision_of(problem).quantizes and not (config["fused_sort"] and not stage)
    steps = own["block_k"], busy_block_k(problem, own["block_k"], own["lds_stages"])
    busy = _busy_rows(stage, config, problem)
    faults = (
        tile_fault((m, own["block_n"], k), own, problem, packed=packed)
        for m, k in zip((min(own["block_m"], busy), busy), steps, strict=True)
    )
    return next(filter(None, faults), None)


def _two_stage_rejects(config: Config, problem: MoeProblem, target: Target) -> str | None:
    if (busy := config["busy_block_m"]) < (light := config["block_m"]):
        return f"busy_block_m is {busy}, which is less than block_m, {light}"
    if config["fused_sort"] and (busy > FUSED_SORT_TOKENS or not config["lds_stages"]):
        return f"fused_sort needs lds_stages, and tiles of {FUSED_SORT_TOKENS} rows"
    if config["fused_sort"] and problem.top_k > _FUSED_SORT_TOP_K:
        return f"top_k is {problem.top_k}; fused_sort takes up to {_FUSED_SORT_TOP_K}"
    if config["combine_tokens"] and (fault := _combine_fault(config, problem)):
        return fault
    return _stage_fault("", config, problem) or _stage_fault("down_", config, problem)


def triton_moe_route(name: str, build: Callable[..., MoeLauncher]) -> Route:
    return Route(
        op="moe",
        name=name,
        build=build,
        supports=TRITON_SUPPORTS | ANY_MOE_OPERANDS | {"activation": ACTIVATIONS},
        options=MOE_OPTIONS,
        limits=_two_stage_limits,
        complete=_complete_two_stage,
        rejects=_two_stage_rejects,
        candidates=moe_candidates,
        variations=moe_variations,
    )
