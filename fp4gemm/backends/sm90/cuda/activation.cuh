// What a MoE layer applies between its GEMMs, spelled as in activation.py. The comparisons let NaN through.
// Uses GATED, GELU's two constants, and each activation's name and parameters. A limit of 0 is none.
#pragma once
#include "config.h"

// 1 / d for d >= 1, rounded as division rounds it, but with no branch: results under 2^-125 become zero.
DEVICE float reciprocal(float d) {
  float r;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(d));
  return d > 0x1p125f ? 0 : fmaf(r, fmaf(-d, r, 1), r);
}

DEVICE float sigmoid(float x) { return reciprocal(__fadd_rn(1, expf(-x))); }

DEVICE float soft_cap(float x, float limit) { return limit == 0 ? x : limit * tanhf(x * (1 / limit)); }

// Without a gate, `up` is not used.
DEVICE float activation(float gate, float up) {
  static_assert(SWIGLU || GEGLU || SITU || RELU2);
  if (RELU2) return gate < 0 ? 0 : gate * gate;
  if (GEGLU) return gate * sigmoid(gate * __fadd_rn(GELU_LINEAR, __fmul_rn(GELU_CUBIC * gate, gate))) * up;
  if (SITU) return soft_cap(gate, GATE_LIMIT) * sigmoid(gate) * soft_cap(up, UP_LIMIT);
  if (LIMIT != 0) {
    gate = gate > LIMIT ? LIMIT : gate;
    up = fabsf(up) > LIMIT ? copysignf(LIMIT, up) : up;
  }
  return gate * sigmoid(ALPHA * gate) * __fadd_rn(up, UP_OFFSET);
}

// Eight columns in DTYPE. `quad_at(offset)` gives four projected values, and up is `up_offset` after gate.
template <typename QuadAt>
DEVICE Octet activate(QuadAt quad_at, int up_offset) {
  Octet x;
  UNROLL for (int i = 0; i < 2; i++) {
    const float4 g = quad_at(4 * i), u = GATED ? quad_at(up_offset + 4 * i) : float4{};
    x.pair[2 * i] = pack_pair<DTYPE>(activation(g.x, u.x), activation(g.y, u.y));
    x.pair[2 * i + 1] = pack_pair<DTYPE>(activation(g.z, u.z), activation(g.w, u.w));
  }
  return x;
}
