"""`moe`'s gradients on any GPU, in any layout. Weights are decoded in registers, and the host reads nothing.

The gate/up GEMM is computed again, as the forward pass keeps nothing. Every sum has a fixed order.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl

from fp4gemm.backends.common.moe_activation import activate, activation_spec
from fp4gemm.backends.common.moe_sort import SortedSlots, find_tile, most_tiles
from fp4gemm.backends.common.quantizer_spec import quantizer_spec
from fp4gemm.backends.portable.heuristics import complete_moe, gradient_tile
from fp4gemm.backends.portable.kernels.combine import combine_rows
from fp4gemm.backends.portable.kernels.decode import decode_tile, from_decode_order
from fp4gemm.backends.portable.kernels.k_loop import add_product
from fp4gemm.backends.portable.kernels.moe import load_projections, project, triton_dtype
from fp4gemm.backends.portable.kernels.moe_sort import sort_slots
from fp4gemm.backends.portable.kernels.prepare import prepare_tokens
from fp4gemm.backends.portable.kernels.rounding import seen_tile
from fp4gemm.backends.portable.kernels.specs import compiler_options, gemm_spec
from fp4gemm.backends.portable.tiles import moe_tiles
from fp4gemm.format.kernels.dequantize import rotate_tile
from fp4gemm.format.kernels.reader import read_blocks, stored_rows
from fp4gemm.format.layouts import ceil_div
from fp4gemm.format.rotation import rotate_blocks
from fp4gemm.format.tensor import MXFP4Tensor
from fp4gemm.problem import MoeGradients, MoeOperands, MoeProblem
from fp4gemm.target import Target

_CHUNK_SLOTS = 16384  # which bounds the scratch
_COLUMNS, _SUMMED_ROWS, _SUMMED_COLUMNS = tl.constexpr(1024), tl.constexpr(32), tl.constexpr(128)


@triton.jit
def fp4gemm_moe_transposed_gemm(
    grad: tl.tensor,
    row_of_grad: tl.tensor,
    first_rows: tl.tensor,
    w: tl.tuple,
    out: tl.tensor,
    experts: tl.constexpr,
    n: tl.constexpr,
    gemm: tl.constexpr,
) -> None:
    """A program computes block_m x block_k of `grad @ w[expert]`, block_n rows of w at a time."""
    column_tiles: tl.constexpr = (gemm.k + gemm.block_k - 1) // gemm.block_k
    block_m: tl.constexpr = gemm.block_m
    blocks: tl.constexpr = gemm.block_k // 32
    expert, first_row, count = find_tile(first_rows, tl.program_id(0) // column_tiles, experts, block_m)
    if count > 0:
        rows, mask = first_row + tl.arange(0, block_m).to(tl.int64), tl.arange(0, block_m) < count
        sources = rows if row_of_grad is None else tl.load(row_of_grad + rows, mask, other=0).to(tl.int64)
        column_tile = tl.program_id(0) % column_tiles
        total = tl.zeros((block_m, 32 * blocks), tl.float32)
        for first in range(0, n, gemm.block_n):
            summed = first + tl.arange(0, gemm.block_n)
            w_rows = stored_rows(expert, summed, n, tl.constexpr(gemm.addressing))
            words, scales = read_blocks(
                w, w_rows, column_tile * blocks, blocks, tl.constexpr(gemm.addressing)
            )
            values = tl.load(grad + sources[:, None] * n + summed, mask[:, None] & (summed < n), other=0.0)
            total = add_product(total, values, decode_tile(words, scales, tl.constexpr(gemm.wgmma)))
        columns = column_tile * gemm.block_k + tl.arange(0, gemm.block_k)
        total = from_decode_order(total, tl.constexpr(gemm.wgmma))
        tl.store(out + rows[:, None] * gemm.k + columns, total, mask[:, None] & (columns < gemm.k))


@triton.jit(do_not_specialize_on_alignment=["weights"])
def fp4gemm_moe_activation_gradient(
    projected: tl.tensor,
    by_hidden: tl.tensor,
    row_of_slot: tl.tensor,
    weights: tl.tensor,
    by_projected: tl.tensor,
    by_weights: tl.tensor,
    weight_of_row: tl.tensor,
    inter: tl.constexpr,
    activation: tl.constexpr,
    dtype: tl.constexpr,
    quantizer: tl.constexpr,
) -> None:
    """A program takes one slot. `by_hidden` is not yet weighted, and is rotated if the banks are."""
    slot = tl.program_id(0)
    row, products = tl.load(row_of_slot + slot).to(tl.int64), tl.zeros((_COLUMNS // 32, 32), tl.float32)
    if row >= 0:
        weight = tl.load(weights + slot).to(tl.float32)
        tl.store(weight_of_row + row, weight)
        for first in range(0, inter, _COLUMNS):
            columns = first + tl.arange(0, _COLUMNS // 32)[:, None] * 32 + tl.arange(0, 32)
            mask = columns < inter
            gate, up = load_projections(projected, row, columns, mask, inter, activation.gated)
            incoming = tl.load(by_hidden + row * inter + columns, mask, other=0.0)
            hidden, by_gate, by_up = activate(gate, up, activation)
            products += incoming * seen_tile(hidden.to(dtype), quantizer)
            incoming = weight * (rotate_tile(incoming) if quantizer.rotates else incoming)
            if activation.gated:
                tl.store(by_projected + row * 2 * inter + columns, incoming * by_gate, mask)
                tl.store(by_projected + (row * 2 + 1) * inter + columns, incoming * by_up, mask)
            else:
                tl.store(by_projected + row * inter + columns, incoming * by_up, mask)
    tl.store(by_weights + slot, tl.sum(products))


@triton.jit
def fp4gemm_moe_sum_by_expert(
    values: tl.tensor,
    row_of_values: tl.tensor,
    weight_of_row: tl.tensor,
    first_rows: tl.tensor,
    out: tl.tensor,
    n: tl.constexpr,
) -> None:
    """A program adds one expert's rows, in some columns, to its bias's gradient."""
    expert, columns = tl.program_id(0), tl.program_id(1) * _SUMMED_COLUMNS + tl.arange(0, _SUMMED_COLUMNS)
    stop, total = tl.load(first_rows + expert + 1), tl.zeros((_SUMMED_ROWS, _SUMMED_COLUMNS), tl.float32)
    for first in range(tl.load(first_rows + expert), stop, _SUMMED_ROWS):
        rows = first + tl.arange(0, _SUMMED_ROWS)[:, None]
        sources = rows if row_of_values is None else tl.load(row_of_values + rows, rows < stop, other=0)
        tile = tl.load(values + sources.to(tl.int64) * n + columns, (rows < stop) & (columns < n), other=0.0)
        total += (
            tile if weight_of_row is None else tile * tl.load(weight_of_row + rows, rows < stop, other=0.0)
        )
    out += expert.to(tl.int64) * n + columns
    tl.store(out, tl.load(out, columns < n) + tl.sum(total, 0), columns < n)


def moe_gradients(
    grad: torch.Tensor, operands: MoeOperands, problem: MoeProblem, target: Target
) -> MoeGradients:
    x, gate_up, down, weights, ids, *optional = operands
    by_x, by_weights = (torch.empty_like(tensor, dtype=torch.float32) for tensor in (x, weights))
    biases = [by_x.new_zeros(bank.shape[:2]) for bank in (gate_up, down)]
    step = max(_CHUNK_SLOTS // problem.top_k, 1)
    for first in range(0, problem.m, step):
        rows = slice(first, first + step)
        chunk = MoeOperands(x[rows], gate_up, down, weights[rows], ids[rows], *optional)
        into = MoeGradients(by_x[rows], by_weights[rows], *biases)
        _add_chunk(into, grad[rows], chunk, replace(problem, m=len(chunk.x)), target)
    return MoeGradients(rotate_blocks(by_x, problem.rotation), by_weights, *biases)


def _add_chunk(
    into: MoeGradients, grad: torch.Tensor, operands: MoeOperands, problem: MoeProblem, target: Target
) -> None:
    quantizer, (up_tile, _) = quantizer_spec(problem), moe_tiles(complete_moe({}, problem, target))
    up = gemm_spec(problem, problem.k, target, up_tile)
    slots = sort_slots(problem, operands)
    tokens, bias = prepare_tokens(operands.x, quantizer, up.wgmma), operands.gate_up_bias
    projected = project(problem, tokens, slots.token_of_row, slots, operands.gate_up, bias, up, up_tile)
    by_hidden = _project_back(problem, target, grad, slots.token_of_row, slots, operands.down)

    by_projected, weight_of_row = grad.new_empty(projected.shape), projected.new_empty(len(projected))
    fp4gemm_moe_activation_gradient[(len(projected),)](
        *(projected, by_hidden, slots.row_of_slot, operands.topk_weights),
        *(by_projected, into.topk_weights, weight_of_row),
        *(problem.n, activation_spec(problem.activation), triton_dtype(problem.dtype), quantizer),
        enable_fp_fusion=False,
    )
    del projected, by_hidden
    by_rows = _project_back(problem, target, by_projected, None, slots, operands.gate_up)
    combine_rows(into.x, by_rows, problem.top_k, row_of_slot=slots.row_of_slot)

    def sum_by_expert(out: torch.Tensor, *rows: torch.Tensor | None) -> None:
        grid = problem.experts, ceil_div(out.shape[1], _SUMMED_COLUMNS.value)
        fp4gemm_moe_sum_by_expert[grid](*rows, slots.first_rows, out, out.shape[1])

    if bias is not None:
        sum_by_expert(into.gate_up_bias, by_projected, None, None)
    if operands.down_bias is not None:
        sum_by_expert(into.down_bias, grad, slots.token_of_row, weight_of_row)
        # A slot's weight also scales its expert's bias.
        row_of_slot = slots.row_of_slot.view(problem.m, -1)
        experts = torch.bucketize(row_of_slot, slots.first_rows[1:], right=True)
        products = (grad.float() @ operands.down_bias.float().T).gather(1, experts)
        into.topk_weights.add_(products.masked_fill_(row_of_slot < 0, 0))


def _project_back(
    problem: MoeProblem,
    target: Target,
    grad: torch.Tensor,
    row_of_grad: torch.Tensor | None,
    slots: SortedSlots,
    bank: MXFP4Tensor,
) -> torch.Tensor:
    (_, n, k), tile = bank.shape, gradient_tile(problem, target)
    # Here the weights are the MMA's second operand, which passes through shared memory in any order.
    gemm = gemm_spec(problem, k, target, tile)._replace(wgmma=False)
    out = grad.new_empty(problem.m * problem.top_k, k, dtype=torch.float32)
    fp4gemm_moe_transposed_gemm[(most_tiles(problem, gemm.block_m) * ceil_div(k, gemm.block_k),)](
        *(grad, row_of_grad, slots.first_rows, (bank.data, bank.scales), out),
        *(problem.experts, n, gemm),
        **compiler_options(tile),
    )
    return out
