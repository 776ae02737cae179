"""A tile in registers to MXFP4 or MXFP8 and back, with the bits that `fp4gemm.format` defines.

A lane holds eight neighbouring values, as four dwords of two, and four neighbouring lanes hold a block.
"""

import triton
import triton.language as tl

from fp4gemm.backends.gfx950.kernels.dialects import indices, is_gluon
from fp4gemm.format.mxfp8 import MXFP8_SCALE_OFFSET
from fp4gemm.format.rotation import ROTATION_FACTOR

_FP8_SCALE_OFFSET = tl.constexpr(MXFP8_SCALE_OFFSET)
_ROTATION_FACTOR = tl.constexpr(ROTATION_FACTOR)


def _conversion_asm(types: str, sources: list[str], scale: str) -> tl.constexpr:
    """Conversions of two values each, which fill $0 between them.

    The compiler pads no hazards around inline assembly. So this waits after each partial write, and for an
    MFMA that may read $0 next. Callers tie each result to an input, so that its register is first written by
    the compiler, which waits for any MFMA that still uses it.
    """
    places = ("0,0", "1,0", "0,1", "1,1")[:: 4 // len(sources)]
    conversions = "\ns_nop 0\n".join(
        f"v_cvt_scalef32_pk_{types} $0, {source}, {scale} op_sel:[0,0,{place}]"
        for source, place in zip(sources, places, strict=True)
    )
    return tl.constexpr(f"{conversions}\ns_nop 1")


_FP4_FROM_BF16 = _conversion_asm("fp4_bf16", ["$1", "$2", "$3", "$4"], "$5")
_FP4_FROM_FP32 = _conversion_asm("fp4_f32", ["$1, $2", "$3, $4", "$5, $6", "$7, $8"], "$9")
# Triton's own cast to FP8 sets a mode in which fp16 results saturate, where they must overflow.
_FP8_FROM_FP32 = _conversion_asm("fp8_f32", ["$1, $2", "$3, $4"], "$5")
_FOUR_DWORDS = tl.constexpr((tl.uint32,) * 4)
_BF16_FROM_FP4 = tl.constexpr(
    "".join(f"v_cvt_scalef32_pk_bf16_fp4 ${at}, $4, $5 op_sel:[{at % 2},{at // 2},0]\n" for at in range(4))
    + "s_nop 1"
)


@triton.jit
def quantize_tile(x: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """[R, C] bf16 or fp16 -> bytes of codes and [R, C/32] scales, or (values,). Any codes lie under NaN."""
    low, high = x.to(tl.uint16, bitcast=True).reshape(x.shape[0], x.shape[1] // 2, 2).split()
    return quantize_pairs(low.to(tl.uint32) | high.to(tl.uint32) << 16, x.dtype, spec)


@triton.jit
def quantize_pairs(tile: tl.tensor, dtype: tl.constexpr, spec: tl.constexpr) -> tl.tuple:
    """The same for [R, C/2] dwords of two values each. Loaded so, the compiler never takes them apart."""
    rows: tl.constexpr = tile.shape[0]
    blocks: tl.constexpr = tile.shape[1] // 16
    even, odd = tile.reshape(rows, blocks, 4, 2, 2).split()
    first, third = even.split()
    second, fourth = odd.split()
    pairs = first, second, third, fourth
    if spec.rotates:
        pairs = _rotate(pairs, dtype)
    if spec.bits == 16:
        result: tl.tuple = (_values_of(pairs, dtype).reshape(rows, blocks * 32),)
    else:
        largest = _largest_magnitude(pairs, dtype == tl.bfloat16 and spec.ties_away)
        # In Triton each lane works out a scale before the maximum, or every wave would repeat that work.
        largest = _fp32_bits(tl.max(largest, 2, keep_dims=True) if is_gluon(tile.type) else largest, dtype)
        top = (largest + spec.scale_carry) >> 23
        scales = tl.maximum(top, 2) - 2 if spec.bits == 4 else tl.minimum(top + _FP8_SCALE_OFFSET, 254)
        scales = tl.max(tl.where(largest < 0x7F800000, scales, 255), 2, keep_dims=True)
        codes = _encode(pairs, scales, dtype, spec).reshape(rows, blocks * 4 * spec.bits)
        result = codes, scales.to(tl.uint8).reshape(rows, blocks)
    return result


@triton.jit
def _join_four(parts: tl.tuple) -> tl.tensor:
    return tl.join(tl.join(parts[0], parts[2]), tl.join(parts[1], parts[3]))


@triton.jit
def _rotate(pairs: tl.tuple, dtype: tl.constexpr) -> tl.tuple:
    """Butterflies 1, 2 and 4 apart lie within a lane. Those 8 and 16 apart cross the block's lanes."""
    values = _widen(pairs, dtype, False)
    for _ in tl.static_range(3):
        # Sums first, then differences: three such rounds leave every value in its own place.
        sums: tl.tuple = ()
        differences: tl.tuple = ()
        for index in tl.static_range(0, 8, 2):
            sums += (values[index] + values[index + 1],)
            differences += (values[index] - values[index + 1],)
        values = sums + differences
    rotated: tl.tuple = ()
    for index in tl.static_range(0, 8, 2):
        pair = tl.join(values[index], values[index + 1])
        pair = pair.reshape(pair.shape[0], pair.shape[1], 2, 2, 2)
        pair = _other_lane(pair, 3) + pair * (1.0 - 2.0 * indices(pair, 3))[None, None, None, :, None]
        pair = _other_lane(pair, 2) + pair * (1.0 - 2.0 * indices(pair, 2))[None, None, :, None, None]
        halves = (pair * _ROTATION_FACTOR).to(dtype).to(tl.uint16, bitcast=True).to(tl.uint32)
        low, high = halves.reshape(pair.shape[0], pair.shape[1], 4, 2).split()
        rotated += (low | high << 16,)
    return rotated


@triton.jit
def _other_lane(values: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    bits = values.to(tl.uint32, bitcast=True)
    return (tl.xor_sum(bits, axis, keep_dims=True) ^ bits).to(tl.float32, bitcast=True)


@triton.jit
def _largest_magnitude(pairs: tl.tuple, widened_anyway: tl.constexpr) -> tl.tensor:
    """In the top half of an fp32, bf16 and fp16 magnitudes both keep their order. fp32's abs is free."""
    values = _widen(pairs, tl.bfloat16, True)
    largest = tl.abs(values[0] if widened_anyway else (pairs[0] << 16).to(tl.float32, bitcast=True))
    for index in tl.static_range(1, 8):
        value = (pairs[index // 2] << (index + 1) % 2 * 16).to(tl.float32, bitcast=True)
        value = tl.abs(values[index] if widened_anyway else value)
        largest = tl.maximum(largest, value, propagate_nan=tl.PropagateNan.ALL)
    return largest.to(tl.uint32, bitcast=True) >> 16 & 0x7FFF


@triton.jit
def _fp32_bits(pair: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The pair's low value, widened."""
    if dtype == tl.bfloat16:
        bits = pair << 16
    else:
        bits = pair.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32).to(tl.uint32, bitcast=True)
    return bits


@triton.jit
def _widen(pairs: tl.tuple, dtype: tl.constexpr, ties_away: tl.constexpr) -> tl.tuple:
    """The eight values in fp32, ready to be rounded to even."""
    values: tl.tuple = ()
    for index in tl.static_range(8):
        bits = _fp32_bits(pairs[index // 2] >> index % 2 * 16, dtype)
        # Half of fp16's last place moves a tie, and nothing else, outwards.
        values += ((bits | 0x1000 if ties_away else bits).to(tl.float32, bitcast=True),)
    return values


@triton.jit
def _encode(pairs: tl.tuple, scales: tl.tensor, dtype: tl.constexpr, spec: tl.constexpr) -> tl.tensor:
    """A lane's bytes of codes."""
    values = _widen(pairs, dtype, spec.ties_away)
    if not spec.hardware:
        # The reciprocal of scale 254 is subnormal.
        reciprocal = tl.maximum((254 - scales) << 23, 1 << 22).to(tl.float32, bitcast=True)
        even = _round_to_code(_join_four((values[0], values[2], values[4], values[6])), reciprocal, spec.bits)
        odd = _round_to_code(_join_four((values[1], values[3], values[5], values[7])), reciprocal, spec.bits)
        codes = tl.join(even, odd) if spec.bits == 8 else even | odd << 4
    elif spec.bits == 8:
        low, high = _convert(_FP8_FROM_FP32, values[:4], scales), _convert(_FP8_FROM_FP32, values[4:], scales)
        codes = bytes_of(tl.join(low, high))
    elif dtype == tl.bfloat16 and not spec.ties_away:
        codes = bytes_of(_convert(_FP4_FROM_BF16, pairs, scales))
    else:
        codes = bytes_of(_convert(_FP4_FROM_FP32, values, scales))
    return codes


@triton.jit
def _convert(code: tl.constexpr, operands: tl.tuple, scales: tl.tensor) -> tl.tensor:
    constraints: tl.constexpr = "=&v" + ",v" * len(operands) + ",v,0"
    operands += (scales << 23, scales << 23)
    return tl.inline_asm_elementwise(code, constraints, operands, tl.uint32, True, 1)


@triton.jit
def bytes_of(words: tl.tensor) -> tl.tensor:
    return _join_four((words, words >> 8, words >> 16, words >> 24)).to(tl.uint8)


@triton.jit
def _round_to_code(values: tl.tensor, reciprocal: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    """e2m1 or e4m3. Adding 2^23 steps leaves the nearest whole number of steps in the low bits."""
    scaled = values * reciprocal[:, :, :, None, None]
    mantissa: tl.constexpr = bits // 2 - 1
    lowest: tl.constexpr = 127 if bits == 4 else 121
    binade = tl.maximum(tl.abs(scaled).to(tl.uint32, bitcast=True) >> 23, lowest)
    rounded = tl.abs(scaled) + ((binade + (23 - mantissa)) << 23).to(tl.float32, bitcast=True)
    magnitude = (rounded.to(tl.uint32, bitcast=True) & 31) + ((binade - lowest) << mantissa)
    sign = scaled.to(tl.uint32, bitcast=True) >> 31 << bits - 1
    return (tl.minimum(magnitude, (1 << bits - 1) - 1) | sign).to(tl.uint8)


@triton.jit
def dequantize_tile(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Codes and [R, C/32] scales -> [R, C] bf16, which holds every such value that fp32 does."""
    # Lined up with fp16's mantissa, an e2m1 code is its value times 2^-14, and an e4m3 one times 2^-8.
    if codes.shape[1] == 16 * scales.shape[1]:
        wide = tl.join(codes & 15, codes >> 4).to(tl.uint16)
        values = ((wide & 7) << 9 | (wide & 8) << 12).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0
    else:
        wide = codes.to(tl.uint16)
        values = ((wide & 127) << 7 | (wide & 128) << 8).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    # The top mantissa bit turns scale 0 into the subnormal 2^-127, and scale 255 into NaN.
    factors = scales.to(tl.uint32) << 23 | tl.where((scales == 0) | (scales == 255), 1 << 22, 0)
    values = (
        values.reshape(scales.shape[0], scales.shape[1], 32)
        * factors.to(tl.float32, bitcast=True)[:, :, None]
    )
    return _truncate_to_bf16(values).reshape(scales.shape[0], scales.shape[1] * 32)


@triton.jit
def upcast_words(words: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Dwords of FP4 codes -> their bf16 values, along new last axes."""
    factors = scales.to(tl.uint32) << 23
    operands = words, factors, factors, factors, factors, factors
    pairs = tl.inline_asm_elementwise(
        _BF16_FROM_FP4, "=&v," * 4 + "v,v,0,1,2,3", operands, _FOUR_DWORDS, True, 1
    )
    return _values_of(pairs, tl.bfloat16)


@triton.jit
def _values_of(pairs: tl.tuple, dtype: tl.constexpr) -> tl.tensor:
    words = _join_four(pairs)
    return tl.join(words, words >> 16).to(tl.uint16).to(dtype, bitcast=True)


@triton.jit
def bf16_parts(values: tl.tensor) -> tl.tuple:
    """fp16 lacks the range of the weights' scales. It is multiplied as its leading bits, and the rest."""
    parts: tl.tuple = (values,)
    if values.dtype == tl.float16:
        exact = values.to(tl.float32)
        leading = _truncate_to_bf16(exact)
        parts = leading, _truncate_to_bf16(exact - leading.to(tl.float32))
    return parts


@triton.jit
def _truncate_to_bf16(values: tl.tensor) -> tl.tensor:
    return (values.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
