"""MoE's two GEMMs and its sum, on rows sorted by expert (`moe_sort`).

One GEMM program takes one tile of rows, all of one expert, and block_n rows of that expert's weights. A tile
that fits the light block_m runs the K loop at that size, and any other at the busy size. Neighbouring
programs take neighbouring weights, so a busy expert's work spreads over every die.
"""

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl

from fp4gemm.backends.common.moe_activation import activate
from fp4gemm.backends.common.moe_sort import find_tile
from fp4gemm.backends.gfx950.kernels.convert import quantize_tile
from fp4gemm.backends.gfx950.kernels.dialects import indices
from fp4gemm.backends.gfx950.kernels.k_loop import add_bias, in_runs, multiply_tile, store_tile
from fp4gemm.backends.gfx950.kernels.loads import scale_offsets
from fp4gemm.backends.gfx950.kernels.ring import parked_in_slabs, run_layout

COMBINED_AT_ONCE = tl.constexpr(512)
PIECE_ROWS = tl.constexpr(16)  # a fused combine's tile


@triton.jit
def place_in_grid(program: tl.tensor, column_tiles: tl.constexpr, order: tl.constexpr) -> tl.tuple:
    """A program's tile of rows and of columns. Programs are dealt to the 8 dies in turn.

    A die takes `run` neighbouring tiles of rows at once, so that those of one expert share weights in its L2.
    With `whole_rows` it takes all their columns in a row, so that no other die fetches those rows of x.
    """
    program = program.to(tl.uint32)
    run: tl.constexpr = order.run
    turn, die = program // (8 * run), program % 8
    if order.whole_rows:
        group = (turn // column_tiles * 8 + die) * column_tiles + turn % column_tiles
    else:
        group = turn * 8 + die
    index = group // column_tiles * run + program // 8 % run
    return index.to(tl.int32), (group % column_tiles).to(tl.int32)


@triton.jit
def gate_up_tile(
    x: tl.tuple,
    token_of_row: tl.tensor,
    w: tl.tuple,
    bias: tl.tensor,
    hidden: tl.tuple,
    tile: tl.tuple,
    column_tile: tl.tensor,
    inter: tl.constexpr,
    loop: tl.constexpr,
    activation: tl.constexpr,
    dtype: tl.constexpr,
) -> None:
    expert, first_row, count = tile
    projections: tl.constexpr = 2 if loop.pair_distance else 1
    width: tl.constexpr = loop.block_n // projections
    w_rows = expert * projections * inter + column_tile * width, inter - column_tile * width
    total = multiply_tile(x, (first_row, count, token_of_row), w, w_rows, loop)
    slab: tl.constexpr = 8 * loop.lanes // width
    ring_bytes: tl.constexpr = loop.lds_stages * (loop.block_m + loop.block_n) * loop.block_k // 2
    if slab >= 16 and loop.block_m > slab and 4 * loop.block_m * loop.block_n <= ring_bytes:
        # The activation is long. As a loop it is less code to fetch, and skips the rows that a tile lacks.
        slabs = parked_in_slabs(total, slab)
        for index in range(tl.cdiv(count, slab)):
            sums = slabs.index(index).load(run_layout(8, width, loop.lanes // 64))
            rows = first_row + index * slab, count - index * slab
            store_intermediate(sums, bias, w_rows, hidden, rows, column_tile, inter, loop, activation, dtype)
    else:
        # Every lane takes a share of it, however small the tile.
        total = in_runs(total, min(8, max(1, loop.block_m * width // loop.lanes)), width)
        store_intermediate(total, bias, w_rows, hidden, tile[1:], column_tile, inter, loop, activation, dtype)


@triton.jit
def store_intermediate(
    total: tl.tensor,
    bias: tl.tensor,
    w_rows: tl.tuple,
    hidden: tl.tuple,
    x_rows: tl.tuple,
    column_tile: tl.tensor,
    inter: tl.constexpr,
    loop: tl.constexpr,
    activation: tl.constexpr,
    dtype: tl.constexpr,
) -> None:
    w_row, w_count = w_rows
    first_row, count = x_rows
    width: tl.constexpr = total.shape[1] // 2 if loop.pair_distance else total.shape[1]
    quantizer: tl.constexpr = loop.quantizer
    if loop.pair_distance:
        gate, up = total.reshape(total.shape[0], 2, width).permute(0, 2, 1).split()
        gate, up = add_bias(gate, bias, w_row, w_count), add_bias(up, bias, w_row + inter, w_count)
    else:
        up = add_bias(total, bias, w_row, w_count)
        gate = up
    values = in_runs(activate(gate, up, activation)[0].to(dtype), 8, width)
    parts: tl.tuple = (
        quantize_tile(values, quantizer) if quantizer.bits < 16 or quantizer.rotates else (values,)
    )
    stride: tl.constexpr = inter * parts[0].shape[1] // width
    first = column_tile * parts[0].shape[1]
    store_tile(hidden[0] + (first_row.to(tl.int64) * stride + first), stride, parts[0], count, stride - first)
    if quantizer.bits < 16:
        rows = indices(parts[1], 0)[:, None]
        blocks = column_tile * (width // 32) + indices(parts[1], 1)[None, :]
        mask = (rows < count) & (blocks < inter // 32)
        tl.store(hidden[1] + scale_offsets(first_row + rows, blocks, inter), parts[1], mask)


@triton.jit
def fp4gemm_moe_gate_up(
    x: tl.tuple,
    first_rows: tl.tensor,
    token_of_row: tl.tensor,
    tiles: tl.tuple,
    w: tl.tuple,
    bias: tl.tensor,
    hidden: tl.tuple,
    experts: tl.constexpr,
    inter: tl.constexpr,
    order: tl.constexpr,
    light: tl.constexpr,
    busy: tl.constexpr,
    activation: tl.constexpr,
    dtype: tl.constexpr,
) -> None:
    """Half of a tile's weight rows are gate rows, and half their up rows. It lists the work for down."""
    column_tiles: tl.constexpr = (inter + light.pair_distance + light.block_n - 1) // light.block_n
    program = tl.program_id(0)
    if len(tiles) == 2:
        # One more program for each tile, so that no GEMM waits for the listing.
        listers = tl.num_programs(0) // (column_tiles + 1)
        if program < listers:
            _list_pieces(tiles, first_rows, program, experts, busy.block_m)
            return
        program -= listers
    index, column_tile = place_in_grid(program, column_tiles, order)
    tile = find_tile(first_rows, index, experts, busy.block_m, busy.lds_stages > 0)
    if busy.block_m > light.block_m and tile[2] > light.block_m:
        gate_up_tile(x, token_of_row, w, bias, hidden, tile, column_tile, inter, busy, activation, dtype)
    elif tile[2] > 0:
        gate_up_tile(x, token_of_row, w, bias, hidden, tile, column_tile, inter, light, activation, dtype)
    if len(tiles) == 1 and column_tile == 0:
        tl.store(tiles[0] + index, tile_word(tile))


@triton.jit
def tile_word(tile: tl.tuple) -> tl.tensor:
    """One word, since down would pay a round trip for each part."""
    return tile[1].to(tl.int64) << 32 | tile[0] << 16 | tile[2]


@triton.jit
def _list_pieces(
    lists: tl.tuple,
    first_rows: tl.tensor,
    index: tl.tensor,
    experts: tl.constexpr,
    tile_rows: tl.constexpr,
) -> None:
    """For a fused combine, with no gaps between them. Each tile also empties its share of the list's end."""
    tile = find_tile(first_rows, index, experts, tile_rows, True)
    size: tl.constexpr = triton.next_power_of_2(max(experts, 64))
    others = gl.arange(0, size, gl.BlockedLayout([min(size // 64, 8)], [64], [gl.num_warps()], [0]))
    starts = tl.load(first_rows + tl.minimum(others, experts))
    stops = tl.load(first_rows + tl.minimum(others + 1, experts))
    before = tl.sum(tl.cdiv(tl.maximum(tl.minimum(stops, tile[1]) - starts, 0), PIECE_ROWS))
    note_pieces(lists, before, tile, tile_rows)
    share: tl.constexpr = tile_rows // PIECE_ROWS
    spare = index * share + gl.arange(0, share, gl.BlockedLayout([1], [64], [gl.num_warps()], [0]))
    tl.store(lists[0] + spare, 0, spare >= tl.sum(tl.cdiv(stops - starts, PIECE_ROWS)))


@triton.jit
def note_pieces(lists: tl.tuple, first_piece: tl.tensor, tile: tl.tuple, tile_rows: tl.constexpr) -> None:
    expert, first_row, count = tile
    rows = gl.arange(0, tile_rows, gl.BlockedLayout([1], [64], [gl.num_warps()], [0]))
    words = tile_word((expert, first_row + rows, count - rows))
    tl.store(lists[0] + first_piece + rows // PIECE_ROWS, words, (rows < count) & (rows % PIECE_ROWS == 0))
    tl.store(lists[1] + first_row + rows, first_piece * PIECE_ROWS + rows, rows < count)


@triton.jit
def tile_of_word(low: tl.tensor, high: tl.tensor) -> tl.tuple:
    return low >> 16, high, low & 0xFFFF


@triton.jit
def _down_tile(
    hidden: tl.tuple,
    w: tl.tuple,
    bias: tl.tensor,
    results: tl.tuple,
    tile: tl.tuple,
    column_tile: tl.tensor,
    n: tl.constexpr,
    loop: tl.constexpr,
) -> None:
    expert, first_row, count = tile
    first, row = column_tile * loop.block_n, first_row.to(tl.int64)
    width = n - first if loop.ragged_n else loop.block_n
    total = multiply_tile(hidden, (first_row, count), w, (expert * n + first, width), loop)
    total = add_bias(total, bias, expert * n + first, width)
    if len(results) == 2:
        # Each row of the tile is scaled so that its largest value lies just under 2^15.
        magnitudes = (
            tl.where(indices(total, 1)[None, :] < width, tl.abs(total), 0.0)
            if loop.ragged_n
            else tl.abs(total)
        )
        exponents = (
            tl.maximum(tl.max(magnitudes, 1, keep_dims=True).to(tl.int32, bitcast=True) >> 23 & 255, 15) - 14
        )
        total = (total * ((254 - exponents) << 23).to(tl.float32, bitcast=True)).to(tl.float16)
        stride: tl.constexpr = (n + loop.block_n - 1) // loop.block_n
        scales = (exponents << 23).to(tl.float32, bitcast=True)
        store_tile(results[1] + (row * stride + column_tile), stride, scales, count, 1)
    total = in_runs(total, 128 // total.dtype.primitive_bitwidth, loop.block_n)
    store_tile(results[0] + (row * n + first), n, total, count, width)


@triton.jit
def fp4gemm_moe_down(
    hidden: tl.tuple,
    tiles: tl.tensor,
    w: tl.tuple,
    bias: tl.tensor,
    results: tl.tuple,
    n: tl.constexpr,
    parts: tl.constexpr,
    order: tl.constexpr,
    light: tl.constexpr,
    busy: tl.constexpr,
) -> None:
    """`results` is (fp32 rows,), or fp16 rows and a power-of-two scale for each tile of each.

    Each of gate/up's tiles is cut into `parts`.
    """
    column_tiles: tl.constexpr = (n + light.block_n - 1) // light.block_n
    index, column_tile = place_in_grid(tl.program_id(0), column_tiles, order)
    word = tl.load(tiles + index // parts)
    tile = tile_of_word(word.to(tl.int32), (word >> 32).to(tl.int32))
    if parts > 1:
        skipped = index % parts * busy.block_m
        tile = tile[0], tile[1] + skipped, tl.minimum(tile[2] - skipped, busy.block_m)
    if busy.block_m > light.block_m and tile[2] > light.block_m:
        _down_tile(hidden, w, bias, results, tile, column_tile, n, busy)
    elif tile[2] > 0:
        _down_tile(hidden, w, bias, results, tile, column_tile, n, light)


@triton.jit
def _add_results(
    total: tl.tensor,
    results: tl.tuple,
    rows: tl.tuple,
    weights: tl.tensor,
    columns: tl.tensor,
    n: tl.constexpr,
    scaled_run: tl.constexpr,
) -> tl.tensor:
    """All the loads are vector loads, and come before any sum, so together they cost one round trip."""
    terms: tl.tuple = ()
    for index in tl.static_range(len(rows)):
        row = rows[index].to(tl.int64)
        mask = (columns < n) & (row >= 0)
        weight, scale = tl.load(weights + (index + columns * 0), mask, other=0.0), 1.0
        if len(results) == 2:
            scale = tl.load(
                results[1] + row * triton.cdiv(n, scaled_run) + columns // scaled_run, mask, other=0.0
            )
        terms += ((tl.load(results[0] + row * n + columns, mask, other=0.0), weight, scale),)
    for index in tl.static_range(len(rows)):
        values, weight, factor = terms[index]
        total = tl.fma(values.to(tl.float32), weight.to(tl.float32) * factor, total)
    return total


# An unspecialised pointer keeps 64-bit offsets, with which the loads of a token's slots merge.
@triton.jit(do_not_specialize=["row_of_slot"], do_not_specialize_on_alignment=["weights"])
def fp4gemm_moe_combine(
    results: tl.tuple,
    row_of_slot: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    n: tl.constexpr,
    scaled_run: tl.constexpr,
    top_k: tl.constexpr,
    padded: tl.constexpr,
) -> None:
    """One program weights and sums a run of one token's results: in fp32, in the order of its slots."""
    token = tl.program_id(0).to(tl.int64)
    if padded and tl.load(row_of_slot + token) < 0:
        return
    columns = tl.program_id(1) * COMBINED_AT_ONCE + tl.arange(0, COMBINED_AT_ONCE)
    total = tl.zeros((COMBINED_AT_ONCE,), tl.float32)
    at_once: tl.constexpr = triton.cdiv(top_k, triton.cdiv(top_k, 12))
    for first in range(0, top_k, at_once):
        rows: tl.tuple = ()
        last_row = -1
        for choice in tl.static_range(at_once):
            slot = token * top_k + tl.minimum(first + choice, top_k - 1)
            row = tl.where(first + choice < top_k, tl.load(row_of_slot + slot), -1)
            rows += (row,)
            last_row = tl.maximum(last_row, row)
        # This test also keeps the compiler from waiting for some rows before it asks for the rest.
        if last_row >= 0:
            total = _add_results(
                total, results, rows, weights + token * top_k + first, columns, n, scaled_run
            )
    tl.store(out + token * n + columns, total, columns < n)
