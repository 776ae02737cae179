// The K loop of every wgmma kernel: a warpgroup decodes 64 weight rows into registers and multiplies them by
// a tile of tokens in shared memory.
//
// The FP8 tensor cores keep only about 14 bits as they sum, so their sum is added to an fp32 one after each
// batch of BATCH stages. With AHEAD, the next batch is decoded while this one is multiplied.
#pragma once
#include "producer.cuh"
#include "wgmma.cuh"

constexpr int BATCH_STEPS = BATCH * GROUP_STEPS, BATCHES = TILE_STAGES / BATCH;
// The steps of a tile's last batch that lie inside K, if they are the same for every warpgroup.
constexpr int LAST_BATCH_STEPS = SPLITS * GROUPS_K == 1 ? STEPS - (BATCHES - 1) * BATCH_STEPS : BATCH_STEPS;
constexpr int STEP_MMAS = 4 * PANELS_PER_STEP;

// The decoded weights of one batch, and the slots that it holds.
struct Batch {
  u32 fragments[BATCH_STEPS][STEP_MMAS][4];
  int slots[BATCH];
  int token_slots[BATCH];
};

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

// Multiplies the first WIDTH tokens of the ring's next tile.
template <int WIDTH>
struct KLoop {
  // The largest tiles are multiplied in two slices, so that the FP8 sum takes half as many registers.
  static constexpr int SLICES = WIDTH > 160 ? 2 : 1, SLICE = WIDTH / SLICES;

  Ring& ring;
  float* acc;
  u32 warp;
  int first_step;
  int stage = 0;  // the one that is decoded next

  DEVICE int group_first_step() const { return GROUPS_K > 1 ? warp / 4 / GROUPS_N * GROUP_STEPS : 0; }

  DEVICE void decode(Batch& batch, int index) {
    if (index % GROUP_STEPS == 0) {
      batch.slots[index / GROUP_STEPS] = ring.next_full();
      batch.token_slots[index / GROUP_STEPS] = FUSED ? stage : batch.slots[index / GROUP_STEPS];
    }
    const int in_stage = group_first_step() + index % GROUP_STEPS, half = warp % 2;
    const u32 strip =
        ring.weights(batch.slots[index / GROUP_STEPS]) + warp / 2 % (2 * GROUPS_N) * STRIP_STAGE_BYTES;
    const u8* piece = shared_pointer<u8>(strip + in_stage * PIECE_BYTES);
    UNROLL for (int row = 0; row < 2; row++) {
      const bool past_k = RAGGED_STEPS && first_step + stage * STAGE_STEPS + in_stage >= STEPS;
      const Octet codes = past_k ? Octet{} : *(const Octet*)(piece + codes_offset(half, row));
      decode_row(batch.fragments[index], row, codes, piece[exponents_offset(half) + row]);
    }
    UNROLL for (int i = 0; i < 4 * STEP_MMAS; i++) pin(batch.fragments[index][i / 4][i % 4]);
    if (index % GROUP_STEPS == GROUP_STEPS - 1) stage++;
  }

  DEVICE void decode_all(Batch& batch) {
    UNROLL for (int index = 0; index < BATCH_STEPS; index++) decode(batch, index);
  }

  DEVICE void issue(float* into, const Batch& batch, int index, int slice) {
    const int in_stage = group_first_step() + index % GROUP_STEPS;
    const u32 panel =
        ring.tokens(batch.token_slots[index / GROUP_STEPS]) + in_stage * PANELS_PER_STEP * PANEL_BYTES;
    const u64 tokens = panel_descriptor(panel + slice * SLICE * 128);
    UNROLL for (int i = 0; i < STEP_MMAS; i++) {
      wgmma<SLICE>(into, batch.fragments[index][i], tokens + i / 4 * (PANEL_BYTES / 16) + i % 4 * 2,
                   !FP8 || index + i > 0);
    }
  }

  template <int LIVE_STEPS = BATCH_STEPS>
  DEVICE void multiply(Batch& batch, Batch* next) {
    float fp8_acc[SLICE / 2];
    UNROLL for (int slice = 0; slice < SLICES; slice++) {
      const bool decodes = !AHEAD && slice == 0, last = slice == SLICES - 1;
      float* slice_acc = acc + slice * SLICE / 2;
      UNROLL for (int index = 0; index < BATCH_STEPS; index++) {
        if (decodes) decode(batch, index);
        if (index >= LIVE_STEPS) continue;
        if (decodes || index == 0) wgmma_fence();
        issue(FP8 ? fp8_acc : slice_acc, batch, index, slice);
      }
      if (!FP8 && !last) continue;
      wgmma_commit();
      if (last && next) decode_all(*next);
      wgmma_wait();
      UNROLL for (int i = 0; i < (FP8 ? SLICE : WIDTH) / 2; i++) pin(FP8 ? fp8_acc[i] : acc[i]);
      if (last) {
        UNROLL for (int slot : batch.slots) ring.release(slot);
      }
      if (FP8) {
        UNROLL for (int i = 0; i < SLICE / 2; i++) slice_acc[i] += fp8_acc[i];
      }
    }
  }

  DEVICE void run() {
    Batch even, odd;
    if (!FP8) {
      UNROLL for (int i = 0; i < WIDTH / 2; i++) pin(acc[i]);
    }
    if constexpr (AHEAD) {
      decode_all(even);
      ROLLED for (int i = 0; i < (BATCHES - 1) / 2; i++) {
        multiply(even, &odd);
        multiply(odd, &even);
      }
      if (BATCHES % 2 == 0) multiply(even, &odd);
      multiply<LAST_BATCH_STEPS>(BATCHES % 2 == 0 ? odd : even, nullptr);
    } else {
      // Without a loop round a lone batch, ptxas runs its wgmmas one at a time. It cannot know that z is 1.
      constexpr int WHOLE = BATCHES > 1 && LAST_BATCH_STEPS < BATCH_STEPS ? BATCHES - 1 : BATCHES;
      const int batches = WHOLE > 1 ? WHOLE : gridDim.z;
      int done = 0;
      ROLLED do multiply(even, nullptr);
      while (++done < batches);
      if (WHOLE < BATCHES) multiply<LAST_BATCH_STEPS>(even, nullptr);
    }
  }
};
