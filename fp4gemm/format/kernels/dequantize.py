"""`dequantize` as one kernel. A program decodes 16 rows of 8 blocks, with the bits that torch would give."""

import torch
import triton
import triton.language as tl

from fp4gemm.format.kernels.reader import read_blocks, stored_rows
from fp4gemm.format.layouts import LAYOUTS, ceil_div
from fp4gemm.format.rotation import ROTATION_FACTOR
from fp4gemm.format.rounding import BLOCK
from fp4gemm.format.tensor import MXFP4Tensor

_ROWS, _BLOCKS = tl.constexpr(16), tl.constexpr(8)
# A window of columns starts on a multiple of this.
WINDOW_STEP = _BLOCKS.value * BLOCK
_ROTATION_FACTOR = tl.constexpr(ROTATION_FACTOR)


@triton.jit
def rotate_tile(values: tl.tensor) -> tl.tensor:
    """`format.rotation.rotate_blocks`, on a tile of fp32 or fp64 whose last axis is whole blocks."""
    blocks = values.reshape(values.numel // 32, 32)
    for _ in tl.static_range(5):
        # Sums first, then differences: five such rounds leave every value in its own place.
        low, high = blocks.reshape(blocks.shape[0], 16, 2).split()
        blocks = tl.join(low + high, low - high).permute(0, 2, 1).reshape(blocks.shape)
    return blocks.reshape(values.shape) * tl.full((), _ROTATION_FACTOR, values.dtype)


@triton.jit
def dequantize_tile(
    w: tl.tuple,
    out: tl.tensor,
    tile: tl.tensor,
    n: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    first_block: tl.tensor,
    width: tl.tensor,
    addressing: tl.constexpr,
    rotates: tl.constexpr,
) -> None:
    column_tiles = tl.cdiv(width, 32 * _BLOCKS)
    row = (tile // column_tiles).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    block = tile % column_tiles * _BLOCKS
    flat = first_row + tl.minimum(row, rows - 1)
    if addressing.row_multiple > 1:
        flat = stored_rows(flat // n, flat % n, n, addressing)
    first = tl.multiple_of(first_block + block, _BLOCKS)
    words, scales = read_blocks(w, flat, first, _BLOCKS, addressing, streams=True)

    exact: tl.constexpr = tl.float64 if out.dtype.element_ty == tl.float64 else tl.float32
    codes = words[:, :, None] >> 4 * tl.arange(0, 8)
    # An e2m1 code in fp32's sign bit and bits 22 to 24 is its value times 2^-126.
    values = ((codes & 7) << 22 | (codes & 8) << 28).to(tl.float32, bitcast=True) * 2.0**126
    # The top mantissa bit turns scale 0 into the subnormal 2^-127, and scale 255 into NaN.
    factors = scales.to(tl.uint32) << 23 | tl.where((scales == 0) | (scales == 255), 1 << 22, 0)
    values = values.reshape(_ROWS, _BLOCKS, 32).to(exact)
    values *= factors.to(tl.float32, bitcast=True).to(exact)[:, :, None]
    if rotates:
        values = rotate_tile(values)
    columns = 32 * block + tl.arange(0, 32 * _BLOCKS)
    mask = (row < rows)[:, None] & (columns < width)
    tl.store(out + row[:, None] * width + columns, values.reshape(_ROWS, 32 * _BLOCKS), mask)


@triton.jit(do_not_specialize=["n", "first_row", "rows"])
def fp4gemm_dequantize(
    w: tl.tuple,
    out: tl.tensor,
    n: tl.int32,
    first_row: tl.int64,
    rows: tl.int64,
    first_block: tl.int32,
    width: tl.int32,
    addressing: tl.constexpr,
    rotates: tl.constexpr,
) -> None:
    dequantize_tile(w, out, tl.program_id(0), n, first_row, rows, first_block, width, addressing, rotates)


def tile_count(rows: int, width: int) -> int:
    return ceil_div(rows, _ROWS.value) * ceil_div(width, WINDOW_STEP)


def dequantize_into(out: torch.Tensor, w: MXFP4Tensor, first_row: int = 0, first_column: int = 0) -> None:
    """Fills a contiguous matrix from a window of w, whose rows are counted through all its matrices."""
    (rows, width), (n, k) = out.shape, w.shape[-2:]
    with torch.cuda.device(out.get_device()):
        fp4gemm_dequantize[(tile_count(rows, width),)](
            (w.data, w.scales),
            out,
            *(n, first_row, rows, first_column // BLOCK, width),
            LAYOUTS[w.layout].addressing(k),
            w.rotation is not None,
            enable_fp_fusion=False,
        )
