"""`two_stage`: sort and quantise, gate/up, down, combine. Four launches, and the host never reads a count."""

from dataclasses import replace
from typing import Any

import torch
import triton.language as tl

from fp4gemm.backends.gfx950.kernels.dialects import in_dialect
from fp4gemm.backends.gfx950.kernels.moe_activation import activation_spec
from fp4gemm.backends.gfx950.kernels.moe_gemms import (
    COMBINED_AT_ONCE,
    fp4gemm_moe_combine,
    fp4gemm_moe_down,
    fp4gemm_moe_gate_up,
)
from fp4gemm.backends.gfx950.kernels.moe_sort import most_tiles, sort_and_quantize
from fp4gemm.backends.gfx950.kernels.quantizer import empty_packed
from fp4gemm.backends.gfx950.kernels.specs import Tiling, busy_block_k
from fp4gemm.format.layouts import ceil_div, round_up
from fp4gemm.problem import MoeLauncher, MoeOperands, MoeProblem
from fp4gemm.target import Target


def _light_and_busy(problem: MoeProblem, light: Tiling, busy_block_m: int) -> tuple[Tiling, Tiling]:
    """A busy tile's weights are wanted again by the expert's next tile."""
    block_k = busy_block_k(problem, light.block_k, light.lds_stages)
    return light, replace(light, block_m=busy_block_m, block_k=block_k, non_temporal=False)


def build_triton_two_stage(
    problem: MoeProblem,
    target: Target,
    busy_block_m: int,
    down_block_n: int,
    down_block_k: int,
    down_num_warps: int,
    down_lds_stages: int,
    fp32_partials: bool,
    **options: Any,
) -> MoeLauncher:
    tokens, inter, hidden_size, rows = problem.m, problem.n, problem.k, problem.m * problem.top_k
    first = Tiling(**options)
    second = replace(
        first,
        block_n=down_block_n,
        block_k=down_block_k,
        num_warps=down_num_warps,
        lds_stages=down_lds_stages,
    )
    height = problem.activation.projections * inter
    gate_up_loops = [
        tiling.loop(problem, height, hidden_size, packed=True, pair_distance=height - inter)
        for tiling in _light_and_busy(problem, first, busy_block_m)
    ]
    down_loops = [
        tiling.loop(problem, hidden_size, inter, packed=True)
        for tiling in _light_and_busy(problem, second, busy_block_m)
    ]
    up_columns, down_columns = ceil_div(height, first.block_n), ceil_div(hidden_size, down_block_n)
    # With a multiple of 8 columns, each column stays on one die as it is. Light tiles have little to share.
    up_run, down_run = (
        4 if columns % 8 and busy_block_m >= 64 else 1 for columns in (up_columns, down_columns)
    )
    tile_count = round_up(most_tiles(problem, busy_block_m), 1 if up_run == down_run == 1 else 32)
    gate_up_kernel = in_dialect(fp4gemm_moe_gate_up, gate_up_loops[0].lds_stages > 0)[
        (tile_count * up_columns,)
    ]
    down_kernel = in_dialect(fp4gemm_moe_down, down_loops[0].lds_stages > 0)[(tile_count * down_columns,)]
    combine_kernel = fp4gemm_moe_combine[(tokens, ceil_div(hidden_size, COMBINED_AT_ONCE.value))]
    # Left to itself the compiler saves registers, by waiting for some loads before it issues the rest.
    combine_options = replace(first, num_warps=1, waves_per_eu=4).compiler_options()
    dtype = tl.bfloat16 if problem.dtype == torch.bfloat16 else tl.float16
    quantizer, activation = first.quantizer(problem), activation_spec(problem.activation)
    partials = (
        [(hidden_size, torch.float32)]
        if fp32_partials
        else [(hidden_size, torch.float16), (down_columns, torch.float32)]
    )

    def launch(operands: MoeOperands, out: torch.Tensor) -> None:
        x, gate_up, down = operands.x, operands.gate_up, operands.down
        packed = empty_packed(x, tokens, hidden_size, quantizer) if quantizer.changes_values else None
        hidden, tiles = empty_packed(x, rows, inter, quantizer), x.new_empty(tile_count, dtype=torch.int64)
        results = tuple(x.new_empty(rows, width, dtype=kind) for width, kind in partials)
        slots = sort_and_quantize(problem, operands, packed, quantizer)
        gate_up_kernel(
            packed or (x,),
            slots.first_rows,
            slots.token_of_row,
            tiles,
            (gate_up.data, gate_up.scales),
            operands.gate_up_bias,
            hidden,
            problem.experts,
            inter,
            up_run,
            *gate_up_loops,
            activation,
            dtype,
            **first.compiler_options(),
        )
        down_kernel(
            hidden,
            tiles,
            (down.data, down.scales),
            operands.down_bias,
            results,
            hidden_size,
            down_run,
            *down_loops,
            **second.compiler_options(),
        )
        combine_kernel(
            results,
            slots.row_of_slot,
            operands.topk_weights,
            out,
            hidden_size,
            down_block_n,
            problem.top_k,
            **combine_options,
        )

    return launch
