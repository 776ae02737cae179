"""`per_token`: MoE for a few tokens in two launches, with no sort before them and no sum after.

One token leaves 15 of an MFMA's 16 rows idle. Both kernels give those rows other products, each with a block
of the tile's weight rows, and keep the diagonal blocks of the result. In gate/up they are slices of K, and in
down the token's experts. An expert that two tokens name is read twice.
"""

from typing import Any

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4gemm.backends.common.moe_activation import activation_spec
from fp4gemm.backends.common.moe_sort import experts_of
from fp4gemm.backends.gfx950.kernels.k_loop import multiply_tile
from fp4gemm.backends.gfx950.kernels.moe_gemms import store_intermediate
from fp4gemm.backends.gfx950.kernels.quantizer import empty_packed
from fp4gemm.backends.gfx950.kernels.ring import diagonal_blocks
from fp4gemm.backends.gfx950.kernels.specs import per_token_tilings
from fp4gemm.problem import MoeLauncher, MoeOperands, MoeProblem
from fp4gemm.target import Target

_UNSPECIALISED = {
    "do_not_specialize": ["map_size"],
    "do_not_specialize_on_alignment": ["ids", "weights", "expert_map"],
}


@gluon.constexpr_function
def _column_a_lane(rows: int, warps: int) -> Any:
    return gl.BlockedLayout([rows, 1], [2, 32], [warps, 1], [1, 0])


@gluon.jit(**_UNSPECIALISED)
def fp4gemm_moe_slot_gate_up(
    ids: gl.tensor,
    x: gl.tensor,
    w: gl.tuple,
    hidden: gl.tuple,
    bias: gl.tensor,
    expert_map: gl.tensor,
    map_size: gl.int64,
    experts: gl.constexpr,
    top_k: gl.constexpr,
    inter: gl.constexpr,
    loop: gl.constexpr,
    activation: gl.constexpr,
) -> None:
    """One program makes one block of 32 of one slot's intermediate."""
    block, slot = gl.program_id(0) % (inter // 32), gl.program_id(0) // (inter // 32)
    expert = experts_of((ids, expert_map, map_size), slot, slot + 1, experts)
    if expert < experts:
        w_rows = expert * (inter + loop.pair_distance) + block * 32, 32
        total = multiply_tile((x,), (slot // top_k, 1), w, w_rows, loop)
        total = diagonal_blocks(total, _column_a_lane(loop.slices, gl.num_warps()), loop.slices)
        total = gl.convert_layout(gl.sum(total, 0, keep_dims=True), _column_a_lane(1, gl.num_warps()))
        dtype: gl.constexpr = x.dtype.element_ty
        store_intermediate(total, bias, w_rows, hidden, (slot, 1), block, inter, loop, activation, dtype)


@gluon.jit(**_UNSPECIALISED)
def fp4gemm_moe_token_down(
    ids: gl.tensor,
    hidden: gl.tuple,
    w: gl.tuple,
    weights: gl.tensor,
    out: gl.tensor,
    bias: gl.tensor,
    expert_map: gl.tensor,
    map_size: gl.int64,
    experts: gl.constexpr,
    top_k: gl.constexpr,
    n: gl.constexpr,
    loop: gl.constexpr,
) -> None:
    """One program makes 32 columns of one token's result. It sums in fp32, in an order that top_k fixes."""
    column, token = gl.program_id(0) % (n // 32) * 32, gl.program_id(0) // (n // 32)
    at_once: gl.constexpr = loop.block_n // 32
    layout: gl.constexpr = _column_a_lane(at_once, gl.num_warps())
    choices = gl.arange(0, at_once, gl.SliceLayout(1, layout))[:, None]
    columns = column + gl.arange(0, 32, gl.SliceLayout(0, layout))[None, :]
    routing, stop = (ids, expert_map, map_size), (token + 1) * top_k
    total = gl.zeros((1, 32), gl.float32, layout)
    for turn in range((top_k + at_once - 1) // at_once):
        first = token * top_k + turn * at_once
        named = experts_of(routing, first + choices, stop, experts)
        factors = gl.load(weights + gl.minimum(first + choices, stop - 1)).to(gl.float32)
        w_rows = column, 32, (routing, first, stop, experts, n)
        results = multiply_tile(hidden, (first, gl.minimum(stop - first, at_once)), w, w_rows, loop)
        results = diagonal_blocks(results, layout, at_once)
        if bias is not None:
            results += gl.load(bias + gl.minimum(named, experts - 1) * n + columns).to(gl.float32)
        total += gl.sum(gl.where(named < experts, results * factors, 0.0), 0, keep_dims=True)
    gl.store(out + token.to(gl.int64) * n + columns, total)


def build_gluon_per_token(problem: MoeProblem, target: Target, **options: Any) -> MoeLauncher:
    first, second = per_token_tilings(problem, options)
    inter, n, slots = problem.n, problem.k, problem.m * problem.top_k
    pair_distance, sizes = (problem.activation.projections - 1) * inter, (problem.experts, problem.top_k)
    up_loop = first.loop(problem, 0, n, packed=False, slices=options["slices"], pair_distance=pair_distance)
    down_loop = second.loop(problem, 0, inter, packed=True, gathered=True)
    activation = activation_spec(problem.activation)
    gate_up = fp4gemm_moe_slot_gate_up[(slots * inter // 32,)]
    down = fp4gemm_moe_token_down[(problem.m * n // 32,)]
    up_options, down_options = first.compiler_options(), second.compiler_options()

    def launch(operands: MoeOperands, out: torch.Tensor) -> None:
        x, ids, expert_map = operands.x, operands.topk_ids, operands.expert_map
        hidden = empty_packed(x, slots, inter, down_loop.quantizer)
        common = expert_map, 0 if expert_map is None else len(expert_map), *sizes
        w, bias = (operands.gate_up.data, operands.gate_up.scales), operands.gate_up_bias
        gate_up(ids, x, w, hidden, bias, *common, inter, up_loop, activation, **up_options)
        w, bias = (operands.down.data, operands.down.scales), operands.down_bias
        down(ids, hidden, w, operands.topk_weights, out, bias, *common, n, down_loop, **down_options)

    return launch
