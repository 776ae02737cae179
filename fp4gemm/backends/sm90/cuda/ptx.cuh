// Names for the PTX instructions that the kernels use.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

constexpr u32 ALL_LANES = ~0u;

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
__host__ __device__ constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

__host__ __device__ constexpr int log2_above(int a) { return a <= 1 ? 0 : 1 + log2_above(ceil_div(a, 2)); }

DEVICE int lane_id() { return threadIdx.x % 32; }
// The shuffle tells the compiler that the result is the same for the whole warp.
DEVICE int warp_id() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }

// True in one lane. Unlike a test of the lane's number, it tells the compiler so, which shortens TMA copies.
DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// What a rare path derives from this copy is worked out there, and holds no register in the fast one.
DEVICE int unhoistable(int value) { return __shfl_sync(ALL_LANES, value, lane_id()); }

DEVICE u32 permute_bytes(u32 low, u32 high, u32 selector) {
  u32 result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// Arithmetic on two bf16 values in a word.

#define DEFINE_PAIR_OP(name, instruction)                            \
  DEVICE u32 name(u32 a, u32 b) {                                    \
    u32 result;                                                      \
    asm(instruction " %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b)); \
    return result;                                                   \
  }
DEFINE_PAIR_OP(pair_multiply, "mul.rn.bf16x2")
DEFINE_PAIR_OP(pair_max, "max.bf16x2")
DEFINE_PAIR_OP(pair_max_magnitude, "max.NaN.xorsign.abs.bf16x2")
DEFINE_PAIR_OP(pair_limit_magnitude, "min.NaN.xorsign.abs.bf16x2")

DEVICE u32 pair_fma(u32 a, u32 b, u32 c) {
  u32 result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// Loads that stay where they are written, so that a kernel can issue them long before it needs them. None is
// read-only (.nc): those promise that no one writes the data while the kernel runs, and the one ahead may.

DEVICE u64 evict_first_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

template <bool EVICT_FIRST>
DEVICE uint4 load_once(const void* address) {
  uint4 v;
  if constexpr (EVICT_FIRST) {
    asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(address), "l"(evict_first_policy()));
  } else {
    asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(address));
  }
  return v;
}

DEVICE u32 load_u16(const void* address) {
  u32 value;
  asm volatile("ld.global.u16 %0, [%1];" : "=r"(value) : "l"(address));
  return value;
}

DEVICE u32 load_u32(const void* address) {
  u32 value;
  asm volatile("ld.global.u32 %0, [%1];" : "=r"(value) : "l"(address));
  return value;
}

DEVICE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

DEVICE void prefetch_to_l2(const void* address, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

// Drops a line of 128 bytes that no one will read again, so that L2 does not write it back.
DEVICE void discard_line(const void* address) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(address) : "memory");
}

DEVICE void add_to_global(float* address, float a, float b) {
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(address), "f"(a), "f"(b));
}

// Adds one for the warp, whose first lane gets the count before that. Given one address for all lanes, ptxas
// would merge their adds, and wait for the result here.
DEVICE u32 fetch_and_count(u32* counter) {
  const u32 lane = unhoistable(lane_id());
  return lane == 0 ? atomicAdd(counter + lane_id(), 1) : 0;
}

// A counter through which blocks hand their results to one another.

DEVICE void count_with_release(u32* counter, u32 count = 1) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(count) : "memory");
}

DEVICE u32 load_with_acquire(const u32* counter) {
  u32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

// Programmatic dependent launch (PDL): a kernel may start before the one ahead of it has ended, and its wait
// covers that kernel alone. A call's first kernel waits before it touches memory or lets the next one start,
// so the others can load weights at once.

DEVICE void pdl_launch_dependents() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }
DEVICE void pdl_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Kernels that this thread then starts may read, before their own wait, whatever its wait has covered.
DEVICE void fence_before_dependents() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// Barriers. A u32 address is one in shared memory.

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

template <typename T>
DEVICE T* shared_pointer(u32 address) {
  return (T*)__cvta_shared_to_generic(address);
}

DEVICE u32 address_in_block(u32 address, u32 rank) {
  u32 mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

DEVICE void sync_threads(int name, int count) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(count) : "memory");
}

// Barriers 8 and up are kept for this.
DEVICE bool any_in_warpgroup(bool vote, u32 warp) {
  u32 any;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; bar.red.or.pred p, %2, 128, p; selp.u32 %0, 1, 0, p; }"
               : "=r"(any)
               : "r"(u32(vote)), "r"(8 + warp / 4));
  // The vote tells the compiler that the result is the same for the whole warp.
  return __any_sync(ALL_LANES, any);
}

DEVICE void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.release;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.acquire;" ::: "memory"); }

DEVICE void barrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

DEVICE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

DEVICE void barrier_arrive_in_block(u32 barrier, u32 rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_block(barrier, rank))
               : "memory");
}

DEVICE void barrier_expect(u32 barrier, int bytes) {
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

DEVICE void barrier_arrive_expecting(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

DEVICE void barrier_wait(u32 barrier, u32 phase) {
  asm volatile(
      "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; "
      "}" ::"r"(barrier),
      "r"(phase)
      : "memory");
}

// A pair that also hands one block's writes to another of its cluster.

DEVICE void barrier_release_to_block(u32 barrier, u32 rank) {
  asm volatile(
      "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];" ::"r"(address_in_block(barrier, rank))
      : "memory");
}

DEVICE void barrier_acquire_from_cluster(u32 barrier, u32 phase) {
  asm volatile(
      "{ .reg .pred done; again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], %1; "
      "@!done bra again; }" ::"r"(barrier),
      "r"(phase)
      : "memory");
}

// Asynchronous copies into shared memory, by the TMA unit or by each thread, which report to a barrier.

#define TMA_LOAD "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"

template <bool EVICT_FIRST>
DEVICE void tma_load(u32 to, const void* from, int bytes, u32 barrier) {
  if constexpr (EVICT_FIRST) {
    asm volatile(TMA_LOAD ".L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(to), "l"(from), "r"(bytes),
                 "r"(barrier), "l"(evict_first_policy())
                 : "memory");
  } else {
    asm volatile(TMA_LOAD " [%0], [%1], %2, [%3];" ::"r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
  }
}

// Copies out of shared memory. The thread that issues them commits them as a group, and waits for groups.

DEVICE void tma_store(void* to, const void* from, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to),
               "r"(shared_address(from)), "r"(bytes)
               : "memory");
}

DEVICE void tma_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
DEVICE void tma_wait_until_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
DEVICE void tma_wait_until_stored() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// What cuTensorMapEncodeTiled writes.
struct alignas(64) TensorMap {
  u64 words[16];
};

// Copies the map's box at that corner. What lies outside the tensor reads as zero.
DEVICE void tma_load_box(u32 to, const TensorMap& map, int column, int row, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], "
      "[%4];" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(barrier)
      : "memory");
}

DEVICE void cp_async_16_bytes(u32 to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

DEVICE void barrier_arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Lets the tensor cores and TMA read what this thread stored in shared memory.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Lets TMA read what this thread has acquired from other blocks.
DEVICE void fence_async_proxy_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

DEVICE void send_to_block(u32 to, u32 barrier, u32 rank, float4 v) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
          address_in_block(to, rank)),
      "r"(address_in_block(barrier, rank)), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w)
      : "memory");
}

template <int COUNT>
DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}
