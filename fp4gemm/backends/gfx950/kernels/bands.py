"""The ring for a tile so large that it has its compute unit alone, with no other to fill its waits.

Its rows are multiplied in bands. Before each band the next is read from LDS, and after it comes a share of
the loads for two steps ahead. A step's one barrier stands before its last band, whose MFMAs cover the reading
of the next weights. A band past the tile's last row is skipped, so a tile costs what its rows do.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import cdna4

from fp4gemm.backends.gfx950.kernels.ring import (
    add_product,
    load,
    mfma_layout,
    multiplicand,
    operand,
    read,
    read_scales,
    read_weights,
    view,
    weight_operands,
    x_scales_operand,
)


@gluon.jit
def multiply_in_bands(
    x: gl.tuple, x_rows: gl.tuple, w: gl.tuple, w_rows: gl.tuple, stop: gl.tensor, loop: gl.constexpr
) -> gl.tensor:
    n: gl.constexpr = loop.block_n
    bands: gl.constexpr = loop.bands
    rows: gl.constexpr = loop.block_m // bands
    row_bytes: gl.constexpr = loop.block_k * loop.quantizer.bits // 8
    operands: gl.tuple = weight_operands(w, w_rows, loop)
    if len(x) == 2:
        operands += (x_scales_operand(x[1], x_rows, loop),)
    # x comes in pieces of one load, so that MFMAs can stand between them.
    piece: gl.constexpr = min(loop.block_m, max(rows, 16 * loop.lanes // row_bytes))
    for top in gl.static_range(0, bands * rows, piece):
        which = (x_rows[0] + top, x_rows[1] - top) + x_rows[2:]  # noqa: RUF005, as Triton has no `*`
        operands += (operand(x[0], which, "x", piece, row_bytes, loop),)
    # Steps of 128 go in pairs. The first of a pair loads the scales of both.
    paired: gl.constexpr = 2 if loop.block_k == 128 else 1
    for stage in gl.static_range(2):
        _load_share(operands, 0, 1, stage, stage, stage % paired, True, loop)
        cdna4.async_copy.commit_group()
    totals: gl.tuple = (gl.zeros((rows, n), gl.float32, mfma_layout(loop)),) * bands
    dtype: gl.constexpr = x[0].dtype.element_ty

    cdna4.async_copy.wait_group(1)
    at, before = 0, 2
    weights = read_weights(operands[0][0].index(at), operands[1][0].index(at), 0, loop)
    coming = _read_band(operands, 0, (at, at), 0, dtype, loop)
    gl.assume(stop > 0)
    for turn in range((stop + paired - 1) // paired):
        for second in gl.static_range(paired):
            step = turn * paired + second
            count = gl.where(step < stop, x_rows[1], 0) if loop.steps % paired else x_rows[1]
            held = multiplicand(weights, loop)
            sums: gl.tuple = ()
            for band in gl.static_range(bands):
                parts, total = coming, totals[band]
                if band < bands - 1:
                    coming = _read_band(operands, band + 1, (at, before if second else at), step, dtype, loop)
                else:
                    cdna4.async_copy.commit_group()
                    cdna4.async_copy.wait_group(1)
                    at, before = gl.where(at == 2, 0, at + 1), at
                    scales_at = before if second < paired - 1 else at
                    weights = read_weights(
                        operands[0][0].index(at), operands[1][0].index(scales_at), step + 1, loop
                    )
                    coming = _read_band(operands, 0, (at, scales_at), step + 1, dtype, loop)
                # If this wait were inside the branch, the compiler would repeat it after.
                finish(parts[len(parts) - 1])
                if band * rows < count:
                    total = add_product(total, parts, held, loop)
                if band < bands - 1:
                    _load_share(operands, band, bands - 1, before, step + 2, second, step + 2 < stop, loop)
                sums += (total,)
            totals = sums
    cdna4.async_copy.wait_group(0)
    return gl.convert_layout(stacked(totals), mfma_layout(loop), assert_trivial=True)


@gluon.jit
def _load_share(
    operands: gl.tuple,
    share: gl.constexpr,
    shares: gl.constexpr,
    stage: gl.tensor,
    step: gl.tensor,
    second: gl.constexpr,
    wanted: gl.tensor,
    loop: gl.constexpr,
) -> None:
    for index in gl.static_range(share * len(operands) // shares, (share + 1) * len(operands) // shares):
        if index == 0 or index > 1 + (loop.quantizer.bits < 16):
            load(
                operands[index], stage, step, wanted, ".cg" if loop.non_temporal and index == 0 else "", loop
            )
        elif not second:
            load(operands[index], stage, step >> 1 if loop.block_k == 128 else step, wanted, "", loop)


@gluon.jit
def _read_band(
    operands: gl.tuple,
    band: gl.constexpr,
    stages: gl.tuple,
    step: gl.tensor,
    dtype: gl.constexpr,
    loop: gl.constexpr,
) -> gl.tuple:
    """A band of x, and any scales, each from its own stage."""
    rows: gl.constexpr = loop.block_m // loop.bands
    scaled: gl.constexpr = loop.quantizer.bits < 16
    piece: gl.constexpr = operands[2 + scaled][0].shape[1]
    values = view(operands[2 + scaled + band * rows // piece][0].index(stages[0]), dtype, True)
    parts: gl.tuple = (read(values.slice(band * rows % piece, rows), 0, 16 if scaled else 32, loop),)
    if scaled:
        parts += (read_scales(operands[2][0].index(stages[1]).slice(band * rows, rows), 0, step, loop),)
    return parts


@gluon.jit
def finish(tile: gl.tensor) -> None:
    """Emits nothing. But the tile must be ready here, and no access to memory moves across."""
    words = tile.to(gl.uint32) if tile.dtype == gl.uint8 else tile
    gl.inline_asm_elementwise("", "=v,v", (words,), words.dtype, False, 32 // words.dtype.primitive_bitwidth)


@gluon.jit
def stacked(tiles: gl.tuple) -> gl.tensor:
    if len(tiles) == 1:
        return tiles[0]
    else:
        top, bottom = stacked(tiles[: len(tiles) // 2]), stacked(tiles[len(tiles) // 2 :])
        return gl.join(top, bottom).permute(2, 0, 1).reshape(2 * top.shape[0], top.shape[1])
