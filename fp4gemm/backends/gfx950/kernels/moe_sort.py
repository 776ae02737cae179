"""MoE's first launch: a few programs sort the slots by expert, while the rest quantise the tokens.

A slot is one (token, choice) pair. Each sorting program counts every expert's slots for itself, and then
places its own span of them. So no program waits for another, nothing needs zeroing, and the order is stable.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fp4gemm.backends.gfx950.kernels.quantizer import RUN_BLOCKS, quantize_run
from fp4gemm.backends.gfx950.kernels.specs import QuantizerSpec
from fp4gemm.format.layouts import ceil_div, round_up
from fp4gemm.format.rounding import BLOCK
from fp4gemm.problem import MoeOperands, MoeProblem

_PLACED_AT_ONCE = tl.constexpr(64)
_MOST_SORTERS = 128


class SortedSlots(NamedTuple):
    """Rows are the slots that have an expert here, in order of expert. All four are int32."""

    row_of_slot: torch.Tensor  # -1 for a slot that adds nothing
    token_of_row: torch.Tensor
    tiles: torch.Tensor  # [most tiles, 4]: each tile's expert, first row and number of rows
    tile_count: torch.Tensor


@triton.jit
def _experts_of(routing: tl.tuple, slots: tl.tensor, stop: tl.tensor, experts: tl.constexpr) -> tl.tensor:
    """Each slot's index in this bank, or -1."""
    ids = tl.load(routing[0] + slots, slots < stop, other=-1)
    if routing[1] is not None:
        ids = tl.load(routing[1] + ids, (ids >= 0) & (ids < routing[2]), other=-1)
    return tl.where((ids >= 0) & (ids < experts), ids, -1).to(tl.int32)


@triton.jit
def _count_slots(
    counts: tl.tensor, routing: tl.tuple, start: tl.tensor, stop: tl.tensor, experts: tl.constexpr
) -> tl.tensor:
    # A histogram's code grows with slots times bins.
    at_once: tl.constexpr = 1024 if counts.shape[0] <= 512 else 256
    for first in range(start, stop, at_once):
        ids = _experts_of(routing, first + tl.arange(0, at_once), stop, experts)
        counts += tl.histogram(tl.maximum(ids, 0), counts.shape[0], ids >= 0)
    return counts


@triton.jit
def _sort_span(
    routing: tl.tuple,
    result: tl.tuple,
    start: tl.tensor,
    stop: tl.tensor,
    slot_count: tl.tensor,
    experts: tl.constexpr,
    top_k: tl.constexpr,
    tile_rows: tl.constexpr,
) -> None:
    bins: tl.constexpr = triton.next_power_of_2(max(experts, 64))
    earlier = _count_slots(tl.zeros((bins,), tl.int32), routing, 0, start, experts)
    counts = _count_slots(earlier, routing, start, slot_count, experts)
    tiles = tl.cdiv(counts, tile_rows)
    first_rows, first_tiles, tile_count = tl.cumsum(counts) - counts, tl.cumsum(tiles) - tiles, tl.sum(tiles)
    if start == 0:
        tl.store(result.tile_count, tile_count)

    for first in range(start, stop, _PLACED_AT_ONCE):
        earlier = _count_slots(earlier, routing, tl.maximum(first - _PLACED_AT_ONCE, start), first, experts)
        slots = first + tl.arange(0, _PLACED_AT_ONCE)
        ids = _experts_of(routing, slots, stop, experts)
        ahead = (ids[:, None] == ids[None, :]) & (slots[:, None] < slots[None, :])
        routed, ids = ids >= 0, tl.maximum(ids, 0)
        rank = tl.gather(earlier, ids, 0) + tl.sum(ahead.to(tl.int32), 0)
        rows = tl.gather(first_rows, ids, 0) + rank
        tl.store(result.row_of_slot + slots, tl.where(routed, rows, -1), slots < stop)
        tl.store(result.token_of_row + rows, slots // top_k, routed)

        # A tile's first slot describes it. Tiles run backwards, so that shared experts start first.
        tile = result.tiles + 4 * (tile_count - 1 - tl.gather(first_tiles, ids, 0) - rank // tile_rows)
        leads = routed & (rank % tile_rows == 0)
        tl.store(tile, ids, leads)
        tl.store(tile + 1, rows, leads)
        tl.store(tile + 2, tl.minimum(tl.gather(counts, ids, 0) - rank, tile_rows), leads)


@triton.jit(
    do_not_specialize=["map_size", "slot_count", "span", "sorters", "blocks"],
    do_not_specialize_on_alignment=["ids", "expert_map"],
)
def fp4gemm_moe_sort_quantize(
    ids: tl.tensor,
    expert_map: tl.tensor,
    map_size: tl.int64,
    result: tl.tuple,
    slot_count: tl.int32,
    span: tl.int32,
    sorters: tl.int32,
    x: tl.tensor,
    packed: tl.tuple,
    blocks: tl.int64,
    experts: tl.constexpr,
    top_k: tl.constexpr,
    tile_rows: tl.constexpr,
    quantizer: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    if program < sorters:
        start, stop = program * span, tl.minimum((program + 1) * span, slot_count)
        _sort_span((ids, expert_map, map_size), result, start, stop, slot_count, experts, top_k, tile_rows)
    elif packed is not None:
        quantize_run(x, packed, program - sorters, blocks, quantizer, 0)


def most_tiles(problem: MoeProblem, tile_rows: int) -> int:
    """The tiles of the worst routing: as many experts as possible leave one row over."""
    slots = problem.m * problem.top_k
    return (slots + min(problem.experts, slots) * (tile_rows - 1)) // tile_rows


def sort_and_quantize(
    problem: MoeProblem,
    operands: MoeOperands,
    packed: tuple[torch.Tensor, ...] | None,
    tile_rows: int,
    quantizer: QuantizerSpec,
) -> SortedSlots:
    """Sorts the slots into tiles of up to `tile_rows` rows, and fills `packed`, if given, from x."""
    x, expert_map, slots = operands.x, operands.expert_map, problem.m * problem.top_k
    shapes = slots, slots, (most_tiles(problem, tile_rows), 4), 1
    result = SortedSlots(*(x.new_empty(shape, dtype=torch.int32) for shape in shapes))
    span = round_up(ceil_div(slots, _MOST_SORTERS), _PLACED_AT_ONCE.value)
    sorters, blocks = ceil_div(slots, span), x.numel() // BLOCK if packed else 0
    fp4gemm_moe_sort_quantize[(sorters + ceil_div(blocks, RUN_BLOCKS.value),)](
        operands.topk_ids,
        expert_map,
        0 if expert_map is None else len(expert_map),
        result,
        slots,
        span,
        sorters,
        x,
        packed,
        blocks,
        problem.experts,
        problem.top_k,
        tile_rows,
        quantizer,
    )
    return result
