"""The routes that call aiter. aiter checks almost nothing, so they decline whatever it could get wrong."""

from collections.abc import Iterator

import torch

from fp4gemm.format.layouts import ceil_div
from fp4gemm.format.rounding import Rounding
from fp4gemm.problem import PLAIN_SWIGLU, LinearProblem, MoeProblem, Problem
from fp4gemm.routing.route import Config, Route
from fp4gemm.target import Target

_AITER_LARGEST_BYTES = 2**31 - 1  # what a signed 32-bit offset reaches


def _aiter_declines(problem: Problem, target: Target, n_step: int, largest_bytes: int) -> str | None:
    """What neither the ASM GEMM nor the MoE stages can do."""
    n_name, k_name = ("N", "K") if problem.op == "linear" else ("I", "H")
    if problem.precision != "a4w4":
        return f"precision is {problem.precision}; aiter's kernels are a4w4 only"
    if problem.dtype != torch.bfloat16:
        return f"x has dtype {problem.dtype}; aiter's kernels write bfloat16 only"
    if problem.layout != "aiter":
        return f"the weight's layout is {problem.layout!r}; aiter needs its own, from prepare() or from_aiter"
    if problem.k % 256:
        return f"{k_name} is {problem.k}; aiter's kernels need a multiple of 256"
    if problem.n % n_step:
        return f"{n_name} is {problem.n}; aiter's kernels need a multiple of {n_step}"
    if largest_bytes > _AITER_LARGEST_BYTES:
        return f"an operand has {largest_bytes} bytes; aiter is given none of 2 GiB or more"
    return target.aiter_missing


# For each height of tile, the widest one. Widths go in steps of 128.
_ASM_WIDEST = {32: 1024, 64: 1024, 96: 640, 128: 512, 160: 384, 192: 256, 224: 256, 256: 256}
ASM_TILES = {f"{m}x{n}": (m, n) for m, widest in _ASM_WIDEST.items() for n in range(128, widest + 1, 128)}
# These do not bound their stores by N: the spare columns of a partial tile would overwrite the next row.
ASM_WHOLE_TILES = ("128x512", "192x256", "224x256", "256x256")


