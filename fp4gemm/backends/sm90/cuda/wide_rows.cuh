// The K loop of a warpgroup that has a wide weight row, whose scales no single factor brings into range.
//
// Each step is multiplied in passes. A pass takes every row's top remaining block and those that e5m2 holds
// beside it, and adds its products at their true scale. Most steps need one pass, and none more than four.
#pragma once
#include "k_loop.cuh"

// A lane's block of one row.
struct PendingBlock {
  Octet codes;
  int scale;
  bool is_pending;

  DEVICE PendingBlock(const Octet& codes, int scale)
      : codes(codes),
        scale(scale),
        is_pending((codes.pair[0] | codes.pair[1] | codes.pair[2] | codes.pair[3]) & 0x77777777 ||
                   scale == 255) {}

  // Decodes the block if this pass takes it, and zeros if not. Returns the factor of the row's pass.
  DEVICE float decode_pass(u32 (&fragments)[STEP_MMAS][4], int row) {
    int top = max(is_pending ? scale : 0, LOWEST_TOP);
    UNROLL for (int lanes = 1; lanes <= 2; lanes *= 2) top = max(top, __shfl_xor_sync(ALL_LANES, top, lanes));
    const bool taken = is_pending && top - scale < TOP_EXPONENT;
    decode_row(fragments, row, taken ? codes : Octet{}, taken ? scale - top + TOP_EXPONENT : 1);
    is_pending &= !taken;
    return top == 255 ? __uint_as_float(NAN_BITS) : row_factor(top);
  }
};

template <typename Factors>
struct WideRowsLoop {
  // Few enough tokens at a time that their accumulators fit beside the tile's.
  static constexpr int SLICE = 64;

  Ring& ring;
  float* acc;
  const WarpSteps steps;
  const RowInfo rows;
  const Factors& factors;
  const int count;

  template <int FIRST = 0>
  DEVICE void add_pass(const u32 (&fragments)[STEP_MMAS][4], u32 tokens, float2 row) {
    constexpr int WIDTH = BLOCK_M - FIRST < SLICE ? BLOCK_M - FIRST : SLICE;
    float products[WIDTH / 2];
    // Or every slice's descriptors are worked out before the first pass, and overflow the uniform registers.
    pin(tokens);
    wgmma_fence();
    multiply_step<WIDTH>(products, fragments, tokens + FIRST * 128, false);
    wgmma_commit();
    wgmma_wait();
    UNROLL for (float& product : products) pin(product);
    UNROLL for (int i = 0; i < WIDTH / 8; i++) {
      const float4 f = at_true_scale(products + 4 * i, factors, FIRST / 8 + i, row);
      float* sums = acc + FIRST / 2 + 4 * i;
      sums[0] += f.x, sums[1] += f.y, sums[2] += f.z, sums[3] += f.w;
    }
    if constexpr (FIRST + WIDTH < BLOCK_M) {
      if (FIRST + WIDTH < count) add_pass<FIRST + WIDTH>(fragments, tokens, row);
    }
  }

  DEVICE void add_step(const WeightStep& w, u32 tokens) {
    PendingBlock first(w.codes[0], rows.scale(0, w.exponents)),
        second(w.codes[1], rows.scale(1, w.exponents));
    ROLLED do {
      u32 fragments[STEP_MMAS][4];
      const float2 row = {first.decode_pass(fragments, 0), second.decode_pass(fragments, 1)};
      pin(fragments);
      add_pass(fragments, tokens, row);
    }
    while (any_in_warpgroup(first.is_pending || second.is_pending, steps.warp));
  }

  DEVICE void run() {
    UNROLL for (int i = 0; i < 4 * FRAGMENTS; i++) acc[i] = 0;
    ROLLED for (int stage = 0; stage < TILE_STAGES; stage++) {
      const int slot = ring.next_full();
      ROLLED for (int index = 0; index < GROUP_STEPS && steps.step(stage, index) < STEPS; index++) {
        const WeightStep w = read_weight_step(steps.piece(ring, slot, index), steps.half());
        const u32 tokens = steps.tokens(ring, FUSED ? stage : slot, index);
        add_step(w, tokens);
      }
      ring.release(slot);
      // Without this, ptxas may take the whole kernel for divergent, and use no uniform registers.
      __syncwarp();
    }
  }
};
