"""`aiter_ck`: aiter's MoE sort and quantiser, and its CK or FlyDSL GEMMs."""

from collections.abc import Iterator

import torch

from fp4gemm.backends.gfx950.aiter.limits import AITER_PACKAGE, AITER_SUPPORTS, aiter_size_fault
from fp4gemm.backends.gfx950.builders import build_aiter_ck
from fp4gemm.backends.route import Config, Route
from fp4gemm.format.rounding import Rounding
from fp4gemm.problem import MoeProblem
from fp4gemm.target import Target

AITER_MOE_ROUNDING = Rounding(scale="even", ties="away")
_AITER_MOST_SLOTS = 32
# Each stage's kernels, with the block_m that they are built for. A CK tile is threads x M x N x K _ waves.
_CK_SMALL = "64x32x32x128_1x1"
# As stage 2, it reads LDS that its loads are still filling once it has more than one step of K.
_CK_SMALL_LONGEST_K = 256
_CK_WIDE = {block_m: f"256x{block_m}x128x128_1x4" for block_m in (32, 64, 128)}
_CK_STAGE1 = {_CK_SMALL: 32} | {tile: block_m for block_m, tile in _CK_WIDE.items()}
AITER_STAGE_KERNELS = {
    "stage1": _CK_STAGE1,
    "stage2": _CK_STAGE1
    | {"64x64x128x128_1x1": 64}
    | {
        f"flydsl_moe2_afp4_wfp4_bf16_t{block_m}x{width}x256_{mode}": block_m
        for block_m in (32, 64)
        for width in (128, 256)
        for mode in ("atomic", "reduce")
    },
}
# (stage1, stage2) as leaderboard entries paired them. The first for a block_m is its default.
_ENTRANTS_STAGES = {
    32: [(_CK_SMALL, _CK_SMALL), (_CK_WIDE[32], _CK_SMALL)],
    64: [(_CK_WIDE[64], _CK_WIDE[64]), (_CK_WIDE[64], "flydsl_moe2_afp4_wfp4_bf16_t64x256x256_reduce")],
    128: [(_CK_WIDE[128], _CK_WIDE[128])],
}


def _upgrade_aiter_ck(given: Config) -> Config:
    """Stored tables may name a stage that we have never executed. The wide one computes the same blocks."""
    return {**given, "stage2": _CK_WIDE[128]} if given.get("stage2") == "64x128x128x128_1x1" else given


def _stage_pairs(block_m: int, problem: MoeProblem) -> list[tuple[str, str]]:
    return [
        (stage1, _CK_WIDE[block_m] if _races(stage2, problem) else stage2)
        for stage1, stage2 in _ENTRANTS_STAGES[block_m]
    ]


def _races(stage2: str, problem: MoeProblem) -> bool:
    return stage2 == _CK_SMALL and problem.n > _CK_SMALL_LONGEST_K


def _aiter_ck_limits(problem: MoeProblem, target: Target) -> str | None:
    if problem.top_k > (most := min(problem.experts, _AITER_MOST_SLOTS)):
        return f"top_k is {problem.top_k}; with {problem.experts} experts this route takes at most {most}"
    bank, per_slot = problem.experts * problem.n * problem.k, 2 * max(problem.n, problem.k)
    return aiter_size_fault(problem, 256, max(bank, problem.m * problem.top_k * per_slot))


def _complete_aiter_ck(given: Config, problem: MoeProblem, target: Target) -> Config:
    """block_m is that of a named kernel, or else the smallest that holds an average expert's tokens."""
    load = problem.load
    implied = (kernels[given[stage]] for stage, kernels in AITER_STAGE_KERNELS.items() if stage in given)
    block_m = given.get("block_m") or next(implied, 32 if load <= 32 else 64 if load <= 64 else 128)
    stage1, stage2 = _stage_pairs(block_m, problem)[0]
    return {"block_m": block_m, "stage1": stage1, "stage2": stage2, "sorting": "opus", **given}


def _aiter_ck_rejects(config: Config, problem: MoeProblem, target: Target) -> str | None:
    for stage, kernels in AITER_STAGE_KERNELS.items():
        if (rows := kernels[config[stage]]) != config["block_m"]:
            return (
                f"{stage} {config[stage]} works on blocks of {rows} rows, and block_m is {config['block_m']}"
            )
    if _races(config["stage2"], problem):
        return (
            f"I is {problem.n}; above {_CK_SMALL_LONGEST_K}, stage2 {_CK_SMALL} reads LDS before its loads "
            f"have landed. Use {_CK_WIDE[32]}"
        )
    return None


def _aiter_ck_candidates(problem: MoeProblem, target: Target) -> Iterator[Config]:
    for sorting in ("opus", "classic"):
        for block_m in _ENTRANTS_STAGES:
            for stage1, stage2 in _stage_pairs(block_m, problem):
                yield {"block_m": block_m, "stage1": stage1, "stage2": stage2, "sorting": sorting}


AITER_CK = Route(
    op="moe",
    name="aiter_ck",
    build=build_aiter_ck,
    supports={
        **AITER_SUPPORTS,
        "rounding": (AITER_MOE_ROUNDING,),
        "topk_weights": (torch.dtype,),
        "topk_ids": (torch.dtype,),
    },
    needs=(AITER_PACKAGE,),
    limits=_aiter_ck_limits,
    options={
        "block_m": tuple(_CK_WIDE),
        "stage1": tuple(AITER_STAGE_KERNELS["stage1"]),
        "stage2": tuple(AITER_STAGE_KERNELS["stage2"]),
        "sorting": ("opus", "classic"),
    },
    upgrade=_upgrade_aiter_ck,
    complete=_complete_aiter_ck,
    rejects=_aiter_ck_rejects,
    candidates=_aiter_ck_candidates,
    opt_in=True,  # it sums with bf16 atomics
)
