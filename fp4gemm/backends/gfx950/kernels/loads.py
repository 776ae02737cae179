"""Reads one K step of codes or scales, plain or in aiter's shuffle (`format.layouts`), in place.

Pointers stand at the tile's first row, so that offsets inside a tile fit 32 bits however large the tensor.
Rows from `count` on are not read and come back as anything: they only reach outputs that nobody stores.
"""

import triton
import triton.language as tl

from fp4gemm.backends.common.moe_sort import experts_of
from fp4gemm.backends.gfx950.kernels.dialects import indices


@triton.constexpr_function
def scale_row_bytes(k: int, shuffled: bool) -> int:
    return (k + 255) // 256 * 8 if shuffled else k // 32


@triton.jit
def scale_offsets(rows: tl.tensor, blocks: tl.tensor, k: tl.constexpr) -> tl.tensor:
    """Where activations' scales lie: in runs of 32 rows by 8 blocks, so that a step reads few cache lines."""
    return (rows >> 5) * (32 * scale_row_bytes(k, True)) + (rows & 31) * 8 + (blocks // 8 * 256 + blocks % 8)


@triton.jit
def activation_rows(places: tl.tensor, which: tl.tuple) -> tl.tuple:
    """The rows of x that fill these places of a tile, and whether they exist."""
    rows = which[0] + places
    if len(which) == 3:
        if which[2].dtype.is_ptr():
            rows = tl.load(which[2] + tl.minimum(rows, which[0] + which[1] - 1))
        else:
            rows = (which[2] >> 4 * (places & 15)).to(tl.int32) & 15
    return rows, places < which[1]


@triton.jit
def without_padding(scales: tl.tensor, step: tl.tensor, loop: tl.constexpr) -> tl.tensor:
    """Scales past the end of K may be 255, which makes NaN even of zeros."""
    if loop.k % loop.block_k:
        if loop.slices > 1:
            step = step * loop.slices + indices(scales, 0)[:, None] // (loop.block_n // loop.slices)
        scales = tl.where(indices(scales, 1)[None, :] < loop.k // 32 - step * scales.shape[1], scales, 0)
    return scales


@triton.jit
def load_activation_scales(
    scales: tl.tensor, rows: tl.tensor, mask: tl.tensor, step: tl.tensor, loop: tl.constexpr
) -> tl.tensor:
    blocks = step * (loop.block_k // 32) + tl.arange(0, loop.block_k // 32)[None, :]
    mask = mask[:, None] & (blocks < (loop.k + 255) // 256 * 8)
    return without_padding(tl.load(scales + scale_offsets(rows[:, None], blocks, loop.k), mask), step, loop)


@triton.jit
def load_step(
    base: tl.tensor,
    rows: tl.tensor,
    mask: tl.tensor,
    step: tl.tensor,
    width: tl.constexpr,
    length: tl.constexpr,
) -> tl.tensor:
    """[rows, width]: the `step`-th run of `width` elements in rows of `length`, with zeros past the end."""
    return _load_inside(
        base,
        rows[:, None] * length,
        tl.arange(0, width),
        mask[:, None],
        step * width,
        width,
        length,
        False,
    )


@triton.jit
def _load_inside(
    base: tl.tensor,
    row_offsets: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    start: tl.tensor,
    width: tl.constexpr,
    length: tl.constexpr,
    non_temporal: tl.constexpr,
) -> tl.tensor:
    cache: tl.constexpr = ".cg" if non_temporal else ""
    pointers = base + start + (row_offsets + columns)
    if length % width:
        tile = tl.load(pointers, mask & (columns < length - start), other=0, cache_modifier=cache)
    else:
        tile = tl.load(pointers, mask, cache_modifier=cache)
    return tile


@triton.jit
def _load_runs(
    base: tl.tensor,
    rows: tl.tensor,
    mask: tl.tensor,
    step: tl.tensor,
    run: tl.tensor,
    runs: tl.constexpr,
    group: tl.constexpr,
    row_bytes: tl.constexpr,
    non_temporal: tl.constexpr,
) -> tl.tensor:
    """[groups, runs, bytes] of a shuffle, in which each group of rows is one line of runs.

    A run is one wave's load, and waves take neighbouring groups. So the bytes can arrive in the very lanes
    where the MFMA wants them, and the compiler can undo the shuffle without moving them.
    """
    width: tl.constexpr = runs * run.shape[0]
    columns = tl.arange(0, runs)[None, :, None] * run.shape[0] + run[None, None, :]
    row_offsets, mask = rows[:, None, None] * row_bytes, mask[:, None, None]
    return _load_inside(
        base, row_offsets, columns, mask, step * width, width, group * row_bytes, non_temporal
    )


@triton.jit
def weight_rows(places: tl.tensor, count: tl.tensor, loop: tl.constexpr) -> tl.tuple:
    """The rows that fill these places of a tile, and whether they exist."""
    if loop.slices > 1:
        places %= loop.block_n // loop.slices
    rows = places
    if loop.pair_distance:
        half: tl.constexpr = loop.block_n // loop.slices // 2
        rows = places % half + places // half * loop.pair_distance
        places %= half
    return rows, places < (count if loop.ragged_n else loop.block_n)


@triton.jit
def gathered_rows(places: tl.tensor, which: tl.tuple) -> tl.tuple:
    """The same where each slot has 32 places. `which` is (routing, first slot, stop, experts, height)."""
    experts = experts_of(which[0], which[1] + places // 32, which[2], which[3])
    return experts.to(tl.int64) * which[4] + places % 32, experts < which[3]


@triton.jit
def load_weight_codes(codes: tl.tensor, count: tl.tensor, step: tl.tensor, loop: tl.constexpr) -> tl.tensor:
    """[block_n, block_k / 2]."""
    width: tl.constexpr = loop.block_k // 2
    if loop.shuffled_weights:
        # A run is 16 rows by 128 values. A wave multiplies the two groups of 16 that share their scales.
        strips: tl.constexpr = loop.block_n // 32
        groups = tl.arange(0, 2 * strips)
        rows, mask = weight_rows(groups % strips * 32 + groups // strips * 16, count, loop)
        run = tl.arange(0, 1024)
        tile = _load_runs(codes, rows, mask, step, run, width // 64, 16, loop.k // 2, loop.non_temporal)
        tile = tile.reshape(2, strips, width // 64, 4, 16, 16).permute(1, 0, 4, 2, 3, 5)
    else:
        rows, mask = weight_rows(tl.arange(0, loop.block_n), count, loop)
        row_offsets, columns = rows[:, None] * (loop.k // 2), tl.arange(0, width)
        tile = _load_inside(
            codes, row_offsets, columns, mask[:, None], step * width, width, loop.k // 2, loop.non_temporal
        )
    return tile.reshape(loop.block_n, width)


@triton.jit
def _load_shuffled_scales(
    scales: tl.tensor, rows: tl.tensor, mask: tl.tensor, step: tl.tensor, loop: tl.constexpr
) -> tl.tensor:
    """[32 * strips, block_k / 32] for the strips of 32 rows that start at `rows`. A run is 32 rows by 8."""
    strips: tl.constexpr = rows.shape[0]
    blocks: tl.constexpr = loop.block_k // 32
    row_bytes: tl.constexpr = scale_row_bytes(loop.k, True)
    if blocks >= 8:
        run = tl.max_contiguous(tl.arange(0, 256), 4)
        tile = _load_runs(scales, rows, mask, step, run, blocks // 8, 32, row_bytes, False)
        tile = tile.reshape(strips, blocks // 8, 4, 16, 2, 2).permute(0, 5, 3, 1, 4, 2)
    else:
        # A step of 128 takes two bytes from each dword of a run.
        half_run = tl.arange(0, 128) // 2 * 4 + tl.arange(0, 128) % 2
        scales += step // 2 * 256 + step % 2 * 2
        tile = tl.load(scales + (rows[:, None] * row_bytes + half_run), mask[:, None])
        tile = tile.reshape(strips, 4, 16, 2).permute(0, 3, 2, 1)
    return without_padding(tile.reshape(32 * strips, blocks), step, loop)


@triton.jit
def load_weight_scales(scales: tl.tensor, count: tl.tensor, step: tl.tensor, loop: tl.constexpr) -> tl.tensor:
    """[block_n, block_k / 32]."""
    if loop.shuffled_weights:
        rows, mask = weight_rows(tl.arange(0, loop.block_n // 32) * 32, count, loop)
        tile = _load_shuffled_scales(scales, rows, mask, step, loop)
    else:
        rows, mask = weight_rows(tl.arange(0, loop.block_n), count, loop)
        tile = load_step(scales, rows, mask, step, loop.block_k // 32, loop.k // 32)
    return tile
