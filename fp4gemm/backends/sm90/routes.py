"""The sm_90 routes: their options, and what each declines."""

import functools

import torch

from fp4gemm.activation import ACTIVATIONS
from fp4gemm.backends.route import Backend, Config, Route
from fp4gemm.backends.sm90.builders import (
    build_direct,
    build_one_pass,
    build_per_slot,
    build_split_k,
    build_two_pass,
    build_two_stage,
    compile_route,
)
from fp4gemm.backends.sm90.geometry.dense import (
    DensePipeline,
    FusedPipeline,
    InPlacePipeline,
    direct_fault,
)
from fp4gemm.backends.sm90.geometry.moe import two_stage_fault
from fp4gemm.backends.sm90.geometry.per_slot import per_slot_fault
from fp4gemm.backends.sm90.geometry.pipeline import MOST_STAGES, WGMMA_WIDTHS
from fp4gemm.backends.sm90.layout import HOPPER
from fp4gemm.backends.sm90.linear_heuristics import (
    complete_direct,
    complete_one_pass,
    complete_split_k,
    complete_two_pass,
    linear_rule,
    two_pass_sum_order,
)
from fp4gemm.backends.sm90.moe_heuristics import (
    MOST_SLABS,
    SHORT_CHUNKS,
    complete_two_stage,
    moe_rule,
    two_stage_sum_order,
)
from fp4gemm.backends.sm90.per_slot_heuristics import complete_per_slot
from fp4gemm.backends.sm90.search import (
    direct_candidates,
    direct_variations,
    one_pass_variations,
    per_slot_candidates,
    per_slot_variations,
    split_k_variations,
    two_pass_variations,
    two_stage_candidates,
    two_stage_variations,
)
from fp4gemm.backends.sm90.tilings import one_pass_tilings, split_k_tilings, two_pass_tilings
from fp4gemm.format.rotation import ROTATIONS
from fp4gemm.problem import (
    ANY_BIAS,
    ANY_DTYPE_AND_ROUNDING,
    ANY_MOE_OPERANDS,
    CHUNK_TOKENS,
    LinearProblem,
    MoeProblem,
    Problem,
)
from fp4gemm.target import Target

LONGEST_TOKEN = 1 << 17  # a block holds a whole token in registers
LONGEST_SPLIT_K = 1 << 16
_SUPPORTS = {
    "precision": ("a4w4", "a8w4", "a16w4"),
    "layout": ("hopper",),
    "rotation": ROTATIONS,
    **ANY_DTYPE_AND_ROUNDING,
}
_FLAG = (False, True)
_BLOCK_N = (64, 128, 192, 256)
_BLOCK_OPTIONS = {
    "block_n": _BLOCK_N,
    "steps": range(1, 9),
    "resident": range(1, 5),
    "evict": _FLAG,
    "ahead": _FLAG,
}

_DIRECT_OPTIONS = {
    "block_m": (8, 16, 32),
    "block_n": (16, 32, 64, 128),
    "warps_k": range(1, 17),
    "steps": range(1, 9),
    "evict": _FLAG,
}
_DENSE_WGMMA_OPTIONS = {
    **_BLOCK_OPTIONS,
    "stages": range(1, MOST_STAGES + 1),
    "groups_k": range(1, 5),
    "splits": range(1, 9),
    "pace": range(10_001),
}
_SPLIT_K_OPTIONS = {"block_m": (1, 2, 4, 8, 16, 32, 48, 64), **_DENSE_WGMMA_OPTIONS, "fp8": _FLAG}
_ONE_PASS_OPTIONS = {
    "block_m": InPlacePipeline.widths,
    **_DENSE_WGMMA_OPTIONS,
    "batch": (1, 2),
    "narrow": _FLAG,
}
_TWO_PASS_OPTIONS = {
    "block_m": DensePipeline.widths,
    **_DENSE_WGMMA_OPTIONS,
    "batch": (1, 2),
    "fp8": _FLAG,
    "staging_threads": (128, 256, 512, 1024),
    "share_sm": _FLAG,
}
_TWO_STAGE_OPTIONS = {
    "block_m": WGMMA_WIDTHS,
    **{
        f"{stage}_{name}": _BLOCK_OPTIONS[name]
        for stage in ("up", "down")
        for name in ("block_n", "steps", "evict", "ahead")
    },
    "up_groups_k": range(1, 5),
    "up_resident": range(1, 5),
    "chunk": (*SHORT_CHUNKS, *range(256, CHUNK_TOKENS + 1, 256)),
    "fp8": _FLAG,
    "down": ("sums", "rows"),
    # Of "sums".
    "down_teams": range(1, 5),
    "down_turns": range(1, 9),
    "down_pace": range(10_001),
    "shared_sums": _FLAG,
    "joint_sums": _FLAG,
    "overlap": _FLAG,
    "prepare_sms": range(1, 17),
    "late_percent": range(26),
    # Of "rows".
    "down_slabs": range(1, MOST_SLABS + 1),
    "fp32_partials": _FLAG,
}
# Stored tables name these. No other value of them wins anywhere.
_RETIRED_OPTIONS = {"sort_threads", "prefetch_kb", "down_resident"}
_PER_SLOT_OPTIONS = {
    **{
        f"{stage}_{name}": _DENSE_WGMMA_OPTIONS[name]
        for stage in ("up", "down")
        for name in ("block_n", "groups_k", "splits")
    },
    "fp8": _FLAG,
}


