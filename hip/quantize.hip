// The wavefront quantiser: bf16 or fp16 rows -> packed FP4 and aiter's shuffled scales, in one pass.
//
// A lane loads 8 values (16 bytes) and stores their 8 codes (4 bytes). Four neighbouring lanes, a quad,
// hold one block of 32 and share its maximum through registers, so there is no LDS and no barrier.
// The bytes are those of fp4gemm/format/rounding.py. Padding in the scales is left unwritten.
//
// It includes no header, so hiprtc, NVRTC and a bare clang all build it. The loader defines:
//   BLOCKS_PER_ROW   K / 32
//   INPUT_IS_FP16    1 for fp16, 0 for bf16
//   SCALE_CARRY      what the scale rule adds to the bits of a block's maximum
//   TIES_AWAY        1 if ties round away from zero, 0 if to even
//   ROTATES          1 to rotate each block first, as fp4gemm/format/rotation.py does
//   GROUP_LANES      threads in a workgroup
//   GRID_WIDTH       workgroups in a full row of the grid

#if defined(__AMDGCN__) && !defined(__global__)
#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#endif

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

constexpr u32 kSignBit = 0x80000000;
constexpr u32 kInfinityBits = 0x7F800000;
constexpr u32 kNanScale = 255;
// Half of fp16's last place, in fp32's bits. Setting it pushes a tie outwards and carries no other value
// over a midpoint.
constexpr u32 kTieBreaker = TIES_AWAY ? 0x1000 : 0;

struct alignas(16) EightValues {
  u32 pairs[4];
};

#ifdef __AMDGCN__

__device__ inline u32 lane_in_group() { return __builtin_amdgcn_workitem_id_x(); }
__device__ inline u32 group_x() { return __builtin_amdgcn_workgroup_id_x(); }
__device__ inline u32 group_y() { return __builtin_amdgcn_workgroup_id_y(); }
__device__ inline u32 bits_of(float value) { return __builtin_bit_cast(u32, value); }
__device__ inline float float_of(u32 bits) { return __builtin_bit_cast(float, bits); }
__device__ inline float widen_fp16(u16 bits) { return __builtin_bit_cast(_Float16, bits); }

#if ROTATES
__device__ inline u16 narrow_fp16(float value) {
  asm("" : "+v"(value));  // or the product before it may join the conversion, and be rounded only once
  return __builtin_bit_cast(u16, static_cast<_Float16>(value));
}
#endif

// The value in lane (this lane ^ kMask), for a mask of 1 or 2.
template <int kMask>
__device__ inline u32 swap_in_quad(u32 value) {
  constexpr int kQuadPerm = kMask | (1 ^ kMask) << 2 | (2 ^ kMask) << 4 | (3 ^ kMask) << 6;
  return __builtin_amdgcn_update_dpp(0, static_cast<int>(value), kQuadPerm, 0xF, 0xF, true);
}

#else

__device__ inline u32 lane_in_group() { return threadIdx.x; }
__device__ inline u32 group_x() { return blockIdx.x; }
__device__ inline u32 group_y() { return blockIdx.y; }
__device__ inline u32 bits_of(float value) { return __float_as_uint(value); }
__device__ inline float float_of(u32 bits) { return __uint_as_float(bits); }

__device__ inline float widen_fp16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline u16 narrow_fp16(float value) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

template <int kMask>
__device__ inline u32 swap_in_quad(u32 value) {
  return __shfl_xor_sync(0xFFFFFFFF, value, kMask);
}

#endif

__device__ inline u32 larger(u32 a, u32 b) { return a > b ? a : b; }
__device__ inline float widen(u16 bits) {
  return INPUT_IS_FP16 ? widen_fp16(bits) : float_of(u32(bits) << 16);
}

#if ROTATES

// To nearest even in x's own type. A NaN may become Inf, which makes the same scale.
__device__ inline float round_to_input(float value) {
  const u32 bits = bits_of(value);
  const u32 half = (bits & kInfinityBits) == kInfinityBits ? 0 : 0x7FFF + (bits >> 16 & 1);
  return widen(INPUT_IS_FP16 ? narrow_fp16(value) : (bits + half) >> 16);
}

