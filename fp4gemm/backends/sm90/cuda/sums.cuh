// The fp32 sums that moe_down's blocks keep of one warp's 16 columns of y. A quad is four columns of a token.
// Uses TURNS, JOINT_SUMS and SHARED_TOKENS: how many tokens' sums fit in shared memory, or 0 for sums in L2.
#pragma once
#include "down_tile.cuh"

// Each block of a cluster has its own sums, unless they are joint.
constexpr int COPIES = JOINT_SUMS ? 1 : TURNS;

DEVICE int turn() { return blockIdx.x % TURNS; }

// What a lane adds for one token.
struct Addend {
  u32 token;
  float weight;
  float2 pair;
};

// A lane's two tokens of a fragment.
struct Addends {
  Addend of[2];

  DEVICE Addends() {}
  DEVICE Addends(const EpilogueMetadata& metadata, int fragment, float4 f) {
    const int first = EpilogueMetadata::first_token(fragment);
    const float2 weights = *(const float2*)(metadata.weights + first);
    const uint2 tokens = *(const uint2*)(metadata.tokens + first);
    of[0] = {tokens.x, weights.x, {f.x, f.z}};
    of[1] = {tokens.y, weights.y, {f.y, f.w}};
  }
};

struct GlobalSums {
  float4* const quads;  // [COPIES][tokens][4]
  const int tokens;
  float* lane_sums = (float*)own_quad(0) + lane_id() / 4 * 2;

  DEVICE GlobalSums(float* memory, int column, int tokens)
      : quads((float4*)(memory + i64(column) * COPIES * tokens)), tokens(tokens) {
    // Hiding how the pointer was made leaves one instruction for each token's address.
    asm("" : "+l"(lane_sums));
  }

  DEVICE float4* own_quad(int quad) const { return quads + turn() % COPIES * 4 * tokens + quad; }
  DEVICE void clear(int quad) const { __stcg(own_quad(quad), float4{}); }
  DEVICE float4 load(int block, int quad) const { return __ldcg(quads + block * 4 * tokens + quad); }

  // Adds a run of fragments, of which `is_wanted(fragment, 0 or 1)` picks a lane's tokens.
  template <typename AddendsOf, typename IsWanted>
  DEVICE void add(int first, int end, AddendsOf addends_of, IsWanted is_wanted) const {
    UNROLL for (int i = first; i < end; i++) {
      const Addends addends = addends_of(i);
      UNROLL for (int j = 0; j < 2; j++) {
        const auto [token, weight, pair] = addends.of[j];
        if (is_wanted(i, j)) add_to_global(lane_sums + 16 * u64(token), weight * pair.x, weight * pair.y);
      }
    }
  }
};

struct SharedSums {
  static constexpr int QUADS = 4 * SHARED_TOKENS + 2, LONGEST_RUN = 4;

  // Two halves of [SHARED_TOKENS][2], so that each half of a warp spreads over all the banks as it adds. The
  // quad that pads each half does the same for reading a token's row.
  float4* const quads;

  DEVICE static int place(u32 quad) { return quad / 2 % 2 * (QUADS / 2) + quad / 4 * 2 + quad % 2; }
  DEVICE void clear(int quad) const { quads[place(quad)] = {}; }
  DEVICE float4 load(int block, int quad) const {
    const float4* own = quads + place(quad);
    return TURNS > 1 ? *(const float4*)__cluster_map_shared_rank(own, block) : *own;
  }

  // A tile's tokens are distinct, so all of a run's loads can go before its stores.
  template <typename AddendsOf, typename IsWanted>
  DEVICE void add(int first, int end, AddendsOf addends_of, IsWanted is_wanted) const {
    float2* lane_sums = (float2*)quads + lane_id() / 16 * QUADS + lane_id() / 4 % 4;
    Addends run[LONGEST_RUN];
    float2 before[LONGEST_RUN][2] = {};
    UNROLL for (int i = 0; i < end - first; i++) {
      run[i] = addends_of(first + i);
      UNROLL for (int j = 0; j < 2; j++) {
        if (is_wanted(first + i, j)) before[i][j] = lane_sums[4 * run[i].of[j].token];
      }
    }
    UNROLL for (int i = 0; i < end - first; i++) {
      UNROLL for (int j = 0; j < 2; j++) {
        const auto [token, weight, pair] = run[i].of[j];
        const float2 sum = {fmaf(weight, pair.x, before[i][j].x), fmaf(weight, pair.y, before[i][j].y)};
        if (is_wanted(first + i, j)) lane_sums[4 * token] = sum;
      }
    }
  }
};
