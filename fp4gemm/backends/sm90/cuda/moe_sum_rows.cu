// Weights and adds up each token's rows of one slab, in the order of its slots. A thread takes 16 bytes of
// each, and blocks go plane by plane, so that neighbouring rows are read at about the same time. Among PADDED
// tokens a block takes a whole token, so that padding starts few blocks.
#include "partials.cuh"
#include "schedule.cuh"

constexpr int QUADS = CHUNK_COLUMNS / 4;
constexpr int SLOTS_AT_ONCE = ceil_div(TOP_K, ceil_div(TOP_K, 10));

struct Arguments {
  Partials partials;
  const SlotRow* slot_rows;
  u16* y;
  i64 tokens;
};

DEVICE float4 quad_of(const Octet& chunk, int quad) {
  auto value = [&](int column) {
    if (FP32_PARTIALS) return __uint_as_float(chunk.pair[column % 4]);
    return to_float<Type::fp16>(chunk.pair[column / 2] >> column % 2 * 16);
  };
  return {value(4 * quad), value(4 * quad + 1), value(4 * quad + 2), value(4 * quad + 3)};
}

// A whole warp calls this. Each eight lanes share a line of each row.
DEVICE void sum_chunk(const Arguments& args, u32 token, u32 column) {
  const Partials& partials = args.partials;
  const bool wanted = column < partials.columns;
  const u32 chunk = column / CHUNK_COLUMNS % PLANE_CHUNKS;
  const u64 plane = partials.index(column / PLANE_COLUMNS, 0);
  const PlaneRow* const rows = partials.values + plane;
  auto slot_row = [&](int slot) {
    return wanted && slot < TOP_K ? args.slot_rows[token * TOP_K + slot] : SlotRow::none();
  };
  float4 totals[QUADS] = {};
  ROLLED for (int first = 0; first < TOP_K; first += SLOTS_AT_ONCE) {
    SlotRow slots[SLOTS_AT_ONCE];
    Octet values[SLOTS_AT_ONCE];
    u32 scales[SLOTS_AT_ONCE];
    UNROLL for (int i = 0; i < SLOTS_AT_ONCE; i++) slots[i] = slot_row(first + i);
    UNROLL for (int i = 0; i < SLOTS_AT_ONCE; i++) {
      const u32 row = slots[i].row;
      values[i] = {}, scales[i] = 0;
      if (slots[i].row < 0) continue;
      values[i] = as_octet(load_once<false>(rows[row].chunks + swizzled(chunk, row)));
      if (!FP32_PARTIALS) scales[i] = ((const u8*)(partials.scales + plane + row))[column / 16 % 4];
    }
    UNROLL for (int i = 0; i < SLOTS_AT_ONCE; i++) {
      // Where this product is subnormal, what it loses is less than y can hold.
      const float factor = slots[i].weight * (FP32_PARTIALS ? 1 : __uint_as_float(scales[i] << 23));
      UNROLL for (int j = 0; j < QUADS; j++) totals[j] = totals[j] + factor * quad_of(values[i], j);
    }
  }
  u16* const to = args.y + i64(token) * N + partials.first_column + column;
  const uint2 low = pack_four<DTYPE>(totals[0]), high = pack_four<DTYPE>(totals[QUADS - 1]);
  if (wanted && partials.first_column + column < N) {
    if constexpr (QUADS == 1) {
      *(uint2*)to = low;
    } else {
      __stcs((uint4*)to, {low.x, low.y, high.x, high.y});
    }
  }
  __syncwarp();
  UNROLL for (int first = 0; first < TOP_K; first += 8) {
    if (const int row = slot_row(first + chunk % 8).row; row >= 0)
      discard_line(rows[row].chunks + chunk / 8 * 8);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) fp4gemm_moe_sum_rows(const Arguments args) {
  pdl_wait();
  pdl_launch_dependents();
  if constexpr (PADDED) {
    if (args.slot_rows[blockIdx.x].row < 0) return;
    ROLLED for (u32 first = 0; first < args.partials.columns; first += THREADS * CHUNK_COLUMNS) {
      sum_chunk(args, blockIdx.x, first + threadIdx.x * CHUNK_COLUMNS);
    }
  } else {
    const u32 row = (blockIdx.x * THREADS + threadIdx.x) / PLANE_CHUNKS, tokens = args.tokens;
    sum_chunk(args, row % tokens, row / tokens * PLANE_COLUMNS + threadIdx.x % PLANE_CHUNKS * CHUNK_COLUMNS);
  }
}
