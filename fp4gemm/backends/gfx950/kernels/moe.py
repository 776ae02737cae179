"""`two_stage`: sort and quantise, gate/up, down, combine. Either pair can be one launch.

The host never reads a count.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton.language as tl

from fp4gemm.backends.common.moe_activation import activation_spec
from fp4gemm.backends.common.moe_sort import most_tiles
from fp4gemm.backends.gfx950.kernels.dialects import in_dialect
from fp4gemm.backends.gfx950.kernels.moe_fused_combine import fp4gemm_moe_down_combine
from fp4gemm.backends.gfx950.kernels.moe_fused_sort import fp4gemm_moe_sort_gate_up
from fp4gemm.backends.gfx950.kernels.moe_gemms import (
    COMBINED_AT_ONCE,
    PIECE_ROWS,
    fp4gemm_moe_combine,
    fp4gemm_moe_down,
    fp4gemm_moe_gate_up,
)
from fp4gemm.backends.gfx950.kernels.moe_sort_quantize import sort_and_quantize
from fp4gemm.backends.gfx950.kernels.quantizer import empty_packed
from fp4gemm.backends.gfx950.kernels.specs import (
    FUSED_SORT_TOKENS,
    Tiling,
    busy_block_k,
    down_block_m,
    in_bands,
)
from fp4gemm.format.layouts import ceil_div, round_up
from fp4gemm.problem import MoeLauncher, MoeOperands, MoeProblem, precision_of
from fp4gemm.target import Target

_Tensors = tuple[torch.Tensor, ...]
# Fills the list of tiles and the intermediate, and returns each slot's row.
_GateUp = Callable[[MoeOperands, _Tensors, _Tensors], torch.Tensor]
# Takes those three, and fills the output.
_Down = Callable[[MoeOperands, _Tensors, _Tensors, torch.Tensor, torch.Tensor], None]
_RUN = 4
_SHARING_ROWS = 64  # experts that get smaller tiles seldom have two
_EXPERTS_THAT_FILL_DIES = 128  # with fewer, whole runs of tiles would load the dies unevenly


class TileOrder(NamedTuple):
    run: int  # how many neighbouring tiles of rows go to one die
    whole_rows: bool


def _tile_order(problem: MoeProblem, columns: int, busy_block_m: int) -> TileOrder:
    """With a multiple of 8 columns, tiles that share weights share a die anyway."""
    tall = busy_block_m >= _SHARING_ROWS
    if tall and problem.experts >= _EXPERTS_THAT_FILL_DIES:
        return TileOrder(_RUN, True)
    return TileOrder(_RUN if tall and columns % 8 else 1, False)


def _light_and_busy(problem: MoeProblem, light: Tiling, busy_block_m: int) -> tuple[Tiling, Tiling]:
    """A busy tile's weights are wanted again by the expert's next tile. One in bands needs no light size."""
    block_k = busy_block_k(problem, light.block_k, light.lds_stages)
    busy = replace(light, block_m=busy_block_m, block_k=block_k, non_temporal=False)
    if light.block_m > busy.block_m or in_bands(
        busy_block_m, precision_of(problem).activation_bits, vars(busy)
    ):
        return busy, busy
    return light, busy


def _build_gate_up(
    problem: MoeProblem, tiling: Tiling, busy_block_m: int, tile_count: int, combining: bool
) -> _GateUp:
    """Two launches: the sort with x's quantiser, and then the GEMM."""
    inter, height = problem.n, problem.activation.projections * problem.n
    loops = [
        each.loop(problem, height, problem.k, packed=True, pair_distance=height - inter)
        for each in _light_and_busy(problem, tiling, busy_block_m)
    ]
    columns, quantizer = ceil_div(height, tiling.block_n), loops[0].quantizer
    kernel = in_dialect(fp4gemm_moe_gate_up, loops[0].lds_stages > 0)[(tile_count * (columns + combining),)]
    dtype = tl.bfloat16 if problem.dtype == torch.bfloat16 else tl.float16
    constants = (
        problem.experts,
        inter,
        _tile_order(problem, columns, busy_block_m),
        *loops,
        activation_spec(problem.activation),
        dtype,
    )
    options = tiling.compiler_options()

    def launch(operands: MoeOperands, tiles: _Tensors, hidden: _Tensors) -> torch.Tensor:
        x, w = operands.x, (operands.gate_up.data, operands.gate_up.scales)
        packed = empty_packed(x, problem.m, problem.k, quantizer) if quantizer.changes_values else None
        slots = sort_and_quantize(problem, operands, packed, quantizer)
        order = slots.first_rows, slots.token_of_row, tiles
        kernel(packed or (x,), *order, w, operands.gate_up_bias, hidden, *constants, **options)
        return slots.row_of_slot

    return launch


