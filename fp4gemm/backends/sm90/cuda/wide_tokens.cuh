// Computes the results of wide tokens again, at their true scale, on the bf16 tensor cores and straight from
// global memory. Each warp repairs its own part of K, eight tokens at a time.
#pragma once
#include "k_loop.cuh"

// The fragment of a warp's 16 columns whose token `lane / 4` is prepared in `row`.
DEVICE float4 exact_fragment(const Weights& weights, i64 strip, RowInfo rows, const WarpSteps& steps,
                             const PreparedTokens& prepared, int row) {
  // A step is loaded while the one before is multiplied, and brought to L2 this many before that.
  constexpr int PREFETCHED = 3, WARP_STEPS = TILE_STAGES * GROUP_STEPS;
  auto step_at = [&](int i) { return steps.step(i / GROUP_STEPS, i % GROUP_STEPS); };
  auto loaded_step = [&](int i) { return min(step_at(min(i, WARP_STEPS - 1)), STEPS - 1); };
  auto load_weights = [&](int i) {
    return load_weight_step<false>(weights.piece(strip, loaded_step(i)), steps.half());
  };
  const float factor = prepared.factors[row];
  auto load_tokens = [&](int i) {
    return prepared.read(row, loaded_step(i) - (FUSED ? steps.first_step : 0), factor);
  };
  if (step_at(0) >= STEPS) return {};
  WeightStep next_w = load_weights(0);
  TokenStep next_x = load_tokens(0);
  float4 sum = {};
  ROLLED for (int i = 0; i < WARP_STEPS && step_at(i) < STEPS; i++) {
    const WeightStep w = next_w;
    const TokenStep x = next_x;
    next_w = load_weights(i + 1);
    next_x = load_tokens(i + 1);
    prefetch_to_l2(weights.piece(strip, loaded_step(i + 1 + PREFETCHED)) + lane_id() * PIECE_BYTES / 32);
    UNROLL for (int word = 0; word < 4; word++) {
      ExactWeights(w, rows, word).multiply<FP8 ? Type::bf16 : OPERAND>(sum, x.exactly(word, factor));
    }
  }
  return sum;
}
