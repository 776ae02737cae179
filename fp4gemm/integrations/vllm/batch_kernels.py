"""Between [experts, capacity, H] with a count for each expert, and a list of tokens with one expert each.

A fixed number of programs take turns at the rows that hold tokens, so padding is neither read nor written.
"""

import torch
import triton
import triton.language as tl

_PROGRAMS = 1024
_IDS = tl.constexpr(256)  # that a program writes at once


@triton.jit(do_not_specialize=["capacity", "rows"], do_not_specialize_on_alignment=["counts"])
def fp4gemm_number_rows(
    counts: tl.tensor, weights: tl.tensor, ids: tl.tensor, capacity: tl.int32, rows: tl.int32
) -> None:
    row = tl.program_id(0) * _IDS + tl.arange(0, _IDS)
    count = tl.load(counts + row // capacity, row < rows)
    tl.store(ids + row, tl.where(row % capacity < count, row // capacity, -1), row < rows)
    tl.store(weights + row, 1.0, row < rows)


@triton.jit(do_not_specialize=["capacity", "rows"], do_not_specialize_on_alignment=["counts"])
def fp4gemm_move_rows(
    batches: tl.tensor,
    counts: tl.tensor,
    listed: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    capacity: tl.int32,
    rows: tl.int32,
    experts: tl.constexpr,
    hidden: tl.constexpr,
) -> None:
    """Into the list, with its weights and ids. Without those, back out of it."""
    each_expert = tl.arange(0, triton.next_power_of_2(experts))
    sizes = tl.minimum(tl.load(counts + each_expert, each_expert < experts, other=0).to(tl.int32), capacity)
    ends, tokens = tl.cumsum(sizes, 0), tl.minimum(tl.sum(sizes), rows)
    columns = tl.arange(0, triton.next_power_of_2(hidden))
    for row in range(tl.program_id(0), tokens, tl.num_programs(0)):
        expert, place = tl.sum((ends <= row).to(tl.int32)), row - tl.sum(tl.where(ends <= row, sizes, 0))
        in_batch = batches + (expert.to(tl.int64) * capacity + place) * hidden + columns
        in_list = listed + tl.cast(row, tl.int64) * hidden + columns
        if ids is None:
            tl.store(in_batch, tl.load(in_list, columns < hidden), columns < hidden)
        else:
            tl.store(in_list, tl.load(in_batch, columns < hidden), columns < hidden)
            tl.store(ids + row, expert)
    if ids is not None:
        for first in range(tl.program_id(0) * _IDS, rows, tl.num_programs(0) * _IDS):
            these = first + tl.arange(0, _IDS)
            tl.store(ids + these, -1, (these >= tokens) & (these < rows))
            tl.store(weights + these, 1.0, these < rows)


def number_rows(counts: torch.Tensor, capacity: int, weights: torch.Tensor, ids: torch.Tensor) -> None:
    """The list's weights and ids, if the batches themselves are taken as the list."""
    fp4gemm_number_rows[(triton.cdiv(len(ids), _IDS.value),)](counts, weights, ids, capacity, len(ids))


def move_rows(
    batches: torch.Tensor,
    counts: torch.Tensor,
    listed: torch.Tensor,
    weights: torch.Tensor | None = None,
    ids: torch.Tensor | None = None,
) -> None:
    experts, capacity, hidden = batches.shape
    fp4gemm_move_rows[(min(len(listed), _PROGRAMS),)](
        batches, counts, listed, weights, ids, capacity, len(listed), experts, hidden, num_warps=8
    )
