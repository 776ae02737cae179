"""The K loop in Gluon: every operand goes straight from memory into a ring of LDS stages.

A step waits for its stage, reads it into the MFMA's registers, asks for the step that will take its place,
and only then multiplies. So every stage is in flight meanwhile, and holds no register.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import cdna4

from fp4gemm.backends.gfx950.kernels.convert import bf16_parts, quantize_pairs, upcast_words
from fp4gemm.backends.gfx950.kernels.loads import (
    activation_rows,
    gathered_rows,
    scale_offsets,
    scale_row_bytes,
    weight_rows,
    without_padding,
)

IN_ORDER = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
# Private in Triton 3.6, and public later.
reinterpret = (
    getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret
)


@gluon.constexpr_function
def run_layout(run: int, width: int, warps: int) -> Any:
    """Lanes, and then waves, take neighbouring runs of a row."""
    lanes = min(width // run, 64)
    across = min(width // run // lanes, warps)
    return gl.BlockedLayout([1, run], [64 // lanes, lanes], [warps // across, across], [1, 0])


@gluon.constexpr_function
def mfma_layout(loop: Any) -> Any:
    """Where it can, a wave takes both groups of 16 weight rows that share a dword of scales."""
    across, depth = loop.lanes // 64 // loop.waves_down, 32 if loop.quantizer.bits == 16 else 128
    tiles = [1, 2 if loop.block_n > 16 * across else 1]
    return gl.amd.AMDMFMALayout(4, [16, 16, depth], True, [loop.waves_down, across], tiles_per_warp=tiles)


@gluon.constexpr_function
def _scale_rows(rows: int, loop: Any) -> int:
    """With spares, up to 256 bytes a wave. Triton lets a wave with none skip a load, and yet waits for it."""
    return max(rows, 128 * loop.lanes // max(loop.block_k, 256))


@gluon.jit
def operand(
    base: gl.tensor,
    which: gl.tuple,
    kind: gl.constexpr,
    rows: gl.constexpr,
    width: gl.constexpr,
    loop: gl.constexpr,
) -> gl.tuple:
    """Stages of [rows, width] bytes, and what `load` needs to fill them."""
    run: gl.constexpr = 4 if kind == "x scales" or rows * width < 1024 * gl.num_warps() else 16
    layout: gl.constexpr = run_layout(run, width, gl.num_warps())
    places = gl.arange(0, rows, gl.SliceLayout(1, layout))[:, None]
    columns = gl.arange(0, width, gl.SliceLayout(0, layout))[None, :]
    starts, stride, length = columns // run * run, width, (loop.k + 255) // 256 * 256
    if kind == "x":
        sources, mask = activation_rows(places // loop.slices, which)
        # Lanes land side by side, so it is their sources that are swizzled against bank conflicts.
        starts ^= places // max(1, 256 // width) % min(16, width // 16) * 16
        length = loop.k * width // loop.block_k
        offsets = sources * length
    elif kind == "x scales":
        sources, mask = activation_rows(places, which)
        mask &= places < loop.block_m
        offsets, starts, stride = (
            scale_offsets(sources, 0, loop.k),
            scale_offsets(0, starts, loop.k),
            32 * width,
        )
    else:
        places *= 16 if kind == "w" else 32
        if loop.gathered:
            sources, mask = gathered_rows(places, which[1])
        else:
            sources, mask = weight_rows(places, which[0], loop)
        mask &= places < loop.block_n
        offsets = sources * (loop.k // 2 if kind == "w" else scale_row_bytes(loop.k, True))
        length = loop.k * 8 if kind == "w" else length
    if loop.slices > 1:
        starts += (places if kind == "x" else places // (loop.block_n // loop.slices)) * stride
        stride *= loop.slices
    offsets = gl.multiple_of(offsets + starts, [run, run]) + columns % run
    stages = gl.allocate_shared_memory(gl.uint8, [loop.lds_stages, rows, width], IN_ORDER)
    return stages, base.to(gl.pointer_type(gl.uint8), bitcast=True), offsets, mask, length - starts, stride


@gluon.jit
def _fetch(
    operands: gl.tuple, stage: gl.tensor, step: gl.tensor, wanted: gl.tensor, loop: gl.constexpr
) -> None:
    """Masked lanes bring zeros. A step that is not wanted is all masked, and only keeps the waits' counts."""
    for index in gl.static_range(len(operands)):
        # Codes and scales alternate. Two steps of 128 load the same run of scales.
        at = step // 2 if loop.block_k == 128 and index % 2 else step
        load(operands[index], stage, at, wanted, ".cg" if loop.non_temporal and index == 0 else "", loop)
    cdna4.async_copy.commit_group()


