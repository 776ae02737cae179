"""Adds up each token's fp32 rows, always in the same order: the splits of K, or a MoE layer's experts."""

import torch
import triton
import triton.language as tl

from fp4gemm.format.layouts import ceil_div

_COLUMNS = tl.constexpr(512)


@triton.jit(do_not_specialize_on_alignment=["weights"])
def fp4gemm_combine(
    rows: tl.tensor,
    row_of_slot: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    n: tl.constexpr,
    slots: tl.constexpr,
    padded: tl.constexpr,
) -> None:
    column_tiles: tl.constexpr = (n + _COLUMNS - 1) // _COLUMNS
    token = (tl.program_id(0) // column_tiles).to(tl.int64)
    columns = tl.program_id(0) % column_tiles * _COLUMNS + tl.arange(0, _COLUMNS)
    if padded and tl.load(row_of_slot + token) < 0:
        return
    total = tl.zeros((_COLUMNS,), tl.float32)
    for choice in tl.range(slots, loop_unroll_factor=min(slots, 16)):
        slot = token * slots + choice
        row = slot if row_of_slot is None else tl.load(row_of_slot + slot).to(tl.int64)
        values = tl.load(rows + row * n + columns, (row >= 0) & (columns < n), other=0.0)
        if weights is not None:
            values *= tl.where(row >= 0, tl.load(weights + slot).to(tl.float32), 0.0)
        total += values
    if bias is not None:
        total += tl.load(bias + columns, columns < n).to(tl.float32)
    tl.store(out + token * n + columns, total, columns < n)


def combine_rows(
    out: torch.Tensor,
    rows: torch.Tensor,
    slots: int,
    *,
    row_of_slot: torch.Tensor | None = None,
    weights: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    padded: bool = False,
) -> None:
    """Each token has `slots` rows: consecutive ones, or those that `row_of_slot` names, where -1 is none.

    If they are `padded`, each has one slot, and a token with no row is not written.
    """
    tokens, n = out.shape
    fp4gemm_combine[(tokens * ceil_div(n, _COLUMNS.value),)](
        rows, row_of_slot, weights, bias, out, n, slots, padded
    )
