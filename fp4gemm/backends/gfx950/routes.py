"""The MI355X's routes, and its rule for shapes with no row. None of this has been timed on an MI355X."""

from dataclasses import replace

from fp4gemm.backends.gfx950.aiter.asm_gemm import HIP_ASM
from fp4gemm.backends.gfx950.aiter.ck_moe import AITER_CK
from fp4gemm.backends.gfx950.builders import build_direct, build_split_k, build_two_pass, build_two_stage
from fp4gemm.backends.gfx950.linear_heuristics import tile_count, triton_linear_route
from fp4gemm.backends.gfx950.moe_heuristics import triton_moe_route
from fp4gemm.backends.gfx950.sum_order import loop_sum_order, moe_sum_order
from fp4gemm.backends.gfx950.tiles import GFX950_COMPUTE_UNITS, rows_bucket
from fp4gemm.backends.route import Backend
from fp4gemm.format.layouts import AITER, round_up
from fp4gemm.problem import LinearProblem, MoeProblem, precision_of
from fp4gemm.target import Target

# One Triton kernel, which quantises x in its K loop and reads the shuffled weights and scales in place.
DIRECT = triton_linear_route("direct", build_direct)
# The same kernel over slices of K, then a sum in a fixed order.
SPLIT_K = triton_linear_route("split_k", build_split_k, splits=range(1, 65))
# A Triton quantiser, then our GEMM on its codes. HIP_ASM is the HIP quantiser, then aiter's ASM GEMM.
TWO_PASS = replace(triton_linear_route("two_pass", build_two_pass), sum_order=loop_sum_order)
# Sort and quantise, gate/up, down, sum. AITER_CK is the same with aiter's kernels.
TWO_STAGE = replace(triton_moe_route("two_stage", build_two_stage), sum_order=moe_sum_order)


def linear_rule(problem: LinearProblem, target: Target) -> tuple[str, ...]:
    """A back end without `hip_asm` passes over it, and so does a call that it declines."""
    rows = rows_bucket(problem.m)
    if problem.k >= 4096 and 2 * tile_count(problem, min(rows, 32), 128) <= target.compute_units:
        return ("split_k",)
    # `direct` quantises x again for every tile of N, which pays only while that costs less than a launch.
    if problem.k <= 1024 and rows * problem.n * round_up(problem.k, 256) <= 1 << 30 and not problem.rotation:
        return ("direct",)
    much_to_quantize = rows > 64 or (rows > 32 and rows * problem.n * problem.k > 1 << 32)
    changes_x = precision_of(problem).quantizes or problem.rotation
    return ("hip_asm", "two_pass") if much_to_quantize and changes_x else ("direct",)


def moe_rule(problem: MoeProblem, target: Target) -> tuple[str, ...]:
    return ("two_stage",)


GFX950 = Backend(
    routes=(DIRECT, SPLIT_K, TWO_PASS, HIP_ASM, TWO_STAGE, AITER_CK),
    rules={"linear": linear_rule, "moe": moe_rule},
    layout=AITER,
    compute_units=GFX950_COMPUTE_UNITS,
)
