// HIP's fp16, as clang's own type.
#pragma once

typedef _Float16 __half;
typedef __half half;
struct alignas(4) __half2 {
  __half x, y;
};
typedef __half2 half2;

SIM_FUNCTION float __half2float(__half x) { return x; }
SIM_FUNCTION __half __float2half(float x) { return x; }
SIM_FUNCTION __half __float2half_rn(float x) { return x; }
SIM_FUNCTION float2 __half22float2(__half2 pair) { return make_float2(pair.x, pair.y); }
SIM_FUNCTION __half2 __floats2half2_rn(float x, float y) { return {__half(x), __half(y)}; }
SIM_FUNCTION ushort __half_as_ushort(__half x) { return __builtin_bit_cast(ushort, x); }
SIM_FUNCTION __half __ushort_as_half(ushort x) { return __builtin_bit_cast(__half, x); }
