// What hiprtc gives a kernel with no header, written on clang's builtins so that ROCm is not needed.
#pragma once

#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __host__ __attribute__((host))
#define __shared__ __attribute__((shared))
#define __constant__ __attribute__((constant))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __forceinline__ inline __attribute__((always_inline))
#define __HIP_PLATFORM_AMD__ 1
#define __HIPCC_RTC__ 1

#define SIM_THREADS(threads) __attribute__((amdgpu_flat_work_group_size(1, threads)))
#define SIM_THREADS_AND_WAVES(threads, waves) SIM_THREADS(threads) __attribute__((amdgpu_waves_per_eu(waves)))
#define SIM_THIRD(first, second, third, ...) third
#define __launch_bounds__(...) SIM_THIRD(__VA_ARGS__, SIM_THREADS_AND_WAVES, SIM_THREADS, )(__VA_ARGS__)
#define SIM_FUNCTION __device__ __forceinline__ __attribute__((nodebug))

typedef __INT8_TYPE__ int8_t;
typedef __INT16_TYPE__ int16_t;
typedef __INT32_TYPE__ int32_t;
typedef __INT64_TYPE__ int64_t;
typedef __UINT8_TYPE__ uint8_t;
typedef __UINT16_TYPE__ uint16_t;
typedef __UINT32_TYPE__ uint32_t;
typedef __UINT64_TYPE__ uint64_t;
typedef __UINTPTR_TYPE__ uintptr_t;
typedef __SIZE_TYPE__ size_t;
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned uint;

// Where a thread is

#define SIM_AXIS(axis, value)                                 \
  static SIM_FUNCTION unsigned get_##axis() { return value; } \
  __declspec(property(get = get_##axis)) unsigned axis;
#define SIM_COORDINATES(name, along_x, along_y, along_z)            \
  extern const __device__ __attribute__((weak)) struct sim_##name { \
    SIM_AXIS(x, along_x) SIM_AXIS(y, along_y) SIM_AXIS(z, along_z)  \
  } name;
#define SIM_BUILTIN_COORDINATES(name, builtin) \
  SIM_COORDINATES(name, builtin##_x(), builtin##_y(), builtin##_z())
#define SIM_BLOCK_COUNT(axis) ((const unsigned*)__builtin_amdgcn_implicitarg_ptr())[axis]

SIM_BUILTIN_COORDINATES(threadIdx, __builtin_amdgcn_workitem_id)
SIM_BUILTIN_COORDINATES(blockIdx, __builtin_amdgcn_workgroup_id)
SIM_BUILTIN_COORDINATES(blockDim, __builtin_amdgcn_workgroup_size)
SIM_COORDINATES(gridDim, SIM_BLOCK_COUNT(0), SIM_BLOCK_COUNT(1), SIM_BLOCK_COUNT(2))
constexpr int warpSize = 64;

SIM_FUNCTION unsigned __lane_id() { return __builtin_amdgcn_mbcnt_hi(-1, __builtin_amdgcn_mbcnt_lo(-1, 0)); }

// Barriers and fences

SIM_FUNCTION void __syncthreads() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
SIM_FUNCTION void __threadfence_block() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "workgroup"); }
SIM_FUNCTION void __threadfence() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent"); }
SIM_FUNCTION long long clock64() { return __builtin_amdgcn_s_memtime(); }
SIM_FUNCTION long long wall_clock64() { return __builtin_amdgcn_s_memrealtime(); }

// Between the lanes of a wave

SIM_FUNCTION unsigned long long __ballot(int vote) { return __builtin_amdgcn_ballot_w64(vote); }
SIM_FUNCTION int __any(int vote) { return __ballot(vote) != 0; }
SIM_FUNCTION int __all(int vote) { return __ballot(!vote) == 0; }

template <typename T>
SIM_FUNCTION T __shfl(T value, int lane, int width = warpSize) {
  const int source = (__lane_id() & ~(width - 1)) + (lane & (width - 1));
  int words[(sizeof(T) + 3) / 4] = {};
  __builtin_memcpy(words, &value, sizeof(T));
  for (int& word : words) word = __builtin_amdgcn_ds_bpermute(4 * source, word);
  __builtin_memcpy(&value, words, sizeof(T));
  return value;
}
template <typename T>
SIM_FUNCTION T __shfl_xor(T value, int mask, int width = warpSize) {
  const int own = __lane_id(), other = own ^ mask;
  return __shfl(value, other >= ((own + width) & ~(width - 1)) ? own : other);
}
template <typename T>
SIM_FUNCTION T __shfl_down(T value, unsigned by, int width = warpSize) {
  const int own = __lane_id() & (width - 1);
  return __shfl(value, own + by >= width ? own : own + by, width);
}
template <typename T>
SIM_FUNCTION T __shfl_up(T value, unsigned by, int width = warpSize) {
  const int own = __lane_id() & (width - 1);
  return __shfl(value, own < by ? own : own - by, width);
}

// Atomics

template <typename T>
struct SimSame {
  using Type = T;
};
#define SIM_ATOMIC(name, builtin)                                            \
  template <typename T>                                                      \
  SIM_FUNCTION T name(T* address, typename SimSame<T>::Type value) {         \
    return builtin(address, value, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE); \
  }