def _hip_asm_declines(problem: LinearProblem, target: Target) -> str | None:
    if problem.bias is not None:
        return "a bias is given; aiter's ASM GEMM would ignore it"
    m, n, k = problem.m, problem.n, problem.k
    return _aiter_declines(problem, target, 32, max(m * k // 2, n * k // 2, 2 * m * n))


def _hip_asm_rejects(config: Config, problem: LinearProblem, target: Target) -> str | None:
    tile = config["tile"]
    if tile in ASM_WHOLE_TILES and problem.n % (width := ASM_TILES[tile][1]):
        return f"N is {problem.n}; tile {tile} needs a multiple of {width}"
    # It steps its buffer bounds twice before it looks at K. With few rows they wrap, and it reads far out.
    if tile == "256x256" and problem.k < 512:
        return f"K is {problem.k}; tile 256x256 needs at least 512"
    return None


def _ranked_asm_tiles(problem: LinearProblem, target: Target) -> list[Config]:
    """Best first, by the rows of x and w that the busiest compute unit loads. See docs/aiter.md."""

    def rows_loaded(config: Config) -> int:
        height, width = ASM_TILES[config["tile"]]
        groups = ceil_div(problem.m, height) * ceil_div(problem.n, width)
        return ceil_div(groups, target.compute_units) * (height + width)

    configs: list[Config] = [{"tile": tile} for tile in ASM_TILES]
    return sorted((c for c in configs if not _hip_asm_rejects(c, problem, target)), key=rows_loaded)


HIP_ASM = Route(
    "linear",
    "hip_asm",
    "aiter",
    options={"tile": tuple(ASM_TILES)},
    declines=_hip_asm_declines,
    complete=lambda given, problem, target: given or _ranked_asm_tiles(problem, target)[0],
    rejects=_hip_asm_rejects,
    candidates=lambda problem, target: _ranked_asm_tiles(problem, target)[:8],
)

AITER_MOE_ROUNDING = Rounding(scale="even", ties="away")
_AITER_MOST_SLOTS = 32
# Each stage's kernels, with the block_m that they are built for. A CK tile is threads x M x N x K _ waves.
_CK_SMALL = "64x32x32x128_1x1"
_CK_WIDE = {block_m: f"256x{block_m}x128x128_1x4" for block_m in (32, 64, 128)}
_CK_STAGE1 = {_CK_SMALL: 32} | {tile: block_m for block_m, tile in _CK_WIDE.items()}
AITER_STAGE_KERNELS = {
    "stage1": _CK_STAGE1,
    "stage2": _CK_STAGE1
    | {f"64x{block_m}x128x128_1x1": block_m for block_m in (64, 128)}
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


def _aiter_ck_declines(problem: MoeProblem, target: Target) -> str | None:
    if problem.rounding != AITER_MOE_ROUNDING:
        return f"rounding is {problem.rounding}; aiter's MoE quantiser has only {AITER_MOE_ROUNDING}"
    if problem.activation != PLAIN_SWIGLU:
        return f"activation is {problem.activation}; aiter's CK stages have only the plain SwiGLU"
    for name in ("gate_up_bias", "down_bias", "expert_map"):
        if getattr(problem, name) is not None:
            return f"{name} is given; aiter's CK stages do not take it"
    if problem.top_k > (most := min(problem.experts, _AITER_MOST_SLOTS)):
        return f"top_k is {problem.top_k}; with {problem.experts} experts this route takes at most {most}"
    bank, per_slot = problem.experts * problem.n * problem.k, 2 * max(problem.n, problem.k)
    return _aiter_declines(problem, target, 256, max(bank, problem.m * problem.top_k * per_slot))


def _complete_aiter_ck(given: Config, problem: MoeProblem, target: Target) -> Config:
    """block_m is that of a named kernel, or else the smallest that holds an average expert's tokens."""
    load = problem.m * problem.top_k / problem.experts
    implied = (kernels[given[stage]] for stage, kernels in AITER_STAGE_KERNELS.items() if stage in given)
    block_m = given.get("block_m") or next(implied, 32 if load <= 32 else 64 if load <= 64 else 128)
    stage1, stage2 = _ENTRANTS_STAGES[block_m][0]
    return {"block_m": block_m, "stage1": stage1, "stage2": stage2, "sorting": "opus", **given}


def _aiter_ck_rejects(config: Config, problem: MoeProblem, target: Target) -> str | None:
    for stage, kernels in AITER_STAGE_KERNELS.items():
        if (rows := kernels[config[stage]]) != config["block_m"]:
            return (
                f"{stage} {config[stage]} works on blocks of {rows} rows, and block_m is {config['block_m']}"
            )
    return None


def _aiter_ck_candidates(problem: MoeProblem, target: Target) -> Iterator[Config]:
    for sorting in ("opus", "classic"):
        for block_m, pairs in _ENTRANTS_STAGES.items():
            for stage1, stage2 in pairs:
                yield {"block_m": block_m, "stage1": stage1, "stage2": stage2, "sorting": sorting}


AITER_CK = Route(
    "moe",
    "aiter_ck",
    "aiter",
    options={
        "block_m": tuple(_CK_WIDE),
        "stage1": tuple(AITER_STAGE_KERNELS["stage1"]),
        "stage2": tuple(AITER_STAGE_KERNELS["stage2"]),
        "sorting": ("opus", "classic"),
    },
    declines=_aiter_ck_declines,
    complete=_complete_aiter_ck,
    rejects=_aiter_ck_rejects,
    candidates=_aiter_ck_candidates,
)

AITER_LINEAR_ROUTES = (HIP_ASM,)
AITER_MOE_ROUTES = (AITER_CK,)
AITER_ROUTES = AITER_LINEAR_ROUTES + AITER_MOE_ROUTES