def _build_sorting_gate_up(problem: MoeProblem, tiling: Tiling) -> _GateUp:
    inter, height, slots = problem.n, problem.activation.projections * problem.n, problem.m * problem.top_k
    loop = tiling.loop(problem, height, problem.k, packed=False, pair_distance=height - inter)
    kernel = fp4gemm_moe_sort_gate_up[(problem.experts * ceil_div(height, tiling.block_n),)]
    constants = problem.experts, problem.top_k, inter, loop, activation_spec(problem.activation)
    options = tiling.compiler_options()

    def launch(operands: MoeOperands, tiles: _Tensors, hidden: _Tensors) -> torch.Tensor:
        x, w, expert_map = operands.x, (operands.gate_up.data, operands.gate_up.scales), operands.expert_map
        row_of_slot = x.new_empty(slots, dtype=torch.int32)
        order = operands.topk_ids, slots, row_of_slot
        mapping = expert_map, 0 if expert_map is None else len(expert_map)
        kernel(x, *order, w, tiles, operands.gate_up_bias, hidden, *mapping, *constants, **options)
        return row_of_slot

    return launch


def _build_down(
    problem: MoeProblem, tiling: Tiling, busy_block_m: int, tile_count: int, parts: int, fp32_partials: bool
) -> _Down:
    """Two launches: the GEMM, which stores a row for each slot, and then their sum."""
    n, rows, columns = problem.k, problem.m * problem.top_k, ceil_div(problem.k, tiling.block_n)
    loops = [
        each.loop(problem, n, problem.n, packed=True)
        for each in _light_and_busy(problem, tiling, busy_block_m)
    ]
    down = in_dialect(fp4gemm_moe_down, loops[0].lds_stages > 0)[(tile_count * parts * columns,)]
    constants, options = (
        (n, parts, _tile_order(problem, columns, busy_block_m), *loops),
        tiling.compiler_options(),
    )
    combine = fp4gemm_moe_combine[(problem.m, ceil_div(n, COMBINED_AT_ONCE.value))]
    sizes = n, tiling.block_n, problem.top_k, problem.padded
    # Left to itself the compiler saves registers, by waiting for some loads before it issues the rest.
    combine_options = replace(tiling, num_warps=1, waves_per_eu=4).compiler_options()
    partials = [(n, torch.float32)] if fp32_partials else [(n, torch.float16), (columns, torch.float32)]

    def launch(
        operands: MoeOperands, tiles: _Tensors, hidden: _Tensors, row_of_slot: torch.Tensor, out: torch.Tensor
    ) -> None:
        w = operands.down.data, operands.down.scales
        results = tuple(out.new_empty(rows, width, dtype=kind) for width, kind in partials)
        down(hidden, tiles[0], w, operands.down_bias, results, *constants, **options)
        combine(results, row_of_slot, operands.topk_weights, out, *sizes, **combine_options)

    return launch


def _build_combining_down(problem: MoeProblem, non_temporal: bool, most_tokens: int) -> _Down:
    """Each of 8 waves has 32 weight rows. Loads get the registers that the sums and the slots leave."""
    tiling = Tiling(
        block_m=16,
        block_n=256,
        block_k=256,
        num_warps=8,
        num_stages=1,
        waves_per_eu=2,
        non_temporal=non_temporal,
    )
    loop = tiling.loop(problem, 0, problem.n, packed=True)
    ahead = min(185 - most_tokens // 16 - 5 * problem.top_k, 108) // (19 + 2 * loop.quantizer.bits)
    kernel = fp4gemm_moe_down_combine[(problem.k // 32,)]
    constants, options = (problem.k, problem.top_k, most_tokens, ahead, loop), tiling.compiler_options()

    def launch(
        operands: MoeOperands, tiles: _Tensors, hidden: _Tensors, row_of_slot: torch.Tensor, out: torch.Tensor
    ) -> None:
        order = tiles[0], len(tiles[0]), problem.m, row_of_slot, tiles[1], operands.topk_weights
        w = operands.down.data, operands.down.scales
        kernel(*order, hidden, w, operands.down_bias, out, *constants, **options)

    return launch


def build_triton_two_stage(
    problem: MoeProblem,
    target: Target,
    busy_block_m: int,
    fused_sort: bool,
    fp32_partials: bool,
    combine_tokens: int,
    **options: Any,
) -> MoeLauncher:
    down_options = {name[5:]: options.pop(name) for name in list(options) if name.startswith("down_")}
    first, second = Tiling(**options), Tiling(**options | down_options)
    combining = first.native and problem.m <= combine_tokens
    if fused_sort and first.native and problem.m <= FUSED_SORT_TOKENS:
        tile_count, gate_up = problem.experts, _build_sorting_gate_up(problem, first)
    else:
        # Runs of tiles must fill all 8 dies.
        tile_count = round_up(
            most_tiles(problem, busy_block_m), 8 * _RUN if busy_block_m >= _SHARING_ROWS else 1
        )
        gate_up = _build_gate_up(problem, first, busy_block_m, tile_count, combining)
    rows, quantizer = problem.m * problem.top_k, first.quantizer(problem)
    if combining:
        down = _build_combining_down(problem, first.non_temporal, combine_tokens)
        lists = [(tile_count * busy_block_m // PIECE_ROWS.value, torch.int64), (rows, torch.int32)]
    else:
        height = down_block_m(problem, busy_block_m, options)
        down = _build_down(problem, second, height, tile_count, busy_block_m // height, fp32_partials)
        lists = [(tile_count, torch.int64)]

    def launch(operands: MoeOperands, out: torch.Tensor) -> None:
        hidden = empty_packed(operands.x, rows, problem.n, quantizer)
        tiles = tuple(out.new_empty(size, dtype=kind) for size, kind in lists)
        down(operands, tiles, hidden, gate_up(operands, tiles, hidden), out)

    return launch
