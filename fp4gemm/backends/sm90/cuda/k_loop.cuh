// The K loop of every wgmma kernel: a warpgroup decodes 64 weight rows into registers and multiplies them by
// a tile of tokens in shared memory.
//
// The FP8 tensor cores keep only about 14 bits as they sum, so with PROMOTES their sum is added to an fp32
// one after each batch of BATCH stages. With AHEAD, the next batch is decoded while this one is multiplied.
#pragma once
#include "producer.cuh"
#include "wgmma.cuh"

constexpr int BATCH_STEPS = BATCH * GROUP_STEPS, BATCHES = TILE_STAGES / BATCH;
constexpr int STEP_MMAS = 4 * PANELS_PER_STEP, BATCH_MMAS = BATCH_STEPS * STEP_MMAS, FRAGMENTS = BLOCK_M / 8;
// Prepared tokens are shuffled within a step, so only x in place can end inside one.
constexpr int ROW_MMAS = X_IN_PLACE ? K * STEP_MMAS / STEP : STEPS * STEP_MMAS;
constexpr int LAST_BATCH_MMAS = STOPS_AT_K ? ROW_MMAS - (BATCHES - 1) * BATCH_MMAS : BATCH_MMAS;
constexpr bool MULTIPLIES_PAST_K = RAGGED_STEPS && !STOPS_AT_K;

// A consumer warp's share of a tile: GROUP_STEPS steps of each stage, of half a strip.
struct WarpSteps {
  u32 warp;
  int first_step;

  // What a rare path derives from this copy is worked out there, and holds no register in the fast one.
  DEVICE WarpSteps unhoistable() const { return {__shfl_sync(ALL_LANES, warp, 0), first_step}; }

  DEVICE int half() const { return warp % 2; }
  DEVICE int in_stage(int index) const {
    return (GROUPS_K > 1 ? warp / 4 / GROUPS_N * GROUP_STEPS : 0) + index;
  }
  DEVICE int step(int stage, int index) const { return first_step + stage * STAGE_STEPS + in_stage(index); }

  DEVICE const u8* piece(const Ring& ring, int slot, int index) const {
    const u32 strip = ring.weights(slot) + warp / 2 % (2 * GROUPS_N) * STRIP_STAGE_BYTES;
    return shared_pointer<u8>(strip + in_stage(index) * PIECE_BYTES);
  }
  DEVICE u32 tokens(const Ring& ring, int slot, int index) const {
    return ring.tokens(slot) + in_stage(index) * PANELS_PER_STEP * PANEL_BYTES;
  }
};

// A lane's share of a warp's 16 columns x BLOCK_M tokens.
struct Accumulators {
  float acc[4 * FRAGMENTS];  // a K loop clears those that it uses

  DEVICE Accumulators() { UNROLL for (float& value : acc) asm("" : "=f"(value)); }

  DEVICE float4 fragment(int i) const { return {acc[4 * i], acc[4 * i + 1], acc[4 * i + 2], acc[4 * i + 3]}; }
};

// The decoded weights of one batch, and the slots that it holds.
struct Batch {
  u32 fragments[BATCH_STEPS][STEP_MMAS][4];
  int slots[BATCH];
  int token_slots[BATCH];
};

DEVICE void pin(u32 (&fragments)[STEP_MMAS][4]) {
  UNROLL for (int i = 0; i < 4 * STEP_MMAS; i++) pin(fragments[i / 4][i % 4]);
}

// Decodes a lane's block of one row into that row's half of each fragment.
DEVICE void decode_row(u32 (&fragments)[STEP_MMAS][4], int row, const Octet& codes, u32 exponent) {
  const ByteTable table = e5m2_table(exponent);
  const Bf16Table bf16_table(exponent);
  UNROLL for (int word = 0; word < 4; word++) {
    const u32 bits = codes.pair[word], first = table.signed_bytes(bits, 0),
              last = table.signed_bytes(bits, 1);
    if constexpr (FP8) {
      fragments[word][row] = first;
      fragments[word][2 + row] = last;
    } else {
      const Octet values = OPERAND == Type::fp16 ? e5m2_to_fp16(first, last) : decode_bf16(bits, bf16_table);
      UNROLL for (int i = 0; i < 4; i++) fragments[2 * word + i / 2][i % 2 * 2 + row] = values.pair[i];
    }
  }
}

// The same for x as the caller has it, in k's own order. So a lane needs a part of each of the row's four
// blocks. `codes` and `scale` are of the lane's own block. bf16 holds any scale, so nothing is normalised.
DEVICE void decode_row_in_order(u32 (&fragments)[STEP_MMAS][4], int row, const u8* codes, u32 scale) {
  UNROLL for (int block = 0; block < STEP_MMAS / 2; block++) {
    const Octet words = ((const Octet*)codes)[block - lane_id() % 4];
    const u32 block_scale = __shfl_sync(ALL_LANES, scale, block, 4);
    UNROLL for (int i = 0; i < 2; i++) {
      const uint2 pairs = decode_in_order(words.pair[2 * i], words.pair[2 * i + 1]);
      fragments[2 * block + i][row] = pair_multiply(pairs.x, block_scale);
      fragments[2 * block + i][2 + row] = pair_multiply(pairs.y, block_scale);
    }
  }
}

// Issues a step's first `mmas` wgmmas, for the WIDTH tokens from that address on.
template <int WIDTH>
DEVICE void multiply_step(float* acc, const u32 (&fragments)[STEP_MMAS][4], u32 tokens, bool add,
                          int mmas = STEP_MMAS) {
  const u64 descriptor = panel_descriptor(tokens);
  UNROLL for (int i = 0; i < STEP_MMAS && i < mmas; i++) {
    wgmma<WIDTH>(acc, fragments[i], descriptor + i / 4 * (PANEL_BYTES / 16) + i % 4 * 2, add || i > 0);
  }
}

