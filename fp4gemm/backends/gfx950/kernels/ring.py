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

_IN_ORDER = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
# Private in Triton 3.6, and public later.
_reinterpret = (
    getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret
)


@gluon.constexpr_function
def run_layout(run: int, width: int, warps: int) -> Any:
    """Lanes, and then waves, take neighbouring runs of a row."""
    lanes = min(width // run, 64)
    across = min(width // run // lanes, warps)
    return gl.BlockedLayout([1, run], [64 // lanes, lanes], [warps // across, across], [1, 0])


@gluon.constexpr_function
def _mfma_layout(block_n: int, bits: int, down: int, across: int) -> Any:
    """Where it can, a wave takes both groups of 16 weight rows that share a dword of scales."""
    shape, tiles = [16, 16, 32 if bits == 16 else 128], [1, 2 if block_n > 16 * across else 1]
    return gl.amd.AMDMFMALayout(4, shape, True, [down, across], tiles_per_warp=tiles)


@gluon.jit
def _operand(
    base: gl.tensor,
    which: gl.tuple,
    kind: gl.constexpr,
    rows: gl.constexpr,
    width: gl.constexpr,
    loop: gl.constexpr,
) -> gl.tuple:
    """Stages of [rows, width] bytes, and what `_fetch` needs to fill them."""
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
    stages = gl.allocate_shared_memory(gl.uint8, [loop.lds_stages, rows, width], _IN_ORDER)
    return stages, base.to(gl.pointer_type(gl.uint8), bitcast=True), offsets, mask, length - starts, stride


@gluon.jit
def _fetch(
    operands: gl.tuple, stage: gl.tensor, step: gl.tensor, wanted: gl.tensor, loop: gl.constexpr
) -> None:
    """Masked lanes bring zeros. A step that is not wanted is all masked, and only keeps the waits' counts."""
    for index in gl.static_range(len(operands)):
        # Codes and scales alternate. Two steps of 128 load the same run of scales.
        at = step // 2 if loop.block_k == 128 and index % 2 else step
        _load(operands[index], stage, at, wanted, ".cg" if loop.non_temporal and index == 0 else "", loop)
    cdna4.async_copy.commit_group()


@gluon.jit
def _load(
    operand: gl.tuple,
    stage: gl.tensor,
    step: gl.tensor,
    wanted: gl.tensor,
    cache: gl.constexpr,
    loop: gl.constexpr,
) -> None:
    stages, base, offsets, mask, room, stride = operand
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
def _view(
    stage: gl.shared_memory_descriptor, dtype: gl.constexpr, swizzled: gl.constexpr
) -> gl.shared_memory_descriptor:
    size: gl.constexpr = dtype.primitive_bitwidth // 8
    width: gl.constexpr = stage.shape[1]
    swizzle: gl.constexpr = gl.SwizzledSharedLayout(
        16 // size, max(1, 256 // width), min(16, width // 16), [1, 0]
    )
    layout: gl.constexpr = swizzle if swizzled else _IN_ORDER
    return _reinterpret(stage, dtype, [stage.shape[0], width // size], layout)


@gluon.jit
def parked_in_slabs(total: gl.tensor, rows: gl.constexpr) -> gl.shared_memory_descriptor:
    """The sums, put where the ring was, for a loop to take so many rows at a time."""
    layout: gl.constexpr = gl.SwizzledSharedLayout(4, 1, 16, [1, 0])
    parked = gl.allocate_shared_memory(gl.float32, total.shape, layout, total)
    return _reinterpret(parked, gl.float32, [total.shape[0] // rows, rows, total.shape[1]], layout)


@gluon.jit
def diagonal_blocks(total: gl.tensor, layout: gl.constexpr, count: gl.constexpr) -> gl.tensor:
    """[count, width]: the i-th block of columns from row i. A swizzle brings them all to the first block."""
    width: gl.constexpr = total.shape[1] // count
    swizzle: gl.constexpr = gl.SwizzledSharedLayout(width, 1, count, [1, 0])
    parked = gl.allocate_shared_memory(gl.float32, total.shape, swizzle, total)
    return (
        _reinterpret(parked, gl.float32, total.shape, _IN_ORDER)
        .slice(0, count)
        .slice(0, width, 1)
        .load(layout)
    )


@gluon.jit
def _read(
    view: gl.shared_memory_descriptor, mfma: gl.constexpr, side: gl.constexpr, run: gl.constexpr
) -> gl.tensor:
    return cdna4.async_copy.load_shared_relaxed(view, gl.DotOperandLayout(side, mfma, run))


@gluon.jit
def _read_scales(
    view: gl.shared_memory_descriptor,
    mfma: gl.constexpr,
    side: gl.constexpr,
    step: gl.tensor,
    loop: gl.constexpr,
) -> gl.tensor:
    operand: gl.constexpr = gl.DotOperandLayout(side, mfma, 16)
    scales = cdna4.async_copy.load_shared_relaxed(view, cdna4.get_mfma_scale_layout(operand, view.shape))
    if loop.block_k == 128:
        even, odd = scales.reshape(view.shape[0], 2, 4).permute(0, 2, 1).split()
        layout: gl.constexpr = cdna4.get_mfma_scale_layout(operand, [view.shape[0], 4])
        scales = gl.convert_layout(gl.where(step % 2 == 0, even, odd), layout)
    return without_padding(scales, step, loop)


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
    k: gl.constexpr = loop.block_k
    quantizer: gl.constexpr = loop.quantizer
    x_bits: gl.constexpr = 16 if len(x) == 1 else quantizer.bits
    mfma: gl.constexpr = _mfma_layout(n, quantizer.bits, loop.waves_down, gl.num_warps() // loop.waves_down)
    x_layout: gl.constexpr = gl.DotOperandLayout(0, mfma, 16)
    x_scale_layout: gl.constexpr = cdna4.get_mfma_scale_layout(x_layout, [m, k // 32])
    # Scales get spare rows, up to 256 bytes a wave. Triton lets a wave with none skip the load, and yet
    # counts it in that wave's waits.
    scale_k: gl.constexpr = max(k, 256)
    fewest_rows: gl.constexpr = 8192 * gl.num_warps() // scale_k
    strips: gl.constexpr = max(n, fewest_rows) // 32
    operands: gl.tuple = (
        _operand(w[0], w_rows, "w", n // 16, k * 8, loop),
        _operand(w[1], w_rows, "w scales", strips, scale_k, loop),
        _operand(x[0], x_rows, "x", m, k * x_bits // 8, loop),
    )
    if len(x) == 2:
        operands += (_operand(x[1], x_rows, "x scales", max(m, fewest_rows), scale_k // 32, loop),)
    stages: gl.constexpr = loop.lds_stages
    refills: gl.constexpr = loop.steps > stages
    for stage in gl.static_range(stages):
        _fetch(operands, stage, first + stage, first + stage < stop if loop.ragged_split else True, loop)

    total, at = gl.zeros((m, n), gl.float32, mfma), 0
    gl.assume(first < stop)
    for step in range(first, stop):
        cdna4.async_copy.wait_group(stages - 1 if refills else 0)
        scales = operands[1][0].index(at).reshape((strips, scale_k // 256, 4, 16, 2, 2))
        scales = scales.permute((0, 5, 3, 1, 4, 2)).reshape((32 * strips, scale_k // 32))
        w_scales = _read_scales(scales.slice(0, n), mfma, 1, step, loop)
        # To be upcast, codes are read as dwords.
        run: gl.constexpr = 4 if quantizer.bits == 16 else 16
        codes = _view(operands[0][0].index(at), gl.uint32 if quantizer.bits == 16 else gl.uint8, False)
        codes = codes.reshape((n // 16, k // 32, 16, run)).permute((1, 3, 0, 2))
        w_codes = _read(codes.reshape((k // 32 * run, n)), mfma, 1, run)
        if loop.fused:
            # Each wave quantises for itself. A lane holds the values of its own 16 bytes of codes.
            pairs = _read(
                _view(operands[2][0].index(at), gl.uint32, True), mfma, 0, 8 if quantizer.bits == 8 else 16
            )
        else:
            values = _view(operands[2][0].index(at), x[0].dtype.element_ty, True)
            parts: gl.tuple = (_read(values, mfma, 0, 32 if quantizer.bits == 16 else 16),)
            if len(x) == 2:
                parts += (_read_scales(operands[3][0].index(at).slice(0, m), mfma, 0, step, loop),)
        if refills:
            # This waits for no load. It brings the barrier after which no wave still reads the stage.
            cdna4.async_copy.wait_group(stages - 1)
            _fetch(operands, at, step + stages, step + stages < stop, loop)
        at = gl.where(at == stages - 1, 0, at + 1)
        if loop.fused:
            parts = quantize_pairs(pairs, x[0].dtype.element_ty, quantizer)
        if quantizer.bits == 16:
            total = _add_upcast_product(total, parts[0], w_codes, w_scales)
        else:
            x_codes, x_scales = (
                gl.convert_layout(parts[0], x_layout),
                gl.convert_layout(parts[1], x_scale_layout),
            )
            x_format: gl.constexpr = "e2m1" if quantizer.bits == 4 else "e4m3"
            total = cdna4.mfma_scaled(x_codes, x_scales, x_format, w_codes, w_scales, "e2m1", total)
    cdna4.async_copy.wait_group(0)
    return total


@gluon.jit
def _add_upcast_product(
    total: gl.tensor, values: gl.tensor, words: gl.tensor, scales: gl.tensor
) -> gl.tensor:
    mfma: gl.constexpr = total.type.layout
    words = words.T.reshape(scales.shape[0], scales.shape[1], 4)
    scales = gl.convert_layout(scales, gl.SliceLayout(2, words.type.layout))
    weights = upcast_words(words, scales[:, :, None]).reshape(scales.shape[0], values.shape[1])
    weights = gl.convert_layout(weights.T, gl.DotOperandLayout(1, mfma, 32))
    parts = bf16_parts(gl.convert_layout(values, gl.DotOperandLayout(0, mfma, 32)))
    for index in gl.static_range(len(parts)):
        total = cdna4.mfma(parts[index], weights, total)
    return total
