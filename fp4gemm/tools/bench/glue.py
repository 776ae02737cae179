"""The sort and the weighted sum round Humming's MoE GEMMs, which it leaves to its caller. One launch each."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl


class SortedSlots(NamedTuple):
    """Slots (token * top_k + j) grouped by expert, each group padded to whole tiles with the slot count."""

    sorted_ids: torch.Tensor
    expert_ids: torch.Tensor
    num_tokens_padded: torch.Tensor


class SlotSorter:
    def __init__(self, slots: int, experts: int, tile: int, device: torch.device) -> None:
        tiles = min(slots, (slots + experts * (tile - 1)) // tile) + 1
        sizes = tiles * tile, tiles, 1
        self.sorted = SortedSlots(*(torch.zeros(size, dtype=torch.int32, device=device) for size in sizes))
        self.experts = experts
        bins, step = triton.next_power_of_2(max(experts + 1, 32)), triton.next_power_of_2(slots)
        self.constants = slots, tile, bins, min(max(step, 256), 2048)

    def __call__(self, topk_ids: torch.Tensor) -> SortedSlots:
        _sort_slots[(self.experts,)](topk_ids, *self.sorted, *self.constants)
        return self.sorted


def weighted_sum(slot_outputs: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
    (tokens, top_k), hidden = topk_weights.shape, slot_outputs.shape[-1]
    out = slot_outputs.new_empty(tokens, hidden)
    _sum_slots[(tokens, triton.cdiv(hidden, 1024))](slot_outputs, topk_weights, out, hidden, top_k, 1024)
    return out


@triton.jit
def _sort_slots(
    ids: tl.tensor,
    order: tl.tensor,
    tile_experts: tl.tensor,
    padded_total: tl.tensor,
    SLOTS: tl.constexpr,
    TILE: tl.constexpr,
    BINS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """A program counts every expert's slots to find where its own expert's group lies, then fills it."""
    expert, lanes, bins = tl.program_id(0), tl.arange(0, STEP), tl.arange(0, BINS)
    counts = tl.zeros([BINS], tl.int32)
    for base in range(0, SLOTS, STEP):
        counts += tl.histogram(tl.load(ids + base + lanes, base + lanes < SLOTS, BINS - 1), BINS)
    tiles = (counts + TILE - 1) // TILE
    first_tile = tl.sum(tl.where(bins < expert, tiles, 0))
    end_tile = tl.sum(tl.where(bins <= expert, tiles, 0))

    filled = first_tile * TILE
    for base in range(0, SLOTS, STEP):
        ours = tl.load(ids + base + lanes, base + lanes < SLOTS, -1) == expert
        tl.store(order + filled + tl.cumsum(ours.to(tl.int32), 0) - 1, base + lanes, ours)
        filled += tl.sum(ours.to(tl.int32))
    tl.store(order + filled + lanes, SLOTS, filled + lanes < end_tile * TILE)
    for base in range(0, SLOTS // TILE + 1, STEP):
        tile = first_tile + base + lanes
        tl.store(tile_experts + tile, expert, tile < end_tile)
    if expert == tl.num_programs(0) - 1:
        tl.store(padded_total, end_tile * TILE)


@triton.jit
def _sum_slots(
    slot_outputs: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * STEP + tl.arange(0, STEP)
    total = tl.zeros([STEP], tl.float32)
    for j in tl.static_range(TOP_K):
        slot = token * TOP_K + j
        values = tl.load(slot_outputs + slot * HIDDEN + columns, columns < HIDDEN, 0.0)
        total += tl.load(weights + slot) * values.to(tl.float32)
    tl.store(out + token * HIDDEN + columns, total.to(out.dtype.element_ty), columns < HIDDEN)
