"""`two_stage`: sort, prepare x, gate/up, activate, down and sum. The two GEMMs are one kernel."""

from typing import Any

import torch
import triton
import triton.language as tl

from fp4gemm.backends.common.moe_activation import activate, activation_spec
from fp4gemm.backends.common.moe_sort import SortedSlots, find_tile, most_tiles
from fp4gemm.backends.common.quantizer_spec import quantizer_spec
from fp4gemm.backends.portable.kernels.combine import combine_rows
from fp4gemm.backends.portable.kernels.decode import to_decode_order
from fp4gemm.backends.portable.kernels.k_loop import multiply_tile
from fp4gemm.backends.portable.kernels.moe_sort import sort_slots
from fp4gemm.backends.portable.kernels.prepare import empty_tokens, prepare_tokens
from fp4gemm.backends.portable.kernels.rounding import seen_tile
from fp4gemm.backends.portable.kernels.specs import GemmSpec, compiler_options, gemm_spec
from fp4gemm.backends.portable.tiles import moe_tiles
from fp4gemm.backends.route import Config
from fp4gemm.format.kernels.reader import stored_rows
from fp4gemm.format.layouts import ceil_div
from fp4gemm.format.tensor import MXFP4Tensor
from fp4gemm.problem import MoeLauncher, MoeOperands, MoeProblem
from fp4gemm.target import Target

ACTIVATED_BLOCKS = tl.constexpr(32)


@triton.jit
def fp4gemm_portable_moe_gemm(
    x: tl.tensor,
    row_of_x: tl.tensor,
    first_rows: tl.tensor,
    w: tl.tuple,
    bias: tl.tensor,
    out: tl.tensor,
    experts: tl.constexpr,
    n: tl.constexpr,
    gemm: tl.constexpr,
) -> None:
    column_tiles: tl.constexpr = (n + gemm.block_n - 1) // gemm.block_n
    expert, first_row, count = find_tile(first_rows, tl.program_id(0) // column_tiles, experts, gemm.block_m)
    if count > 0:
        rows, mask = first_row + tl.arange(0, gemm.block_m).to(tl.int64), tl.arange(0, gemm.block_m) < count
        sources = rows if row_of_x is None else tl.load(row_of_x + rows, mask, other=0).to(tl.int64)
        columns = tl.program_id(0) % column_tiles * gemm.block_n + tl.arange(0, gemm.block_n)
        w_rows, steps = (
            stored_rows(expert, columns, n, tl.constexpr(gemm.addressing)),
            tl.cdiv(gemm.k, gemm.block_k),
        )
        total = multiply_tile(x + sources * gemm.k, mask, w, w_rows, 0, steps, gemm, None)
        if bias is not None:
            total += tl.load(bias + expert.to(tl.int64) * n + columns, columns < n).to(tl.float32)
        tl.store(out + rows[:, None] * n + columns, total, mask[:, None] & (columns < n))


@triton.jit
def load_projections(
    projected: tl.tensor,
    row: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    inter: tl.constexpr,
    gated: tl.constexpr,
) -> tl.tuple:
    """Gate and up values. Without a gate both are the up values."""
    first = projected + row * (2 * inter if gated else inter) + columns
    gate = tl.load(first, mask, other=0.0)
    return gate, tl.load(first + inter, mask, other=0.0) if gated else gate


@triton.jit
def fp4gemm_portable_moe_activate(
    projected: tl.tensor,
    row_count: tl.tensor,
    hidden: tl.tensor,
    inter: tl.constexpr,
    activation: tl.constexpr,
    dtype: tl.constexpr,
    quantizer: tl.constexpr,
    wgmma: tl.constexpr,
) -> None:
    block = tl.program_id(0).to(tl.int64) * ACTIVATED_BLOCKS + tl.arange(0, ACTIVATED_BLOCKS)[:, None]
    row, columns = block // (inter // 32), block % (inter // 32) * 32 + tl.arange(0, 32)
    mask = row < tl.load(row_count)
    gate, up = load_projections(projected, row, columns, mask, inter, activation.gated)
    values = seen_tile(activate(gate, up, activation)[0].to(dtype), quantizer)
    tl.store(hidden + row * inter + columns, to_decode_order(values, wgmma), mask)


def project(
    problem: MoeProblem,
    x: torch.Tensor,
    row_of_x: torch.Tensor | None,
    slots: SortedSlots,
    bank: MXFP4Tensor,
    bias: torch.Tensor | None,
    gemm: GemmSpec,
    tile: Config,
) -> torch.Tensor:
    """An fp32 row for each sorted row: its row of the prepared x, times its expert's weights."""
    n = bank.shape[1]
    out = x.new_empty(problem.m * problem.top_k, n, dtype=torch.float32)
    fp4gemm_portable_moe_gemm[(most_tiles(problem, gemm.block_m) * ceil_div(n, gemm.block_n),)](
        *(x, row_of_x, slots.first_rows, (bank.data, bank.scales), bias, out),
        *(problem.experts, n, gemm),
        **compiler_options(tile),
    )
    return out


def triton_dtype(dtype: torch.dtype) -> tl.dtype:
    return tl.bfloat16 if dtype == torch.bfloat16 else tl.float16


def build_moe(problem: MoeProblem, target: Target, **config: Any) -> MoeLauncher:
    (up_tile, down_tile), quantizer = moe_tiles(config), quantizer_spec(problem)
    up, down = (
        gemm_spec(problem, problem.k, target, up_tile),
        gemm_spec(problem, problem.n, target, down_tile),
    )
    rows, inter = problem.m * problem.top_k, problem.n
    activate_rows = fp4gemm_portable_moe_activate[(ceil_div(rows * inter, 32 * ACTIVATED_BLOCKS.value),)]
    constants = inter, activation_spec(problem.activation), triton_dtype(problem.dtype), quantizer, down.wgmma

    def hidden_of(operands: MoeOperands, slots: SortedSlots) -> torch.Tensor:
        tokens = prepare_tokens(
            operands.x, quantizer, up.wgmma, slots.row_of_slot if problem.padded else None
        )
        bias = operands.gate_up_bias
        projected = project(problem, tokens, slots.token_of_row, slots, operands.gate_up, bias, up, up_tile)
        hidden = empty_tokens(operands.x, rows, inter, quantizer)
        # Fusing would reach inside `exp`, and move SiLU some ulps away from the other routes'.
        activate_rows(projected, slots.first_rows[-1:], hidden, *constants, enable_fp_fusion=False)
        return hidden

    def launch(operands: MoeOperands, out: torch.Tensor) -> None:
        slots = sort_slots(problem, operands)
        hidden = hidden_of(operands, slots)
        results = project(problem, hidden, None, slots, operands.down, operands.down_bias, down, down_tile)
        combine_rows(
            out,
            results,
            problem.top_k,
            row_of_slot=slots.row_of_slot,
            weights=operands.topk_weights,
            padded=problem.padded,
        )

    return launch