def _upgrade_two_stage(given: Config) -> Config:
    dropped = _RETIRED_OPTIONS
    if type(turns := given.get("down_turns")) is int and turns == 0:
        # That named the rows kernel, which then had more shared memory for its K loop.
        given, dropped = {**given, "down": "rows"}, dropped | {"down_turns", "down_steps", "down_ahead"}
    return {name: value for name, value in given.items() if name not in dropped}


def _token_limits(problem: Problem, target: Target) -> str | None:
    longest = max(problem.k, problem.n) if isinstance(problem, MoeProblem) else problem.k
    if longest > LONGEST_TOKEN:
        return f"it prepares rows of at most {LONGEST_TOKEN} values, and these have {longest}"
    return None


def _split_k_limits(problem: LinearProblem, target: Target) -> str | None:
    if problem.k > LONGEST_SPLIT_K:
        return f"it holds x in shared memory, for K up to {LONGEST_SPLIT_K}, and K is {problem.k}"
    return None


def _per_slot_limits(problem: MoeProblem, target: Target) -> str | None:
    fault = per_slot_fault(problem, complete_per_slot({}, problem, target))
    return fault and f"it holds a token's slots in shared memory, and {fault}"


def _rejects_direct(config: Config, problem: LinearProblem, target: Target) -> str | None:
    return direct_fault(config)


def _rejects_two_pass(config: Config, problem: LinearProblem, target: Target) -> str | None:
    return DensePipeline.of(problem, problem.k, config).fault()


def _rejects_one_pass(config: Config, problem: LinearProblem, target: Target) -> str | None:
    return InPlacePipeline.of(problem, problem.k, config).fault()


def _rejects_split_k(config: Config, problem: LinearProblem, target: Target) -> str | None:
    return FusedPipeline.of(problem, problem.k, config).fault()


def _rejects_two_stage(config: Config, problem: MoeProblem, target: Target) -> str | None:
    return two_stage_fault(problem, config)


DIRECT = Route(
    op="linear",
    name="direct",
    build=build_direct,
    supports=_SUPPORTS | ANY_BIAS,
    options=_DIRECT_OPTIONS,
    complete=complete_direct,
    rejects=_rejects_direct,
    candidates=direct_candidates,
    variations=direct_variations,
    precompile=functools.partial(compile_route, "direct"),
)
SPLIT_K = Route(
    op="linear",
    name="split_k",
    build=build_split_k,
    supports=_SUPPORTS | ANY_BIAS,
    limits=_split_k_limits,
    options=_SPLIT_K_OPTIONS,
    complete=complete_split_k,
    rejects=_rejects_split_k,
    candidates=split_k_tilings,
    variations=split_k_variations,
    precompile=functools.partial(compile_route, "split_k"),
)
ONE_PASS = Route(
    op="linear",
    name="one_pass",
    build=build_one_pass,
    supports=_SUPPORTS
    | ANY_BIAS
    | {"precision": ("a16w4",), "dtype": (torch.bfloat16,), "rotation": (None,)},
    options=_ONE_PASS_OPTIONS,
    complete=complete_one_pass,
    rejects=_rejects_one_pass,
    candidates=one_pass_tilings,
    variations=one_pass_variations,
    precompile=functools.partial(compile_route, "one_pass"),
)
TWO_PASS = Route(
    op="linear",
    name="two_pass",
    build=build_two_pass,
    supports=_SUPPORTS | ANY_BIAS,
    limits=_token_limits,
    options=_TWO_PASS_OPTIONS,
    complete=complete_two_pass,
    sum_order=two_pass_sum_order,
    rejects=_rejects_two_pass,
    candidates=two_pass_tilings,
    variations=two_pass_variations,
    precompile=functools.partial(compile_route, "two_pass"),
)
TWO_STAGE = Route(
    op="moe",
    name="two_stage",
    build=build_two_stage,
    supports=_SUPPORTS | ANY_MOE_OPERANDS | {"activation": ACTIVATIONS},
    limits=_token_limits,
    options=_TWO_STAGE_OPTIONS,
    upgrade=_upgrade_two_stage,
    complete=complete_two_stage,
    sum_order=two_stage_sum_order,
    rejects=_rejects_two_stage,
    candidates=two_stage_candidates,
    variations=two_stage_variations,
    precompile=functools.partial(compile_route, "two_stage"),
)
PER_SLOT = Route(
    op="moe",
    name="per_slot",
    build=build_per_slot,
    supports=TWO_STAGE.supports,
    limits=_per_slot_limits,
    options=_PER_SLOT_OPTIONS,
    complete=complete_per_slot,
    rejects=lambda config, problem, target: per_slot_fault(problem, config),
    variations=per_slot_variations,
    candidates=per_slot_candidates,
    precompile=functools.partial(compile_route, "per_slot"),
)

SM90 = Backend(
    routes=(DIRECT, SPLIT_K, ONE_PASS, TWO_PASS, TWO_STAGE, PER_SLOT),
    rules={"linear": linear_rule, "moe": moe_rule},
    layout=HOPPER,
    compute_units=132,
)