SIM_ATOMIC(atomicAdd, __scoped_atomic_fetch_add)
SIM_ATOMIC(unsafeAtomicAdd, __scoped_atomic_fetch_add)
SIM_ATOMIC(atomicSub, __scoped_atomic_fetch_sub)
SIM_ATOMIC(atomicMin, __scoped_atomic_fetch_min)
SIM_ATOMIC(atomicMax, __scoped_atomic_fetch_max)
SIM_ATOMIC(atomicAnd, __scoped_atomic_fetch_and)
SIM_ATOMIC(atomicOr, __scoped_atomic_fetch_or)
SIM_ATOMIC(atomicXor, __scoped_atomic_fetch_xor)
SIM_ATOMIC(atomicExch, __scoped_atomic_exchange_n)

template <typename T>
SIM_FUNCTION T atomicCAS(T* address, typename SimSame<T>::Type expected, typename SimSame<T>::Type value) {
  __scoped_atomic_compare_exchange_n(address, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED,
                                     __MEMORY_SCOPE_DEVICE);
  return expected;
}

// Bits and arithmetic

template <typename T>
SIM_FUNCTION T __ldg(const T* address) {
  return *address;
}
template <typename A, typename B>
SIM_FUNCTION auto min(A a, B b) -> decltype(a + b) {
  return __builtin_elementwise_min(decltype(a + b)(a), decltype(a + b)(b));
}
template <typename A, typename B>
SIM_FUNCTION auto max(A a, B b) -> decltype(a + b) {
  return __builtin_elementwise_max(decltype(a + b)(a), decltype(a + b)(b));
}
template <typename T>
SIM_FUNCTION T abs(T x) {
  return __builtin_elementwise_abs(x);
}

SIM_FUNCTION unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
SIM_FUNCTION int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
SIM_FUNCTION float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
SIM_FUNCTION float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
SIM_FUNCTION int __float2int_rn(float x) { return __builtin_rintf(x); }
SIM_FUNCTION unsigned __popc(unsigned x) { return __builtin_popcount(x); }
SIM_FUNCTION unsigned __popcll(unsigned long long x) { return __builtin_popcountll(x); }
SIM_FUNCTION int __clz(int x) { return x ? __builtin_clz(x) : 32; }
SIM_FUNCTION unsigned __ffs(unsigned x) { return __builtin_ffs(x); }
SIM_FUNCTION unsigned __ffsll(unsigned long long x) { return __builtin_ffsll(x); }
SIM_FUNCTION unsigned __brev(unsigned x) { return __builtin_bitreverse32(x); }
SIM_FUNCTION unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
SIM_FUNCTION void* memcpy(void* to, const void* from, size_t bytes) {
  return __builtin_memcpy(to, from, bytes);
}

#define SIM_UNARY(name) \
  SIM_FUNCTION float name(float x) { return __builtin_##name(x); }
#define SIM_BINARY(name) \
  SIM_FUNCTION float name(float x, float y) { return __builtin_##name(x, y); }
// clang-format off
SIM_UNARY(fabsf) SIM_UNARY(floorf) SIM_UNARY(ceilf) SIM_UNARY(truncf) SIM_UNARY(rintf) SIM_UNARY(roundf)
SIM_UNARY(nearbyintf) SIM_UNARY(sqrtf) SIM_UNARY(expf) SIM_UNARY(exp2f) SIM_UNARY(logf) SIM_UNARY(log2f)
SIM_BINARY(fminf) SIM_BINARY(fmaxf) SIM_BINARY(copysignf)
    // clang-format on
    SIM_FUNCTION float fmaf(float a, float b, float c) {
  return __builtin_fmaf(a, b, c);
}
SIM_FUNCTION float ldexpf(float x, int power) { return __builtin_ldexpf(x, power); }
SIM_FUNCTION float rsqrtf(float x) { return 1 / sqrtf(x); }
SIM_FUNCTION bool isnan(float x) { return __builtin_isnan(x); }
SIM_FUNCTION bool isinf(float x) { return __builtin_isinf(x); }
SIM_FUNCTION float __expf(float x) { return __builtin_amdgcn_exp2f(0x1.715476p0f * x); }
SIM_FUNCTION float __log2f(float x) { return __builtin_amdgcn_logf(x); }
SIM_FUNCTION float __frcp_rn(float x) { return 1 / x; }
SIM_FUNCTION float __fdividef(float x, float y) { return x / y; }

// Short vectors

#define SIM_ARITHMETIC(name, T, count, sign)                               \
  SIM_FUNCTION name& operator sign## = (name & a, name b) {                \
    for (int at = 0; at < count; at++) ((T*)&a)[at] sign## = ((T*)&b)[at]; \
    return a;                                                              \
  }                                                                        \
  SIM_FUNCTION name operator sign(name a, name b) { return a sign## = b; }
#define SIM_VECTOR(name, T, count, ...)           \
  struct alignas(count * sizeof(T)) name {        \
    T __VA_ARGS__;                                \
  };                                              \
  template <typename... Items>                    \
  SIM_FUNCTION name make_##name(Items... items) { \
    return {static_cast<T>(items)...};            \
  }                                               \
  SIM_ARITHMETIC(name, T, count, +) SIM_ARITHMETIC(name, T, count, -) SIM_ARITHMETIC(name, T, count, *)
#define SIM_VECTORS(name, T) SIM_VECTOR(name##2, T, 2, x, y) SIM_VECTOR(name##4, T, 4, x, y, z, w)
// clang-format off
SIM_VECTORS(char, char) SIM_VECTORS(uchar, uchar) SIM_VECTORS(short, short) SIM_VECTORS(ushort, ushort)
SIM_VECTORS(int, int) SIM_VECTORS(uint, uint) SIM_VECTORS(float, float) SIM_VECTORS(double, double)
SIM_VECTORS(longlong, long long) SIM_VECTORS(ulonglong, unsigned long long)
// clang-format on

#include "hip_fp16.h"