@gluon.jit
def load(
    source: gl.tuple,
    stage: gl.tensor,
    step: gl.tensor,
    wanted: gl.tensor,
    cache: gl.constexpr,
    loop: gl.constexpr,
) -> None:
    stages, base, offsets, mask, room, stride = source
    if loop.gathered and offsets.dtype == gl.int64:
        # A buffer spans only 2 GiB. Without one, a masked lane repeats other bytes, which meet zeros of x.
        run: gl.constexpr = offsets.type.layout.size_per_thread[1]
        inside = gl.where(mask, offsets + gl.minimum(step * stride, room - run), offsets & run - 1)
        inside = gl.max_contiguous(gl.multiple_of(inside, [1, run]), [1, run])
        cdna4.async_copy.global_load_to_shared(stages.index(stage), base + inside, cache_modifier=cache)
    else:
        if loop.k % (loop.block_k * loop.slices):
            mask &= room > step * stride
        cdna4.async_copy.buffer_load_to_shared(
            stages.index(stage), base + step * stride, offsets, mask & wanted, cache_modifier=cache
        )


@gluon.jit
def view(
    stage: gl.shared_memory_descriptor, dtype: gl.constexpr, swizzled: gl.constexpr
) -> gl.shared_memory_descriptor:
    size: gl.constexpr = dtype.primitive_bitwidth // 8
    width: gl.constexpr = stage.shape[1]
    swizzle: gl.constexpr = gl.SwizzledSharedLayout(
        16 // size, max(1, 256 // width), min(16, width // 16), [1, 0]
    )
    layout: gl.constexpr = swizzle if swizzled else IN_ORDER
    return reinterpret(stage, dtype, [stage.shape[0], width // size], layout)


@gluon.jit
def parked_in_slabs(total: gl.tensor, rows: gl.constexpr) -> gl.shared_memory_descriptor:
    """The sums, put where the ring was, for a loop to take so many rows at a time."""
    layout: gl.constexpr = gl.SwizzledSharedLayout(4, 1, 16, [1, 0])
    parked = gl.allocate_shared_memory(gl.float32, total.shape, layout, total)
    return reinterpret(parked, gl.float32, [total.shape[0] // rows, rows, total.shape[1]], layout)


@gluon.jit
def diagonal_blocks(total: gl.tensor, layout: gl.constexpr, count: gl.constexpr) -> gl.tensor:
    """[count, width]: the i-th block of columns from row i. A swizzle brings them all to the first block."""
    width: gl.constexpr = total.shape[1] // count
    swizzle: gl.constexpr = gl.SwizzledSharedLayout(width, 1, count, [1, 0])
    parked = gl.allocate_shared_memory(gl.float32, total.shape, swizzle, total)
    return (
        reinterpret(parked, gl.float32, total.shape, IN_ORDER).slice(0, count).slice(0, width, 1).load(layout)
    )


@gluon.jit
def read(
    tile: gl.shared_memory_descriptor, side: gl.constexpr, run: gl.constexpr, loop: gl.constexpr
) -> gl.tensor:
    return cdna4.async_copy.load_shared_relaxed(tile, gl.DotOperandLayout(side, mfma_layout(loop), run))


@gluon.jit
def read_scales(
    tile: gl.shared_memory_descriptor,
    side: gl.constexpr,
    step: gl.tensor,
    loop: gl.constexpr,
) -> gl.tensor:
    codes: gl.constexpr = gl.DotOperandLayout(side, mfma_layout(loop), 16)
    scales = cdna4.async_copy.load_shared_relaxed(tile, cdna4.get_mfma_scale_layout(codes, tile.shape))
    if loop.block_k == 128:
        even, odd = scales.reshape(tile.shape[0], 2, 4).permute(0, 2, 1).split()
        layout: gl.constexpr = cdna4.get_mfma_scale_layout(codes, [tile.shape[0], 4])
        scales = gl.convert_layout(gl.where(step % 2 == 0, even, odd), layout)
    return without_padding(scales, step, loop)


@gluon.jit
def weight_operands(w: gl.tuple, w_rows: gl.tuple, loop: gl.constexpr) -> gl.tuple:
    strips: gl.constexpr = _scale_rows(loop.block_n, loop) // 32
    return (
        operand(w[0], w_rows, "w", loop.block_n // 16, loop.block_k * 8, loop),
        operand(w[1], w_rows, "w scales", strips, max(loop.block_k, 256), loop),
    )


@gluon.jit
def x_scales_operand(scales: gl.tensor, x_rows: gl.tuple, loop: gl.constexpr) -> gl.tuple:
    rows: gl.constexpr = _scale_rows(loop.block_m, loop)
    return operand(scales, x_rows, "x scales", rows, max(loop.block_k, 256) // 32, loop)


@gluon.jit
def read_weights(
    codes: gl.shared_memory_descriptor,
    scales: gl.shared_memory_descriptor,
    step: gl.tensor,
    loop: gl.constexpr,
) -> gl.tuple:
    """One stage's codes and scales, out of aiter's shuffle and into the MFMA's registers."""
    n: gl.constexpr = loop.block_n
    blocks: gl.constexpr = loop.block_k // 32
    strips: gl.constexpr = scales.shape[0]
    runs: gl.constexpr = scales.shape[1] // 256
    by_row = scales.reshape((strips, runs, 4, 16, 2, 2)).permute((0, 5, 3, 1, 4, 2))
    w_scales = read_scales(by_row.reshape((32 * strips, 8 * runs)).slice(0, n), 1, step, loop)
    # To be upcast, codes are read as dwords.
    run: gl.constexpr = 4 if loop.quantizer.bits == 16 else 16
    by_block = view(codes, gl.uint32 if loop.quantizer.bits == 16 else gl.uint8, False)
    by_block = by_block.reshape((n // 16, blocks, 16, run)).permute((1, 3, 0, 2))
    return read(by_block.reshape((blocks * run, n)), 1, run, loop), w_scales


@gluon.jit
def multiply_through_ring(
    x: gl.tuple,
    x_rows: gl.tuple,
    w: gl.tuple,
    w_rows: gl.tuple,
    first: gl.tensor,
    stop: gl.tensor,
    loop: gl.constexpr,
) -> gl.tensor:
    m: gl.constexpr = loop.block_m
    n: gl.constexpr = loop.block_n
    quantizer: gl.constexpr = loop.quantizer
    x_bits: gl.constexpr = 16 if len(x) == 1 else quantizer.bits
    operands: gl.tuple = weight_operands(w, w_rows, loop)
    operands += (operand(x[0], x_rows, "x", m, loop.block_k * x_bits // 8, loop),)
    if len(x) == 2:
        operands += (x_scales_operand(x[1], x_rows, loop),)
    stages: gl.constexpr = loop.lds_stages
    refills: gl.constexpr = loop.steps > stages
    for stage in gl.static_range(stages):
        _fetch(operands, stage, first + stage, first + stage < stop if loop.ragged_split else True, loop)

    total, at = gl.zeros((m, n), gl.float32, mfma_layout(loop)), 0
    gl.assume(first < stop)
    for step in range(first, stop):
        cdna4.async_copy.wait_group(stages - 1 if refills else 0)
        weights = read_weights(operands[0][0].index(at), operands[1][0].index(at), step, loop)
        if loop.fused:
            # Each wave quantises for itself. A lane holds the values of its own 16 bytes of codes.
            pairs = view(operands[2][0].index(at), gl.uint32, True)
            words = read(pairs, 0, 8 if quantizer.bits == 8 else 16, loop)
        else:
            values = view(operands[2][0].index(at), x[0].dtype.element_ty, True)
            parts: gl.tuple = (read(values, 0, 32 if quantizer.bits == 16 else 16, loop),)
            if len(x) == 2:
                parts += (read_scales(operands[3][0].index(at).slice(0, m), 0, step, loop),)
        if refills:
            # This waits for no load. It brings the barrier after which no wave still reads the stage.
            cdna4.async_copy.wait_group(stages - 1)
            _fetch(operands, at, step + stages, step + stages < stop, loop)
        at = gl.where(at == stages - 1, 0, at + 1)
        if loop.fused:
            parts = quantize_pairs(words, x[0].dtype.element_ty, quantizer)
        total = add_product(total, parts, multiplicand(weights, loop), loop)
    cdna4.async_copy.wait_group(0)
    return total


@gluon.jit
def multiplicand(weights: gl.tuple, loop: gl.constexpr) -> gl.tuple:
    """Codes and scales as they are, or beside 16-bit x their values."""
    if loop.quantizer.bits < 16:
        return weights
    else:
        words = weights[0].T.reshape(loop.block_n, loop.block_k // 32, 4)
        scales = gl.convert_layout(weights[1], gl.SliceLayout(2, words.type.layout))
        values = upcast_words(words, scales[:, :, None]).reshape(loop.block_n, loop.block_k)
        return (gl.convert_layout(values.T, gl.DotOperandLayout(1, mfma_layout(loop), 32)),)


@gluon.jit
def add_product(total: gl.tensor, x: gl.tuple, w: gl.tuple, loop: gl.constexpr) -> gl.tensor:
    bits: gl.constexpr = loop.quantizer.bits
    layout: gl.constexpr = gl.DotOperandLayout(0, mfma_layout(loop), 32 if bits == 16 else 16)
    if bits == 16:
        parts = bf16_parts(gl.convert_layout(x[0], layout))
        for index in gl.static_range(len(parts)):
            total = cdna4.mfma(parts[index], w[0], total)
    else:
        codes = gl.convert_layout(x[0], layout)
        scales = gl.convert_layout(x[1], cdna4.get_mfma_scale_layout(layout, x[1].shape))
        total = cdna4.mfma_scaled(codes, scales, "e2m1" if bits == 4 else "e4m3", w[0], w[1], "e2m1", total)
    return total
