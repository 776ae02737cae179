// HIP's bf16, as clang's own type.
#pragma once

typedef __bf16 __hip_bfloat16;
struct alignas(4) __hip_bfloat162 {
  __hip_bfloat16 x, y;
};

SIM_FUNCTION float __bfloat162float(__hip_bfloat16 x) { return x; }
SIM_FUNCTION __hip_bfloat16 __float2bfloat16(float x) { return x; }
SIM_FUNCTION float2 __bfloat1622float2(__hip_bfloat162 pair) { return make_float2(pair.x, pair.y); }
SIM_FUNCTION __hip_bfloat162 __float22bfloat162_rn(float2 pair) { return {__bf16(pair.x), __bf16(pair.y)}; }
SIM_FUNCTION ushort __bfloat16_as_ushort(__hip_bfloat16 x) { return __builtin_bit_cast(ushort, x); }
SIM_FUNCTION __hip_bfloat16 __ushort_as_bfloat16(ushort x) { return __builtin_bit_cast(__hip_bfloat16, x); }
