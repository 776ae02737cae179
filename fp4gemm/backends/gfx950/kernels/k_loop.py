"""The K loop that `direct`, `split_k`, `two_pass` and both MoE stages share, and the store after it.

With `lds_stages` it is `ring`'s. Without, Triton pipelines it: that form takes any tile, layout and GPU.
"""

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl

from fp4gemm.backends.gfx950.kernels.bands import multiply_in_bands
from fp4gemm.backends.gfx950.kernels.convert import bf16_parts, dequantize_tile, quantize_pairs
from fp4gemm.backends.gfx950.kernels.dialects import indices, is_gluon
from fp4gemm.backends.gfx950.kernels.loads import (
    activation_rows,
    load_activation_scales,
    load_step,
    load_weight_codes,
    load_weight_scales,
    scale_row_bytes,
)
from fp4gemm.backends.gfx950.kernels.ring import multiply_through_ring, run_layout


@triton.jit
def multiply_tile(
    x: tl.tuple, x_rows: tl.tuple, w: tl.tuple, w_rows: tl.tuple, loop: tl.constexpr
) -> tl.tensor:
    """The fp32 product of a tile of x and a tile of w, over the split of K that the grid's second axis names.

    x is (values,) or (codes, scales). The rows of each are (first, count), and w's first is a multiple of 32.
    x's are gathered if a third item points to their numbers, or is an int64 with one in each hex digit.
    In the ring w's may be gathered too, 32 from each of some slots' experts: see `gathered_rows`.
    """
    row = w_rows[0].to(tl.int64)
    w = w[0] + row * (loop.k // 2), w[1] + row * scale_row_bytes(loop.k, loop.shuffled_weights)
    if len(x_rows) == 2:
        row = x_rows[0].to(tl.int64) & -32
        if len(x) == 2:
            x = x[0] + row * (loop.k * loop.quantizer.bits // 8), x[1] + row * scale_row_bytes(loop.k, True)
        else:
            x = (x[0] + row * loop.k,)
        x_rows = x_rows[0] & 31, x_rows[1]
    all_steps: tl.constexpr = triton.cdiv(loop.k, loop.block_k * loop.slices)
    # Where LLVM can count the ring's steps it unrolls them all, and code is slow to fetch.
    counted: tl.constexpr = loop.steps == all_steps and (loop.steps == 1 or not loop.lds_stages)
    first = 0 if counted else tl.program_id(1) * loop.steps
    stop = (
        tl.minimum(first + loop.steps, all_steps)
        if loop.ragged_split or loop.lds_stages
        else first + loop.steps
    )
    if loop.bands > 1:
        total = multiply_in_bands(x, x_rows, w, w_rows[1:], stop, loop)
    elif loop.lds_stages:
        total = multiply_through_ring(x, x_rows, w, w_rows[1:], first, stop, loop)
    else:
        total = _multiply_in_steps(x, x_rows, w, w_rows[1], first, stop, loop)
    return total


@triton.jit
def _multiply_in_steps(
    x: tl.tuple,
    x_rows: tl.tuple,
    w: tl.tuple,
    w_count: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    loop: tl.constexpr,
) -> tl.tensor:
    block_m: tl.constexpr = loop.block_m
    quantizer: tl.constexpr = loop.quantizer
    bits: tl.constexpr = quantizer.bits
    rows, mask = activation_rows(tl.arange(0, block_m), x_rows)
    if loop.fused:
        # A masked load of x becomes a branch. So the rows that a tile lacks repeat one that it has.
        rows, mask = (
            tl.where(mask, rows, x_rows[0] if len(x_rows) == 2 else 0),
            tl.full(mask.shape, True, tl.int1),
        )
    two_parts: tl.constexpr = bits == 16 and x[0].dtype.element_ty == tl.float16
    block_n: tl.constexpr = loop.block_n
    # With 16 rows, and 32 columns a wave, the weights go straight to the MFMA's registers. So a shorter tile
    # is repeated. Triton 3.6 can crash on that in steps of 128.
    direct: tl.constexpr = bits < 16 and loop.scaled_mfma and 2 * block_n >= loop.lanes and loop.block_k > 128
    repeats: tl.constexpr = max(16 // block_m, 1) if direct else 1
    total = tl.zeros(((1 + two_parts) * repeats * block_m, block_n), tl.float32)
    for index in range(stop - first):
        step = first + index
        if len(x) == 2:
            codes = load_step(x[0], rows, mask, step, loop.block_k * bits // 8, loop.k * bits // 8)
            scales = load_activation_scales(x[1], rows, mask, step, loop)
        elif loop.fused:
            dwords = x[0].to(tl.pointer_type(tl.uint32), bitcast=True)
            pairs = load_step(dwords, rows, mask, step, loop.block_k // 2, loop.k // 2)
        else:
            values = load_step(x[0], rows, mask, step, loop.block_k, loop.k)
        # Loads land in order, and every MFMA needs the scales.
        w_scales = load_weight_scales(w[1], w_count, step, loop)
        w_codes = load_weight_codes(w[0], w_count, step, loop)
        if bits == 16:
            if loop.fused:
                values = quantize_pairs(pairs, x[0].dtype.element_ty, quantizer)[0]
            if two_parts:
                leading, rest = bf16_parts(values)
                values = tl.join(leading, rest).permute(2, 0, 1).reshape(2 * block_m, loop.block_k)
            if loop.scaled_mfma:
                # fast_math only drops a test for scale 255, which the conversion reads as NaN anyway.
                total = tl.dot_scaled(
                    values, None, "bf16", w_codes.T, w_scales, "e2m1", total, fast_math=True
                )
        else:
            if loop.fused:
                codes, scales = quantize_pairs(pairs, x[0].dtype.element_ty, quantizer)
            if loop.scaled_mfma:
                if repeats > 1:
                    codes, scales = _repeat_rows(codes, repeats), _repeat_rows(scales, repeats)
                x_format: tl.constexpr = "e2m1" if bits == 4 else "e4m3"
                total = tl.dot_scaled(codes, scales, x_format, w_codes.T, w_scales, "e2m1", total)
            else:
                values = dequantize_tile(codes, scales)
        if not loop.scaled_mfma:
            # Where Triton emulates dot_scaled it reads scale 0 as zero, so this decodes for itself.
            total = tl.dot(values, dequantize_tile(w_codes, w_scales).T, total)
    return tl.sum(total.reshape(2, block_m, block_n), 0) if two_parts else total


@triton.jit
def _repeat_rows(tile: tl.tensor, times: tl.constexpr) -> tl.tensor:
    return (
        tile[None]
        .broadcast_to(times, tile.shape[0], tile.shape[1])
        .reshape(times * tile.shape[0], tile.shape[1])
    )


@triton.jit
def add_bias(total: tl.tensor, bias: tl.tensor, first: tl.tensor, count: tl.tensor) -> tl.tensor:
    if bias is not None:
        columns = indices(total, 1)[None, :]
        total += tl.load(bias + first + columns, columns < count).to(tl.float32)
    return total


@triton.jit
def in_runs(tile: tl.tensor, run: tl.constexpr, width: tl.constexpr) -> tl.tensor:
    """Neighbouring lanes get neighbouring runs of a row. Triton sees to that by itself, and Gluon is told."""
    return gl.convert_layout(tile, run_layout(run, width, gl.num_warps())) if is_gluon(tile.type) else tile


@triton.jit
def store_tile(
    corner: tl.tensor, stride: tl.tensor, tile: tl.tensor, height: tl.tensor, width: tl.tensor
) -> None:
    """Stores the part of the tile that lies within height x width."""
    rows, columns = indices(tile, 0)[:, None], indices(tile, 1)[None, :]
    tl.store(corner + (rows * stride + columns), tile, (rows < height) & (columns < width))
