"""`two_stage`: sort and quantise, gate/up, down, combine. Four launches, and the host never reads a count."""

from dataclasses import asdict, replace
from typing import Any

import torch
import triton.language as tl

from fp4gemm.backends.gfx950.kernels.moe_gemms import (
    COMBINED_AT_ONCE,
    SwiGLUSpec,
    fp4gemm_moe_combine,
    fp4gemm_moe_down,
    fp4gemm_moe_gate_up,
)
from fp4gemm.backends.gfx950.kernels.moe_sort import most_tiles, sort_and_quantize
from fp4gemm.backends.gfx950.kernels.quantizer import empty_packed
from fp4gemm.backends.gfx950.kernels.specs import LoopSpec, Tiling
from fp4gemm.format.layouts import ceil_div
from fp4gemm.problem import MoeLauncher, MoeOperands, MoeProblem
from fp4gemm.target import Target


def _light_and_busy(block_m: int, busy_block_m: int, light: LoopSpec) -> tuple[int, LoopSpec, int, LoopSpec]:
    """A busy tile has less room for its steps, and its weights are wanted again by the expert's next tile."""
    longest_step = 128 if light.quantizer.bits == 16 else 256
    busy = light._replace(block_k=min(light.block_k, longest_step), non_temporal=False)
    return block_m, light, busy_block_m, busy


def build_triton_two_stage(
    problem: MoeProblem,
    target: Target,
    busy_block_m: int,
    down_block_n: int,
    down_block_k: int,
    down_num_warps: int,
    **options: Any,
) -> MoeLauncher:
    tokens, inter, hidden_size, rows = problem.m, problem.n, problem.k, problem.m * problem.top_k
    first = Tiling(**options)
    second = replace(first, block_n=down_block_n, block_k=down_block_k, num_warps=down_num_warps)
    gate_up_loop = first.loop(problem, 2 * inter, hidden_size, packed=True, pair_distance=inter)
    gate_up_sizes = _light_and_busy(first.block_m, busy_block_m, gate_up_loop)
    down_sizes = _light_and_busy(
        first.block_m, busy_block_m, second.loop(problem, hidden_size, inter, packed=True)
    )
    tiles = most_tiles(problem, busy_block_m)
    gate_up_kernel = fp4gemm_moe_gate_up[(tiles * ceil_div(2 * inter, first.block_n),)]
    down_kernel = fp4gemm_moe_down[(tiles * ceil_div(hidden_size, second.block_n),)]
    combine_kernel = fp4gemm_moe_combine[(tokens, ceil_div(hidden_size, COMBINED_AT_ONCE.value))]
    dtype = tl.bfloat16 if problem.dtype == torch.bfloat16 else tl.float16
    quantizer, activation = gate_up_loop.quantizer, SwiGLUSpec(**asdict(problem.activation))

    def launch(operands: MoeOperands, out: torch.Tensor) -> None:
        x, gate_up, down = operands.x, operands.gate_up, operands.down
        packed = empty_packed(x, tokens, hidden_size, quantizer.bits) if quantizer.changes_values else None
        hidden = empty_packed(x, rows, inter, quantizer.bits)
        # Narrower results would miss the accuracy promise wherever experts cancel.
        results = x.new_empty(rows, hidden_size, dtype=torch.float32)
        slots = sort_and_quantize(problem, operands, packed, busy_block_m, quantizer)
        gate_up_kernel(
            packed or (x,),
            slots,
            (gate_up.data, gate_up.scales),
            operands.gate_up_bias,
            hidden,
            *gate_up_sizes,
            activation,
            dtype,
            **first.compiler_options(),
        )
        down_kernel(
            hidden,
            slots,
            (down.data, down.scales),
            operands.down_bias,
            results,
            *down_sizes,
            hidden_size,
            **second.compiler_options(),
        )
        combine_kernel(results, slots.row_of_slot, operands.topk_weights, out, hidden_size, problem.top_k)

    return launch
