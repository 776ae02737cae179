// wgmma with its first operand in registers, for each width that a tile can have. Uses OPERAND.
#pragma once
#include "config.h"

// acc = a * b, plus acc if `add`. `a` is 64 weight rows; `b` describes WIDTH tokens in shared memory.
template <int WIDTH>
DEVICE void wgmma(float* acc, const u32 (&a)[4], u64 b, bool add);

// The descriptor of a swizzled panel: rows of 128 bytes, in groups of eight. Adding 2 moves on by one wgmma.
DEVICE u64 panel_descriptor(u32 address) { return 0x4000004000010000 | (address & 0x3ffff) >> 4; }

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

// wgmma uses registers after it is issued. These keep the compiler from moving their other uses across it.
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)); }
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }

// Inline assembly cannot take an array, so each width spells out its operands.
// clang-format off
#define ACC_FROM(i) "+f"(acc[i]), "+f"(acc[i + 1]), "+f"(acc[i + 2]), "+f"(acc[i + 3])
#define ACC_8 ACC_FROM(0)
#define ACC_16 ACC_8, ACC_FROM(4)
#define ACC_32 ACC_16, ACC_FROM(8), ACC_FROM(12)
#define ACC_48 ACC_32, ACC_FROM(16), ACC_FROM(20)
#define ACC_64 ACC_48, ACC_FROM(24), ACC_FROM(28)
#define ACC_80 ACC_64, ACC_FROM(32), ACC_FROM(36)
#define ACC_88 ACC_80, ACC_FROM(40)
#define ACC_96 ACC_88, ACC_FROM(44)
#define ACC_104 ACC_96, ACC_FROM(48)
#define ACC_112 ACC_104, ACC_FROM(52)
#define ACC_120 ACC_112, ACC_FROM(56)
#define ACC_128 ACC_120, ACC_FROM(60)
#define ACC_136 ACC_128, ACC_FROM(64)
#define ACC_144 ACC_136, ACC_FROM(68)
#define ACC_152 ACC_144, ACC_FROM(72)
#define ACC_160 ACC_152, ACC_FROM(76)
#define ACC_168 ACC_160, ACC_FROM(80)
#define ACC_176 ACC_168, ACC_FROM(84)
#define NAMES_8 "%0, %1, %2, %3"
#define NAMES_16 NAMES_8 ", %4, %5, %6, %7"
#define NAMES_32 NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_48 NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define NAMES_64 NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_80 NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NAMES_88 NAMES_80 ", %40, %41, %42, %43"
#define NAMES_96 NAMES_88 ", %44, %45, %46, %47"
#define NAMES_104 NAMES_96 ", %48, %49, %50, %51"
#define NAMES_112 NAMES_104 ", %52, %53, %54, %55"
#define NAMES_120 NAMES_112 ", %56, %57, %58, %59"
#define NAMES_128 NAMES_120 ", %60, %61, %62, %63"
#define NAMES_136 NAMES_128 ", %64, %65, %66, %67"
#define NAMES_144 NAMES_136 ", %68, %69, %70, %71"
#define NAMES_152 NAMES_144 ", %72, %73, %74, %75"
#define NAMES_160 NAMES_152 ", %76, %77, %78, %79"
#define NAMES_168 NAMES_160 ", %80, %81, %82, %83"
#define NAMES_176 NAMES_168 ", %84, %85, %86, %87"

// The preprocessor chooses, so that each width's long list of operands is parsed for one type only.
#if defined(OPERAND_IS_e5m2)
#define WGMMA_TYPES "k32.f32.e5m2.e5m2"
#define WGMMA_FLAGS "1, 1"
#elif defined(OPERAND_IS_e4m3)
#define WGMMA_TYPES "k32.f32.e5m2.e4m3"
#define WGMMA_FLAGS "1, 1"
#elif defined(OPERAND_IS_bf16)
#define WGMMA_TYPES "k16.f32.bf16.bf16"
#define WGMMA_FLAGS "1, 1, 0"
#elif defined(OPERAND_IS_fp16)
#define WGMMA_TYPES "k16.f32.f16.f16"
#define WGMMA_FLAGS "1, 1, 0"
#endif

#define DEFINE_WGMMA(WIDTH, A_AND_B, ADD)                                                       \
  template <>                                                                                   \
  DEVICE void wgmma<WIDTH>(float* acc, const u32 (&a)[4], u64 b, bool add) {                    \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, " ADD ", 0; "                              \
                 "wgmma.mma_async.sync.aligned.m64n" #WIDTH WGMMA_TYPES                         \
                 " {" NAMES_##WIDTH "}, " A_AND_B ", add, " WGMMA_FLAGS "; }"                   \
                 : ACC_##WIDTH                                                                  \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(add)));          \
  }

DEFINE_WGMMA(8, "{%4, %5, %6, %7}, %8", "%9")
DEFINE_WGMMA(16, "{%8, %9, %10, %11}, %12", "%13")
DEFINE_WGMMA(32, "{%16, %17, %18, %19}, %20", "%21")
DEFINE_WGMMA(48, "{%24, %25, %26, %27}, %28", "%29")
DEFINE_WGMMA(64, "{%32, %33, %34, %35}, %36", "%37")
DEFINE_WGMMA(80, "{%40, %41, %42, %43}, %44", "%45")
DEFINE_WGMMA(88, "{%44, %45, %46, %47}, %48", "%49")
DEFINE_WGMMA(96, "{%48, %49, %50, %51}, %52", "%53")
DEFINE_WGMMA(104, "{%52, %53, %54, %55}, %56", "%57")
DEFINE_WGMMA(112, "{%56, %57, %58, %59}, %60", "%61")
DEFINE_WGMMA(120, "{%60, %61, %62, %63}, %64", "%65")
DEFINE_WGMMA(128, "{%64, %65, %66, %67}, %68", "%69")
DEFINE_WGMMA(136, "{%68, %69, %70, %71}, %72", "%73")
DEFINE_WGMMA(144, "{%72, %73, %74, %75}, %76", "%77")
DEFINE_WGMMA(152, "{%76, %77, %78, %79}, %80", "%81")
DEFINE_WGMMA(160, "{%80, %81, %82, %83}, %84", "%85")
DEFINE_WGMMA(168, "{%84, %85, %86, %87}, %88", "%89")
DEFINE_WGMMA(176, "{%88, %89, %90, %91}, %92", "%93")
// clang-format on
