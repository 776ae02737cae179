"""A tile in registers to MXFP4 and back, with the bytes that `format.rounding` defines."""

import triton
import triton.language as tl


def _conversion_asm(source_type: str, sources: list[str], scale: str) -> tl.constexpr:
    """Four conversions, each of which writes one byte of $0.

    The compiler pads no hazards around inline assembly. So this waits for an MFMA that may still be reading
    $0, after each partial write, and for an MFMA that may read $0 next.
    """
    selectors = ("", " op_sel:[0,0,1,0]", " op_sel:[0,0,0,1]", " op_sel:[0,0,1,1]")
    conversions = "\ns_nop 0\n".join(
        f"v_cvt_scalef32_pk_fp4_{source_type} $0, {source}, {scale}{selector}"
        for source, selector in zip(sources, selectors, strict=True)
    )
    return tl.constexpr(f"s_nop 2\n{conversions}\ns_nop 1")


_FP4_FROM_BF16 = _conversion_asm("bf16", ["$1", "$2", "$3", "$4"], "$5")
_FP4_FROM_FP32 = _conversion_asm("f32", ["$1, $2", "$3, $4", "$5, $6", "$7, $8"], "$9")


@triton.jit
def quantize_tile(x: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """[R, C] bf16 or fp16 -> [R, C/2] packed codes and [R, C/32] scales. Under scale 255 lie any codes."""
    low, high = x.to(tl.uint16, bitcast=True).reshape(x.shape[0], x.shape[1] // 2, 2).split()
    return quantize_pairs(low.to(tl.uint32) | high.to(tl.uint32) << 16, x.dtype, spec)


@triton.jit
def quantize_pairs(tile: tl.tensor, dtype: tl.constexpr, spec: tl.constexpr) -> tl.tuple:
    """The same for [R, C/2] dwords of two values each. Loaded so, the compiler never takes them apart."""
    rows: tl.constexpr = tile.shape[0]
    blocks: tl.constexpr = tile.shape[1] // 16
    # A lane loads four pairs, and turns them into one dword of codes.
    even, odd = tile.reshape(rows, blocks, 4, 2, 2).split()
    first, third = even.split()
    second, fourth = odd.split()
    pairs = first, second, third, fourth

    # Each lane works out its own scale before the maximum, or Triton would repeat that work in every wave.
    largest = _fp32_bits(_largest_magnitude(pairs), dtype)
    scales = tl.where(largest < 0x7F800000, tl.maximum((largest + spec.scale_carry) >> 23, 2) - 2, 255)
    scales = tl.max(scales, 2, keep_dims=True)
    if spec.hardware:
        words = _encode_in_hardware(pairs, scales, dtype, spec.ties_away)
    else:
        words = _encode_in_software(pairs, scales, dtype, spec.ties_away)
    codes = tl.join(tl.join(words, words >> 16), tl.join(words >> 8, words >> 24)).to(tl.uint8)
    return codes.reshape(rows, blocks * 16), scales.to(tl.uint8).reshape(rows, blocks)


@triton.jit
def _largest_magnitude(pairs: tl.tuple) -> tl.tensor:
    """In the top half of an fp32, bf16 and fp16 magnitudes both keep their order. fp32's abs is free."""
    largest = tl.abs(pairs[0].to(tl.float32, bitcast=True))
    for index in tl.static_range(1, 8):
        value = (pairs[index // 2] << index % 2 * 16).to(tl.float32, bitcast=True)
        largest = tl.maximum(largest, tl.abs(value), propagate_nan=tl.PropagateNan.ALL)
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
    """The eight values as fp32 bits, ready to be rounded to even."""
    values: tl.tuple = ()
    for index in tl.static_range(8):
        bits = _fp32_bits(pairs[index // 2] >> index % 2 * 16, dtype)
        # The last bit of a widened value is clear. Setting it moves a tie, and nothing else, outwards.
        values += (bits | 1 if ties_away else bits,)
    return values


@triton.jit
def _encode_in_hardware(
    pairs: tl.tuple, scales: tl.tensor, dtype: tl.constexpr, ties_away: tl.constexpr
) -> tl.tensor:
    if dtype == tl.bfloat16 and not ties_away:
        operands = pairs
        operands += (scales << 23,)
        words = tl.inline_asm_elementwise(_FP4_FROM_BF16, "=&v" + ",v" * 5, operands, tl.uint32, True, 1)
    else:
        operands = _widen(pairs, dtype, ties_away)
        operands += (scales << 23,)
        words = tl.inline_asm_elementwise(_FP4_FROM_FP32, "=&v" + ",v" * 9, operands, tl.uint32, True, 1)
    return words


@triton.jit
def _encode_in_software(
    pairs: tl.tuple, scales: tl.tensor, dtype: tl.constexpr, ties_away: tl.constexpr
) -> tl.tensor:
    values = _widen(pairs, dtype, ties_away)
    reciprocal = ((254 - scales) << 23).to(tl.float32, bitcast=True)
    words = tl.zeros_like(values[0])
    for index in tl.static_range(8):
        scaled = (values[index] & 0x7FFFFFFF).to(tl.float32, bitcast=True) * reciprocal
        # e2m1 steps by 0.5 below 2, by 1 below 4, then by 2. Adding 2^23 steps rounds to a whole number
        # of steps, and leaves that number in the low bits.
        binade = tl.maximum(scaled.to(tl.uint32, bitcast=True) >> 23, 127)
        rounded = scaled + ((binade + 22) << 23).to(tl.float32, bitcast=True)
        magnitude = tl.minimum((rounded.to(tl.uint32, bitcast=True) & 7) + 2 * (binade - 127), 7)
        words |= (magnitude | values[index] >> 31 << 3) << 4 * index
    return words


@triton.jit
def dequantize_tile(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """[R, C/2] codes and [R, C/32] scales -> [R, C] bf16, which holds every such value that fp32 does."""
    nibbles = tl.join(codes & 15, codes >> 4).to(tl.uint16).reshape(scales.shape[0], scales.shape[1], 32)
    # An e2m1 code in fp16's sign bit and bits 9 to 11 is its value times 2^-14.
    values = ((nibbles & 7) << 9 | (nibbles & 8) << 12).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0
    # The top mantissa bit turns scale 0 into the subnormal 2^-127, and scale 255 into NaN.
    factors = scales.to(tl.uint32) << 23 | tl.where((scales == 0) | (scales == 255), 1 << 22, 0)
    values *= factors.to(tl.float32, bitcast=True)[:, :, None]
    return _truncate_to_bf16(values).reshape(codes.shape[0], codes.shape[1] * 2)


@triton.jit
def split_into_bf16(values: tl.tensor) -> tl.tensor:
    """[R, C] fp16 -> [2 * R, C] bf16: each value's leading bits, and R rows further down the exact rest."""
    exact = values.to(tl.float32)
    leading = _truncate_to_bf16(exact)
    parts = tl.join(leading, _truncate_to_bf16(exact - leading.to(tl.float32)))
    return parts.permute(2, 0, 1).reshape(2 * values.shape[0], values.shape[1])


@triton.jit
def _truncate_to_bf16(values: tl.tensor) -> tl.tensor:
    return (values.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
