"""MoE's two GEMMs and its sum, on rows sorted by expert (`moe_sort`).

One GEMM program takes one tile of rows, all of one expert, and block_n rows of that expert's weights. A tile
that fits the light block_m runs the K loop at that size, and any other at the busy size. Neighbouring
programs take neighbouring weights, so a busy expert's work spreads over every die.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice

from fp4gemm.backends.gfx950.kernels.convert import quantize_tile
from fp4gemm.backends.gfx950.kernels.k_loop import activations_at, multiply_tile, weights_at

COMBINED_AT_ONCE = tl.constexpr(1024)


class SwiGLUSpec(NamedTuple):
    alpha: float
    limit: float | None
    up_offset: float


@triton.jit
def _store_tile(
    matrix: tl.tensor, width: tl.constexpr, tile: tl.tuple, first_column: tl.tensor, values: tl.tensor
) -> None:
    _, first_row, count = tile
    rows, columns = tl.arange(0, values.shape[0])[:, None], tl.arange(0, values.shape[1])
    present = rows < count
    if width % values.shape[1]:
        present &= columns < width - first_column
    tl.store(
        matrix + (first_row.to(tl.int64) * width + first_column) + (rows * width + columns), values, present
    )


@triton.jit
def _add_bias(total: tl.tensor, bias: tl.tensor, first: tl.tensor, count: tl.tensor) -> tl.tensor:
    if bias is not None:
        columns = tl.arange(0, total.shape[1])
        total += tl.load(bias + first + columns, columns < count).to(tl.float32)
    return total


@triton.jit
def _swiglu(gate: tl.tensor, up: tl.tensor, activation: tl.constexpr) -> tl.tensor:
    """Spelled as the reference spells it, with an accurate exp and division: one ulp can flip an FP4 code."""
    if activation.limit is not None:
        gate = tl.where(gate > activation.limit, activation.limit, gate)  # unlike minimum, this keeps NaN
        up = tl.where(up > activation.limit, activation.limit, up)
        up = tl.where(up < -activation.limit, -activation.limit, up)
    sigmoid = tl.div_rn(1.0, 1.0 + libdevice.exp(gate * -activation.alpha))
    return gate * sigmoid * (up + activation.up_offset)


@triton.jit
def _gate_up_tile(
    operands: tl.tuple,
    tile: tl.tuple,
    column_tile: tl.tensor,
    block_m: tl.constexpr,
    loop: tl.constexpr,
    activation: tl.constexpr,
    dtype: tl.constexpr,
) -> None:
    x, token_of_row, w, hidden = operands[0], operands[1], operands[2], operands[4]
    expert, first_row, count = tile
    inter: tl.constexpr = loop.pair_distance
    width: tl.constexpr = loop.block_n // 2
    quantizer: tl.constexpr = loop.quantizer
    first, rows = column_tile * width, tl.arange(0, block_m)
    tokens = tl.load(token_of_row + first_row + rows, rows < count, other=0)
    gate_row = expert * 2 * inter + first
    total = multiply_tile(
        x, tokens, count, weights_at(w, gate_row, loop), inter - first, 0, tl.cdiv(loop.k, loop.block_k), loop
    )
    gate, up = total.reshape(block_m, 2, width).permute(0, 2, 1).split()
    gate = _add_bias(gate, operands[3], gate_row, inter - first)
    up = _add_bias(up, operands[3], gate_row + inter, inter - first)
    values = _swiglu(gate, up, activation).to(dtype)
    parts = quantize_tile(values, quantizer) if quantizer.bits < 16 or quantizer.rotates else (values,)
    for part in tl.static_range(len(parts)):
        # Codes, scales and values each have their own number of elements for a block.
        _store_tile(
            hidden[part],
            inter * parts[part].shape[1] // width,
            tile,
            column_tile * parts[part].shape[1],
            parts[part],
        )


@triton.jit
def _down_tile(
    hidden: tl.tuple,
    w: tl.tuple,
    bias: tl.tensor,
    results: tl.tensor,
    tile: tl.tuple,
    column_tile: tl.tensor,
    n: tl.constexpr,
    block_m: tl.constexpr,
    loop: tl.constexpr,
) -> None:
    expert, first_row, count = tile
    first = column_tile * loop.block_n
    total = multiply_tile(
        activations_at(hidden, first_row, loop),
        tl.arange(0, block_m),
        count,
        weights_at(w, expert * n + first, loop),
        n - first,
        0,
        tl.cdiv(loop.k, loop.block_k),
        loop,
    )
    _store_tile(results, n, tile, first, _add_bias(total, bias, expert * n + first, n - first))


@triton.jit
def _find_tile(slots: tl.tuple, column_tiles: tl.constexpr) -> tl.tuple:
    """This program's (expert, first row, rows) and its tile of columns. A spare program gets no rows."""
    index = tl.program_id(0) // column_tiles
    entry = slots.tiles + 4 * index
    count = tl.where(index < tl.load(slots.tile_count), tl.load(entry + 2), 0)
    return (tl.load(entry), tl.load(entry + 1), count), tl.program_id(0) % column_tiles