// Butterflies 1, 2 and 4 apart lie within a lane. Those 8 and 16 apart cross the quad.
__device__ inline void rotate(float (&values)[8]) {
  constexpr float kRotationFactor = 0.17677669529663688f;  // one over the square root of 32
#pragma unroll
  for (int step = 0; step < 24; ++step) {
    const int apart = 1 << step / 8, i = step % 8;
    if (i & apart) continue;
    const float low = values[i], high = values[i | apart];
    values[i] = low + high;
    values[i | apart] = low - high;
  }
#pragma unroll
  for (float& value : values) {
    value = float_of(swap_in_quad<1>(bits_of(value))) + (lane_in_group() & 1 ? -value : value);
    value = float_of(swap_in_quad<2>(bits_of(value))) + (lane_in_group() & 2 ? -value : value);
    value = round_to_input(value * kRotationFactor);
  }
}

#endif

// Eight scaled values -> their e2m1 codes, the first in the lowest nibble. Nearest even, saturating at 6.
#ifdef __gfx950__

// The values come scaled, and the instruction's own scale is 1, so nothing rests on how it would treat
// scale byte 0 or a subnormal that matters.
__device__ inline u32 encode(const float (&scaled)[8]) {
  u32 codes = 0;
  codes = __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(codes, scaled[0], scaled[1], 1.0f, 0);
  codes = __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(codes, scaled[2], scaled[3], 1.0f, 1);
  codes = __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(codes, scaled[4], scaled[5], 1.0f, 2);
  return __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(codes, scaled[6], scaled[7], 1.0f, 3);
}

#else

__device__ inline u32 encode(const float (&scaled)[8]) {
  u32 codes = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    // Times 2^-126, e2m1's subnormal lies among fp32's, and bits 22 to 24 are the code rounded down.
    const u32 bits = bits_of(scaled[i] * float_of(1 << 23));
    const u32 magnitude = bits & ~kSignBit;
    const u32 nearest = (magnitude + 0x1FFFFF + (magnitude >> 22 & 1)) >> 22;
    codes |= ((nearest < 7 ? nearest : 7) | bits >> 31 << 3) << 4 * i;
  }
  return codes;
}

#endif

// Where aiter's e8m0_shuffle puts a scale: in tiles of 32 rows x 8 blocks, 256 bytes each.
__device__ inline u64 shuffled_offset(u32 row, u32 column) {
  constexpr u64 kTilesPerRow = (BLOCKS_PER_ROW + 7) / 8;
  const u64 tile = row / 32 * kTilesPerRow + column / 8;
  return tile * 256 + (column % 4 * 64 + row % 16 * 4 + column / 4 % 2 * 2 + row / 16 % 2);
}

extern "C" __global__ void fp4gemm_quantize(const EightValues* __restrict__ x, u32* __restrict__ codes,
                                            u8* __restrict__ scales, u32 rows) {
  const u64 lane = (u64(group_y()) * GRID_WIDTH + group_x()) * GROUP_LANES + lane_in_group();
  const u64 block = lane / 4;
  if (block >= u64(rows) * BLOCKS_PER_ROW) return;

  const EightValues loaded = x[lane];
  const u32 row = block / BLOCKS_PER_ROW;
  const u32 column = u32(block) - row * BLOCKS_PER_ROW;

  float values[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] = widen(loaded.pairs[i / 2] >> i % 2 * 16);
#if ROTATES
  rotate(values);
#endif

  // Magnitudes order as their bits do, and there Inf and NaN come last.
  u32 largest = 0;
#pragma unroll
  for (float value : values) largest = larger(largest, bits_of(value) & ~kSignBit);
  largest = larger(largest, swap_in_quad<1>(largest));
  largest = larger(largest, swap_in_quad<2>(largest));

  const bool finite = largest < kInfinityBits;
  const u32 scale = larger((largest + SCALE_CARRY) >> 23, 2) - 2;
  const float inverse = float_of((254 - scale) << 23);
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] = float_of(bits_of(values[i] * inverse) | kTieBreaker);

  codes[lane] = encode(values) & (finite ? ~0u : 0u);
  // The whole quad stores this byte. With no branch, its address is worked out while x is on its way.
  scales[shuffled_offset(row, column)] = finite ? scale : kNanScale;
}
