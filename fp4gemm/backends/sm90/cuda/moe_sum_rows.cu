// Weights and adds up each token's rows of one slab, in the order of its slots. A thread takes 16 bytes of
// each. Among PADDED tokens a block takes a whole token, so that padding starts few blocks.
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

DEVICE float4 quad_of(const Octet& chunk, u32 scale, int quad) {
  auto value = [&](int column) {
    if (FP32_PARTIALS) return __uint_as_float(chunk.pair[column % 4]);
    return to_float<Type::fp16>(chunk.pair[column / 2] >> column % 2 * 16) * __uint_as_float(scale << 23);
  };
  return {value(4 * quad), value(4 * quad + 1), value(4 * quad + 2), value(4 * quad + 3)};
}

DEVICE void sum_chunk(const Arguments& args, u32 token, u32 column) {
  const Partials& partials = args.partials;
  float4 totals[QUADS] = {};
  ROLLED for (int first = 0; first < TOP_K; first += SLOTS_AT_ONCE) {
    SlotRow slots[SLOTS_AT_ONCE];
    Octet values[SLOTS_AT_ONCE];
    u32 scales[SLOTS_AT_ONCE];
    UNROLL for (int i = 0; i < SLOTS_AT_ONCE; i++) {
      slots[i] = first + i < TOP_K ? args.slot_rows[token * TOP_K + first + i] : SlotRow::none();
    }
    UNROLL for (int i = 0; i < SLOTS_AT_ONCE; i++) {
      values[i] = {}, scales[i] = 0;
      if (slots[i].row < 0) continue;
      values[i] = as_octet(load_once<false>(partials.chunk(slots[i].row, column)));
      if (!FP32_PARTIALS)
        scales[i] = ((const u8*)partials.four_scales(slots[i].row, column))[column / 16 % 4];
    }
    UNROLL for (int i = 0; i < SLOTS_AT_ONCE; i++) {
      UNROLL for (int j = 0; j < QUADS; j++) totals[j] =
          totals[j] + slots[i].weight * quad_of(values[i], scales[i], j);
    }
  }
  u16* const to = args.y + i64(token) * N + partials.first_column + column;
  const uint2 low = pack_four<DTYPE>(totals[0]), high = pack_four<DTYPE>(totals[QUADS - 1]);
  if constexpr (QUADS == 1) {
    *(uint2*)to = low;
  } else {
    __stcs((uint4*)to, {low.x, low.y, high.x, high.y});
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) fp4gemm_moe_sum_rows(const Arguments args) {
  const u32 chunks = u32(min(args.partials.columns, N - args.partials.first_column)) / CHUNK_COLUMNS;
  const u32 index = blockIdx.x * THREADS + threadIdx.x;
  const u32 token = PADDED ? blockIdx.x : index / chunks, column = index % chunks * CHUNK_COLUMNS;
  pdl_wait();
  pdl_launch_dependents();
  if (token >= args.tokens) return;
  if (!PADDED) return sum_chunk(args, token, column);
  if (args.slot_rows[token].row < 0) return;
  ROLLED for (u32 chunk = threadIdx.x; chunk < chunks; chunk += THREADS) {
    sum_chunk(args, token, chunk * CHUNK_COLUMNS);
  }
}