@triton.jit
def fp4gemm_moe_gate_up(
    x: tl.tuple,
    slots: tl.tuple,
    w: tl.tuple,
    bias: tl.tensor,
    hidden: tl.tuple,
    light_m: tl.constexpr,
    light: tl.constexpr,
    busy_m: tl.constexpr,
    busy: tl.constexpr,
    activation: tl.constexpr,
    dtype: tl.constexpr,
) -> None:
    """Half of a tile's weight rows are gate rows, and half are the matching up rows."""
    tile, column_tile = _find_tile(slots, (2 * light.pair_distance + light.block_n - 1) // light.block_n)
    operands = x, slots.token_of_row, w, bias, hidden
    if busy_m > light_m and tile[2] > light_m:
        _gate_up_tile(operands, tile, column_tile, busy_m, busy, activation, dtype)
    elif tile[2] > 0:
        _gate_up_tile(operands, tile, column_tile, light_m, light, activation, dtype)


@triton.jit
def fp4gemm_moe_down(
    hidden: tl.tuple,
    slots: tl.tuple,
    w: tl.tuple,
    bias: tl.tensor,
    results: tl.tensor,
    light_m: tl.constexpr,
    light: tl.constexpr,
    busy_m: tl.constexpr,
    busy: tl.constexpr,
    n: tl.constexpr,
) -> None:
    tile, column_tile = _find_tile(slots, (n + light.block_n - 1) // light.block_n)
    if busy_m > light_m and tile[2] > light_m:
        _down_tile(hidden, w, bias, results, tile, column_tile, n, busy_m, busy)
    elif tile[2] > 0:
        _down_tile(hidden, w, bias, results, tile, column_tile, n, light_m, light)


@triton.jit(do_not_specialize_on_alignment=["weights"])
def fp4gemm_moe_combine(
    results: tl.tensor,
    row_of_slot: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    n: tl.constexpr,
    top_k: tl.constexpr,
) -> None:
    """One program weights and sums a run of one token's results, in the order of its slots."""
    token = tl.program_id(0)
    columns = tl.program_id(1) * COMBINED_AT_ONCE + tl.arange(0, COMBINED_AT_ONCE)
    total = tl.zeros((COMBINED_AT_ONCE,), tl.float32)
    for choice in tl.range(top_k, loop_unroll_factor=min(top_k, 16)):
        row, weight = tl.load(row_of_slot + token * top_k + choice), tl.load(weights + token * top_k + choice)
        result = tl.load(results + row.to(tl.int64) * n + columns, (row >= 0) & (columns < n), other=0.0)
        total += tl.where(row >= 0, weight.to(tl.float32), 0.0) * result
    tl.store(out + token.to(tl.int64) * n + columns, total, columns < n)
