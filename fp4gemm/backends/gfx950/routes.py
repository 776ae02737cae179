"""The MI355X's routes, and its rule for shapes with no row. None of this has been timed on an MI355X."""

from dataclasses import replace

from fp4gemm.backends.gfx950.aiter.asm_gemm import HIP_ASM
from fp4gemm.backends.gfx950.aiter.ck_moe import AITER_CK
from fp4gemm.backends.gfx950.builders import build_direct, build_split_k, build_two_pass, build_two_stage
from fp4gemm.backends.gfx950.linear_heuristics import triton_linear_route
from fp4gemm.backends.gfx950.moe_heuristics import triton_moe_route
from fp4gemm.backends.gfx950.per_token_heuristics import per_token_route, suits_per_token
from fp4gemm.backends.gfx950.shortlist import ranked_configs
from fp4gemm.backends.gfx950.sum_order import loop_sum_order, moe_sum_order
from fp4gemm.backends.gfx950.tiles import GFX950_COMPUTE_UNITS
from fp4gemm.backends.route import Backend
from fp4gemm.format.layouts import AITER
from fp4gemm.problem import LinearProblem, MoeProblem
from fp4gemm.target import Target

# One Triton kernel, which quantises x in its K loop and reads the shuffled weights and scales in place.
DIRECT = triton_linear_route("direct", build_direct)
# The same kernel over slices of K, then a sum in a fixed order.
SPLIT_K = triton_linear_route("split_k", build_split_k, splits=range(1, 65))
# A Triton quantiser, then our GEMM on its codes. HIP_ASM is the HIP quantiser, then aiter's ASM GEMM.
TWO_PASS = replace(triton_linear_route("two_pass", build_two_pass), sum_order=loop_sum_order)
# Sort and quantise, gate/up, down, sum. AITER_CK is the same with aiter's kernels.
TWO_STAGE = replace(triton_moe_route("two_stage", build_two_stage), sum_order=moe_sum_order)
# Gate/up for each slot, then down and the sum for each token.
PER_TOKEN = per_token_route(TWO_STAGE)


def linear_rule(problem: LinearProblem, target: Target) -> tuple[str, ...]:
    """By the cost model. Where x goes in as it is, `two_pass` is `direct` again, and comes after it."""
    return tuple(dict.fromkeys(each.route for each in ranked_configs(problem, target)))


def moe_rule(problem: MoeProblem, target: Target) -> tuple[str, ...]:
    return ("per_token", "two_stage") if suits_per_token(problem, target) else ("two_stage",)


GFX950 = Backend(
    routes=(DIRECT, SPLIT_K, TWO_PASS, HIP_ASM, TWO_STAGE, PER_TOKEN, AITER_CK),
    rules={"linear": linear_rule, "moe": moe_rule},
    layout=AITER,
    compute_units=GFX950_COMPUTE_UNITS,
)
