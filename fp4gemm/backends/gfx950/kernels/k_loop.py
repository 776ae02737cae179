"""The one K loop. `direct`, `split_k`, `two_pass` and both MoE stages differ only in what surrounds it."""

import triton
import triton.language as tl

from fp4gemm.backends.gfx950.kernels.convert import dequantize_tile, quantize_pairs, split_into_bf16
from fp4gemm.backends.gfx950.kernels.loads import (
    load_shuffled_scales,
    load_step,
    load_weight_codes,
    load_weight_scales,
    scale_row_bytes,
)


@triton.jit
def activations_at(x: tl.tuple, row: tl.tensor, loop: tl.constexpr) -> tl.tuple:
    """(values,) or (codes, scales), moved on to a row. Shuffled scales move by multiples of 32."""
    row = row.to(tl.int64)
    if len(x) == 2:
        moved: tl.tuple = (
            x[0] + row * (loop.k * loop.quantizer.bits // 8),
            x[1] + row * scale_row_bytes(loop.k, loop.shuffled_activation_scales),
        )
    else:
        moved = (x[0] + row * loop.k,)
    return moved


@triton.jit
def weights_at(w: tl.tuple, row: tl.tensor, loop: tl.constexpr) -> tl.tuple:
    """(codes, scales), moved on to a row that is a multiple of 32."""
    row = row.to(tl.int64)
    return w[0] + row * (loop.k // 2), w[1] + row * scale_row_bytes(loop.k, loop.shuffled_weights)


@triton.jit
def multiply_tile(
    x: tl.tuple,
    x_rows: tl.tensor,
    x_count: tl.tensor,
    w: tl.tuple,
    w_count: tl.tensor,
    first_step: tl.tensor,
    steps: tl.tensor,
    loop: tl.constexpr,
) -> tl.tensor:
    """The fp32 product, over some steps of block_k, of rows `x_rows` of x and the first block_n rows of w.

    Only the first `x_count` of `x_rows` and `w_count` of w's rows exist.
    """
    block_m: tl.constexpr = x_rows.shape[0]
    block_n: tl.constexpr = loop.block_n
    quantizer: tl.constexpr = loop.quantizer
    bits: tl.constexpr = quantizer.bits
    present = tl.arange(0, block_m) < x_count
    # fp16 lacks the range of the weights' scales, so each of its rows is multiplied as two rows of bf16.
    parts: tl.constexpr = 2 if x[0].dtype.element_ty == tl.float16 and quantizer.bits == 16 else 1
    total = tl.zeros((parts * block_m, block_n), tl.float32)
    for index in range(steps):
        step = first_step + index
        if len(x) == 2:
            codes = load_step(x[0], x_rows, present, step, loop.block_k * bits // 8, loop.k * bits // 8)
            if loop.shuffled_activation_scales:
                strips = tl.arange(0, block_m // 32) * 32
                scales = load_shuffled_scales(x[1], strips, strips < x_count, step, loop)
            else:
                scales = load_step(x[1], x_rows, present, step, loop.block_k // 32, loop.k // 32)
        elif loop.fused:
            dwords = x[0].to(tl.pointer_type(tl.uint32), bitcast=True)
            pairs = load_step(dwords, x_rows, present, step, loop.block_k // 2, loop.k // 2)
        else:
            values = load_step(x[0], x_rows, present, step, loop.block_k, loop.k)
        w_codes = load_weight_codes(w[0], w_count, step, loop)
        w_scales = load_weight_scales(w[1], w_count, step, loop)
        if bits == 16:
            if loop.fused:
                values = quantize_pairs(pairs, x[0].dtype.element_ty, quantizer)[0]
            values = split_into_bf16(values) if parts == 2 else values
            total = _add_bf16_product(total, values, w_codes, w_scales, loop.scaled_mfma)
        else:
            if loop.fused:
                codes, scales = quantize_pairs(pairs, x[0].dtype.element_ty, quantizer)
            if loop.scaled_mfma:
                total = tl.dot_scaled(
                    codes, scales, "e2m1" if bits == 4 else "e4m3", w_codes.T, w_scales, "e2m1", total
                )
            else:
                total = _add_bf16_product(total, dequantize_tile(codes, scales), w_codes, w_scales, False)
    return tl.sum(total.reshape(2, block_m, block_n), 0) if parts == 2 else total


@triton.jit
def _add_bf16_product(
    total: tl.tensor, values: tl.tensor, w_codes: tl.tensor, w_scales: tl.tensor, native: tl.constexpr
) -> tl.tensor:
    if native:
        # fast_math only drops a test for scale 255, which the conversion instruction reads as NaN anyway.
        total = tl.dot_scaled(values, None, "bf16", w_codes.T, w_scales, "e2m1", total, fast_math=True)
    else:
        # Where Triton emulates dot_scaled it reads scale 0 as zero, so the portable form decodes for itself.
        total = tl.dot(values, dequantize_tile(w_codes, w_scales).T, total)
    return total
