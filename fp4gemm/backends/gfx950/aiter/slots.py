"""Turns any routing into one that aiter can sort: for each token, `top_k` distinct, valid experts.

aiter's sort indexes a [token, expert] table by id, so a bad id writes out of bounds and a repeated one
loses a slot. Masking such slots is not enough, because FlyDSL's `reduce` kernels sum every slot.
"""

import torch
import triton
import triton.language as tl

from fp4gemm.format.layouts import ceil_div

_SLOT_PAIRS_PER_PROGRAM = 1024


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["ids_ptr", "weights_ptr"])
def fp4gemm_distinct_slots(
    ids_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    new_ids_ptr: tl.tensor,
    new_weights_ptr: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
) -> None:
    """One program takes BLOCK_TOKENS tokens. Cubes are [token, this slot, another slot of that token]."""
    token = tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    slot = tl.arange(0, BLOCK_SLOTS)[None, :]
    offsets, present = token * TOP_K + slot, (token < tokens) & (slot < TOP_K)
    ids = tl.load(ids_ptr + offsets, present, -1)
    ids = tl.where((ids >= 0) & (ids < EXPERTS), ids, -1).to(tl.int32)
    weights = tl.load(weights_ptr + offsets, present, 0).to(tl.float32)

    # The first slot that names an expert keeps it, with the sum of all their weights.
    earlier = slot[:, None, :] < slot[:, :, None]
    same = ids[:, :, None] == ids[:, None, :]
    kept = (ids >= 0) & (tl.sum((same & earlier).to(tl.int32), 2) == 0)
    weights = tl.where(kept, tl.sum(tl.where(same, weights[:, None, :], 0), 2), 0)

    # The nth slot not kept takes, with weight 0, the nth expert that the token does not use.
    unused = tl.sum((slot[:, :, None] == ids[:, None, :]).to(tl.int32), 2) == 0
    unused_rank = tl.where(unused, tl.sum((unused[:, None, :] & earlier).to(tl.int32), 2), -1)
    dropped_rank = tl.sum((~kept[:, None, :] & earlier).to(tl.int32), 2)
    spare = tl.sum(tl.where(dropped_rank[:, :, None] == unused_rank[:, None, :], slot[:, None, :], 0), 2)

    tl.store(new_ids_ptr + offsets, tl.where(kept, ids, spare), present)
    tl.store(new_weights_ptr + offsets, weights, present)


def distinct_slots(
    ids: torch.Tensor, weights: torch.Tensor, experts: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """int32 ids and fp32 weights with the same meaning. Needs top_k <= 32 and top_k <= experts."""
    tokens, top_k = ids.shape
    new_ids, new_weights = (
        torch.empty_like(ids, dtype=torch.int32),
        torch.empty_like(ids, dtype=torch.float32),
    )
    block_slots = max(4, triton.next_power_of_2(top_k))
    block_tokens = _SLOT_PAIRS_PER_PROGRAM // block_slots**2
    fp4gemm_distinct_slots[(ceil_div(tokens, block_tokens),)](
        ids, weights, new_ids, new_weights, tokens, experts, top_k, block_tokens, block_slots, num_warps=1
    )
    return new_ids, new_weights
