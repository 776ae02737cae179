"""Sorts MoE's slots by expert, with one program for each expert, and cuts the sorted rows into tiles.

A slot is one (token, choice) pair. A sorting program counts the slots of the experts before its own, and then
places its own after them, lane by lane. So none waits for another, and nothing needs zeroing.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.experimental.gluon import language as gl

from fp4gemm.problem import MoeProblem

_LANES = tl.constexpr(512)
_TURNS_AT_ONCE = tl.constexpr(3)


class SortedSlots(NamedTuple):
    """Rows are the slots that have an expert here, in order of expert. All three are int32."""

    row_of_slot: torch.Tensor  # -1 for a slot that adds nothing
    token_of_row: torch.Tensor
    first_rows: torch.Tensor  # of each expert, and then the number of rows


@triton.jit
def experts_of(routing: tl.tuple, slots: tl.tensor, stop: tl.tensor, experts: tl.constexpr) -> tl.tensor:
    """Each slot's index in this bank. A slot that adds nothing gets the one past the last."""
    # In Gluon a masked load is a branch, so these read some other entry instead.
    ids, known = tl.load(routing[0] + tl.minimum(slots, stop - 1)), slots < stop
    if routing[1] is not None:
        known &= (ids >= 0) & (ids < routing[2])
        ids = tl.load(routing[1] + tl.where(known, ids, 0))
    return tl.where(known & (ids >= 0) & (ids < experts), ids, experts).to(tl.int32)


@triton.jit
def place_slots(
    routing: tl.tuple, result: tl.tuple, slot_count: tl.tensor, experts: tl.constexpr, top_k: tl.constexpr
) -> None:
    expert, lanes = tl.program_id(0), tl.arange(0, _LANES)
    earlier, own = tl.zeros_like(lanes), tl.zeros_like(lanes)
    for first in range(0, slot_count, _TURNS_AT_ONCE * _LANES):
        for turn in tl.static_range(_TURNS_AT_ONCE):
            ids = experts_of(routing, first + turn * _LANES + lanes, slot_count, experts)
            earlier, own = earlier + (ids < expert), own + (ids == expert)
    first_row = tl.sum(earlier)
    rows = first_row + tl.cumsum(own) - own
    for first in range(0, slot_count, _TURNS_AT_ONCE * _LANES):
        # Every load comes before the stores, which the compiler would not move it past.
        owned: tl.tuple = ()
        for turn in tl.static_range(_TURNS_AT_ONCE):
            owned += (experts_of(routing, first + turn * _LANES + lanes, slot_count, experts) == expert,)
        for turn in tl.static_range(_TURNS_AT_ONCE):
            slots = first + turn * _LANES + lanes
            mask = owned[turn] & (slots < slot_count)
            tl.store(result.row_of_slot + slots, tl.where(expert < experts, rows, -1), mask)
            tl.store(result.token_of_row + rows, slots // top_k, mask & (expert < experts))
            rows += mask
    tl.store(result.first_rows + expert, first_row)


@triton.jit
def find_tile(
    first_rows: tl.tensor,
    index: tl.tensor,
    experts: tl.constexpr,
    tile_rows: tl.constexpr,
    in_gluon: tl.constexpr = False,
) -> tl.tuple:
    """A tile's (expert, first row, rows). A spare one has no rows. Shared experts, the last, come first."""
    size: tl.constexpr = triton.next_power_of_2(max(experts, 64))
    if in_gluon:
        # Up to 512 experts, each wave looks for itself and needs no barrier.
        places = gl.arange(0, size, gl.BlockedLayout([min(size // 64, 8)], [64], [gl.num_warps()], [0]))
    else:
        places = tl.arange(0, size)
    bounds = first_rows + tl.maximum(experts - 1 - places, 0)
    starts, stops = tl.load(bounds), tl.load(bounds + (places < experts))
    tiles = (stops - starts + (tile_rows - 1)).to(tl.uint32) // tile_rows
    ahead = index - tl.cumsum(tiles) + tiles
    own = ahead < tiles  # unsigned, so true in one place at most
    first_row = starts + ahead.to(tl.int32) * tile_rows
    expert_and_rows = (experts - 1 - places) * 512 + tl.minimum(stops - first_row, tile_rows)
    expert_and_rows = tl.sum(tl.where(own, expert_and_rows, 0))
    return expert_and_rows >> 9, tl.sum(tl.where(own, first_row, 0)), expert_and_rows & 511


def most_tiles(problem: MoeProblem, tile_rows: int) -> int:
    """The tiles of the worst routing: as many experts as possible leave one row over."""
    slots = problem.m * problem.top_k
    return (slots + min(problem.experts, slots) * (tile_rows - 1)) // tile_rows


def empty_slots(problem: MoeProblem, like: torch.Tensor) -> SortedSlots:
    slots = problem.m * problem.top_k
    return SortedSlots(
        *(like.new_empty(size, dtype=torch.int32) for size in (slots, slots, problem.experts + 1))
    )
