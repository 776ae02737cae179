// The number formats of activations, biases and outputs.
#pragma once
#include "ptx.cuh"

enum class Type { none, e5m2, e4m3, bf16, fp16, fp32, int32, int64 };

constexpr u32 NAN_BITS = 0x7fc00000;

// Eight 16-bit values. Four neighbouring lanes hold a block of 32.
struct alignas(16) Octet {
  u32 pair[4];
};

DEVICE Octet as_octet(uint4 v) { return {{v.x, v.y, v.z, v.w}}; }
DEVICE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
DEVICE float4 operator*(float a, float4 b) { return {a * b.x, a * b.y, a * b.z, a * b.w}; }
DEVICE u32 twice(u32 bits) { return bits * 0x10001; }

template <Type TYPE>
DEVICE u32 pack_pair(float low, float high) {
  u32 pair;
  if constexpr (TYPE == Type::fp16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <Type TYPE>
DEVICE uint2 pack_four(float4 f) {
  return {pack_pair<TYPE>(f.x, f.y), pack_pair<TYPE>(f.z, f.w)};
}

// The value whose bits are the low bits of the word.
template <Type TYPE>
DEVICE float to_float(u32 bits) {
  if constexpr (TYPE == Type::fp16) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(bits)));
    return value;
  } else {
    return __uint_as_float(TYPE == Type::bf16 ? bits << 16 : bits);
  }
}

// Loading and converting are apart, since converting waits for the load. An absent tensor reads as zero.
template <Type TYPE>
DEVICE u32 load_bits(const void* values, i64 index) {
  if constexpr (TYPE == Type::none) return 0;
  return TYPE == Type::fp32 ? load_u32((const u32*)values + index) : load_u16((const u16*)values + index);
}

// Two neighbouring values of a bias, for the columns of one lane's fragments.
template <Type TYPE>
struct BiasPair {
  u32 first, second;

  DEVICE BiasPair() {}
  DEVICE BiasPair(const void* bias, i64 row_start, int column, int columns)
      : first(load_bits<TYPE>(bias, row_start + min(column, columns - 1))),
        second(load_bits<TYPE>(bias, row_start + min(column + 1, columns - 1))) {}

  DEVICE float4 added_to(float4 f) const {
    if constexpr (TYPE == Type::none) return f;
    const float a = to_float<TYPE>(first), b = to_float<TYPE>(second);
    return {f.x + a, f.y + a, f.z + b, f.w + b};
  }
};