// A fragment of normalised products, at its true scale. A token's factor is tame and goes first, so a row's
// may be any size.
template <typename Factors>
DEVICE float4 at_true_scale(const float* f, const Factors& factors, int fragment, float2 row) {
  const float2 token = FP8 ? factors.of(fragment) : float2{1, 1};
  return {f[0] * token.x * row.x, f[1] * token.y * row.x, f[2] * token.x * row.y, f[3] * token.y * row.y};
}

// Multiplies the first WIDTH tokens of the ring's next tile.
template <int WIDTH>
struct KLoop {
  // The largest tiles are multiplied in two slices, so that the FP8 sum takes half as many registers.
  static constexpr int SLICE = WIDTH > 160 ? round_up(WIDTH / 2, 8) : WIDTH;

  Ring& ring;
  float* acc;
  const WarpSteps steps;
  const RowInfo rows;
  int stage = 0;  // the one that is decoded next

  DEVICE void decode(Batch& batch, int index) {
    if (index % GROUP_STEPS == 0) {
      batch.slots[index / GROUP_STEPS] = ring.next_full();
      batch.token_slots[index / GROUP_STEPS] = FUSED ? stage : batch.slots[index / GROUP_STEPS];
    }
    const u8* piece = steps.piece(ring, batch.slots[index / GROUP_STEPS], index % GROUP_STEPS);
    const bool past_k = MULTIPLIES_PAST_K && steps.step(stage, index % GROUP_STEPS) >= STEPS;
    UNROLL for (int row = 0; row < 2; row++) {
      const u32 exponent = piece[exponents_offset(steps.half()) + row];
      if constexpr (X_IN_PLACE) {
        const u32 scale = past_k ? 0 : scale_pair(rows.scale(row, exponent << 8 * row));
        decode_row_in_order(batch.fragments[index], row, piece + codes_offset(steps.half(), row), scale);
      } else {
        const Octet codes = past_k ? Octet{} : *(const Octet*)(piece + codes_offset(steps.half(), row));
        decode_row(batch.fragments[index], row, codes, exponent);
      }
    }
    pin(batch.fragments[index]);
    if (index % GROUP_STEPS == GROUP_STEPS - 1) stage++;
  }

  DEVICE void decode_all(Batch& batch) {
    UNROLL for (int index = 0; index < BATCH_STEPS; index++) decode(batch, index);
  }

  template <int MMAS = BATCH_MMAS>
  DEVICE void multiply(Batch& batch, Batch* next) {
    float fp8_acc[SLICE / 2];  // one for both slices, or ptxas overlaps them and spills
    multiply_slice<MMAS, 0, SLICE>(batch, next, fp8_acc);
    if constexpr (SLICE < WIDTH) multiply_slice<MMAS, SLICE, WIDTH - SLICE>(batch, next, fp8_acc);
  }

  template <int MMAS, int FIRST, int COUNT>
  DEVICE void multiply_slice(Batch& batch, Batch* next, float* fp8_acc) {
    constexpr bool DECODES = !AHEAD && FIRST == 0, LAST = FIRST + COUNT == WIDTH;
    float* slice_acc = acc + FIRST / 2;
    UNROLL for (int index = 0; index < BATCH_STEPS; index++) {
      if (DECODES) decode(batch, index);
      if (index * STEP_MMAS >= MMAS) continue;
      if (DECODES || index == 0) wgmma_fence();
      const u32 tokens = steps.tokens(ring, batch.token_slots[index / GROUP_STEPS], index % GROUP_STEPS);
      multiply_step<COUNT>(PROMOTES ? fp8_acc : slice_acc, batch.fragments[index], tokens + FIRST * 128,
                           !PROMOTES || index > 0, MMAS - index * STEP_MMAS);
    }
    if (!PROMOTES && !LAST) return;
    wgmma_commit();
    if (LAST && next) decode_all(*next);
    wgmma_wait();
    UNROLL for (int i = 0; i < (PROMOTES ? COUNT : WIDTH) / 2; i++) pin(PROMOTES ? fp8_acc[i] : acc[i]);
    if (LAST) {
      UNROLL for (int slot : batch.slots) ring.release(slot);
    }
    if (PROMOTES) {
      UNROLL for (int i = 0; i < COUNT / 2; i++) slice_acc[i] += fp8_acc[i];
    }
  }

  DEVICE void run() {
    Batch even, odd;
    UNROLL for (int i = 0; i < WIDTH / 2; i++) {
      acc[i] = 0;
      if (!PROMOTES) pin(acc[i]);
    }
    if constexpr (AHEAD) {
      decode_all(even);
      ROLLED for (int i = 0; i < (BATCHES - 1) / 2; i++) {
        multiply(even, &odd);
        multiply(odd, &even);
      }
      if (BATCHES % 2 == 0) multiply(even, &odd);
      multiply<LAST_BATCH_MMAS>(BATCHES % 2 == 0 ? odd : even, nullptr);
    } else {
      // Without a loop round a lone batch, ptxas runs its wgmmas one at a time. It cannot know that z is 1.
      constexpr int WHOLE = LAST_BATCH_MMAS < BATCH_MMAS ? BATCHES - 1 : BATCHES;
      const int batches = WHOLE > 1 ? WHOLE : gridDim.z;
      int done = 0;
      ROLLED do multiply(even, nullptr);
      while (++done < batches);
      if (WHOLE < BATCHES) multiply<LAST_BATCH_MMAS>(even, nullptr);
    }
  }
};
