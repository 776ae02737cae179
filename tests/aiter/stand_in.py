"""aiter's functions in plain torch, for the calls that nothing here can execute.

Each has aiter's signature at both commits and computes from the buffers that it is given. Where aiter goes
wrong in silence, so does this; where it would crash or fall back, this raises. What aiter leaves undefined
is filled with junk.
"""

import enum
import re
import sys
from types import ModuleType

import torch

from fp4gemm import MXFP4Tensor, Rounding
from fp4gemm.format.layouts import shuffle_scales, unshuffle_scales
from fp4gemm.format.rounding import encode_blocks
from tests.contract.cases import AWAY, EVEN, Layer, exact_moe
from tests.support import exact_values

COMMITS = ("f3be04a1", "e4048607")
FP4, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
QuantType = enum.Enum("QuantType", {"No": 0, "per_1x32": 3})
ActivationType = enum.Enum("ActivationType", {"No": -1, "Silu": 0, "Gelu": 1})

WIDE = [f"256x{rows}x128x128_1x4" for rows in (32, 64, 128)]
STAGE1_NAMES = {
    f"moe_ck2stages_gemm1_{tile}_MulABScaleShuffled_v3_Nswizzle0_Quant3_MulRoutedWeight0_silu_FP4X2_FP4X2_B16"
    for tile in ["64x32x32x128_1x1", *WIDE]
}
STAGE2_NAMES = {
    f"moe_ck2stages_gemm2_{tile}_MulABScaleExpertWeightShuffled_v{version}_Nswizzle0_Quant3_MulRoutedWeight1"
    "_FP4X2_FP4X2_B16"
    for version, tiles in [(1, ["64x32x32x128_1x1"]), (3, ["64x64x128x128_1x1", "64x128x128x128_1x1", *WIDE])]
    for tile in tiles
}


def moe_sorting_fwd(
    topk_ids, topk_weights, sorted_token_ids, sorted_weights, sorted_expert_ids, num_valid_ids, moe_buf,
    num_experts, unit_size, local_expert_mask=None, num_local_tokens=None, dispatch_policy=0,
):  # fmt: skip
    tokens, top_k = topk_ids.shape
    assert (topk_ids.dtype, topk_weights.dtype, moe_buf.dtype) == (torch.int32, torch.float32, torch.bfloat16)
    assert (local_expert_mask, num_local_tokens, dispatch_policy) == (None, None, 0)
    assert 0 <= topk_ids.min() <= topk_ids.max() < num_experts, "aiter would write out of bounds"
    assert len(sorted_token_ids) == len(sorted_weights) == tokens * top_k + num_experts * unit_size - top_k
    assert len(sorted_expert_ids) == -(-len(sorted_token_ids) // unit_size)
    for buffer in sorted_token_ids, sorted_weights, sorted_expert_ids:
        buffer.view(torch.uint8).fill_(0xFF)

    # A table with one cell for each token and expert: of a repeated id, only one slot survives.
    table = torch.full((tokens, num_experts), -1).scatter_(
        1, topk_ids.long(), torch.arange(top_k).expand(tokens, -1)
    )
    start = 0
    for expert, slots in enumerate(table.T):
        routed = (slots >= 0).nonzero()[:, 0]
        used, stop = start + len(routed), start + len(routed) + -len(routed) % unit_size
        sorted_token_ids[start:used] = slots[routed] << 24 | routed
        sorted_weights[start:used] = topk_weights[routed, slots[routed]]
        sorted_token_ids[used:stop], sorted_weights[used:stop] = top_k << 24 | tokens, 0
        sorted_expert_ids[start // unit_size : stop // unit_size] = expert
        start = stop
    num_valid_ids.copy_(torch.tensor([start, tokens]))
    moe_buf.zero_()


def moe_sorting_opus_get_workspace_size(tokens, num_experts, topk, dispatch_policy=0):
    return tokens * num_experts if tokens > 8 else 0


def newer_moe_sorting_opus_fwd(
    topk_ids, topk_weights, sorted_token_ids, sorted_weights, sorted_expert_ids, num_valid_ids, moe_buf,
    num_experts, unit_size, local_expert_mask=None, num_local_tokens=None, workspace=None, dispatch_policy=0,
    local_topk_ids=None, m_indices=None, reverse_sorted=None,
):  # fmt: skip
    needed = moe_sorting_opus_get_workspace_size(len(topk_ids), num_experts, topk_ids.shape[1])
    assert (0 if workspace is None else workspace.nbytes) == needed
    moe_sorting_fwd(
        topk_ids, topk_weights, sorted_token_ids, sorted_weights, sorted_expert_ids, num_valid_ids, moe_buf,
        num_experts, unit_size, local_expert_mask, num_local_tokens, dispatch_policy,
    )  # fmt: skip


def real_slots(sorted_ids, num_valid_ids, tokens):
    """The sorted positions that hold a token, with their tokens and slots."""
    ids = sorted_ids[: num_valid_ids[0]].long()
    positions = ((ids & 0xFFFFFF) < tokens).nonzero()[:, 0]
    return positions, ids[positions] & 0xFFFFFF, ids[positions] >> 24


def quantiser_with(rounding):
    def quantise_and_sort(x, sorted_ids, num_valid_ids, token_num, topk, block_size=32, scaling_mode="even"):
        assert x.dim() == 2 and x.shape[1] % 256 == 0 and block_size % 32 == 0
        data, scales = encode_blocks(x, rounding)
        positions, tokens, slots = real_slots(sorted_ids, num_valid_ids, token_num)
        in_order = torch.full(
            (len(sorted_ids) + -len(sorted_ids) % 32, scales.shape[1]), 0xFF, dtype=torch.uint8
        )
        in_order[positions] = scales[tokens if topk == 1 else tokens * topk + slots]
        return data.view(FP4), shuffle_scales(in_order)[: len(in_order)].view(E8M0)

    return quantise_and_sort


def products(a, a_scale, w, w_scale, shuffled, sorted_ids, expert_ids, num_valid_ids, block_m):
    """For each expert: its sorted positions, their tokens and slots, and their rows of `a @ w.T`."""
    assert (a.dtype, w.dtype, a_scale.dtype, w_scale.dtype) == (FP4, FP4, E8M0, E8M0)
    if shuffled:
        data, scales = MXFP4Tensor.from_aiter(w, w_scale).to_packed()
    else:
        data, scales = w.view(torch.uint8), w_scale.view(torch.uint8).view(*w.shape[:2], -1)
    positions, tokens, slots = real_slots(sorted_ids, num_valid_ids, len(a))
    codes = a.view(torch.uint8)[tokens] if a.dim() == 2 else a.view(torch.uint8)[tokens, slots]
    rows = exact_values(codes, unshuffle_scales(a_scale.view(torch.uint8))[positions])
    experts = expert_ids[positions // block_m]
    for expert in experts.unique():
        own = experts == expert
        yield (
            positions[own],
            tokens[own],
            slots[own],
            (rows[own] @ exact_values(data[expert], scales[expert]).T).float(),
        )


def ck_block_m(kernel_name, names, block_m, quant_type, activation):
    assert kernel_name in names, "aiter would only warn, and run another kernel"
    assert (quant_type, activation) == (QuantType.per_1x32, ActivationType.Silu)
    assert block_m in (32, 64, 128)
    return int(re.search(r"_\d+x(\d+)x", kernel_name)[1])  # the kernel's own, whatever block_m says


def ck_moe_stage1_fwd(
    hidden_states, w1, w2, sorted_token_ids, sorted_expert_ids, num_valid_ids, out, topk, kernelName="",
    w1_scale=None, a1_scale=None, block_m=32, sorted_weights=None, quant_type=QuantType.No,
    activation=ActivationType.Silu, splitk=1, use_non_temporal_load=False, dst_type=None,
):  # fmt: skip
    assert (out.shape, out.dtype) == ((len(hidden_states), topk, 2 * w2.shape[2]), torch.bfloat16)
    assert (hidden_states.dim(), sorted_weights, splitk, dst_type) == (2, None, 0, out.dtype)
    rows = ck_block_m(kernelName, STAGE1_NAMES, block_m, quant_type, activation)
    out.fill_(torch.nan)
    for _, tokens, slots, gate_up in products(
        hidden_states, a1_scale, w1, w1_scale, getattr(w1, "is_shuffled", False),
        sorted_token_ids, sorted_expert_ids, num_valid_ids, rows,
    ):  # fmt: skip
        gate, up = gate_up.chunk(2, 1)
        out[tokens, slots] = (gate * (1 / (1 + torch.exp(-gate))) * up).bfloat16()
    return out


def ck_moe_stage2_fwd(
    inter_states, w1, w2, sorted_token_ids, sorted_expert_ids, num_valid_ids, out, topk, kernelName="",
    w2_scale=None, a2_scale=None, block_m=32, sorted_weights=None, quant_type=QuantType.No,
    activation=ActivationType.Silu, use_non_temporal_load=False,
):  # fmt: skip
    assert inter_states.shape == (len(out), topk, w2.shape[2])
    rows = ck_block_m(kernelName, STAGE2_NAMES, block_m, quant_type, activation)
    for positions, tokens, _, result in products(
        inter_states, a2_scale, w2, w2_scale, getattr(w2, "is_shuffled", False),
        sorted_token_ids, sorted_expert_ids, num_valid_ids, rows,
    ):  # fmt: skip
        out[tokens] += (result * sorted_weights[positions, None]).bfloat16()
    return out


def flydsl_moe_stage2(
    inter_states, w2, sorted_token_ids, sorted_expert_ids, num_valid_ids, out=None, topk=1, *, tile_m=32,
    tile_n=128, tile_k=256, a_dtype="fp8", b_dtype="fp4", out_dtype="bf16", mode="atomic", w2_scale=None,
    a2_scale=None, sorted_weights=None,
):  # fmt: skip
    assert inter_states.shape == (len(out), topk, w2.shape[2])
    assert (a_dtype, b_dtype, out_dtype, tile_k) == ("fp4", "fp4", "bf16", 256)
    assert tile_m in (32, 64) and tile_n in (128, 256)
    # `reduce` sums every slot of an uninitialised buffer.
    per_slot = out.new_full((len(out), topk, out.shape[1]), {"reduce": torch.nan, "atomic": 0}[mode])
    for positions, tokens, slots, result in products(
        inter_states, a2_scale, w2, w2_scale, True, sorted_token_ids, sorted_expert_ids, num_valid_ids, tile_m
    ):
        per_slot[tokens, slots] = (result * sorted_weights[positions, None]).bfloat16()
    return out.copy_(per_slot.sum(1) + (out if mode == "atomic" else 0))


def gemm_a4w4(A, B, A_scale, B_scale, bias=None, dtype=torch.bfloat16, alpha=1.0, beta=0.0, bpreshuffle=True):
    assert (A.dtype, B.dtype, A_scale.dtype, B_scale.dtype, bpreshuffle) == (FP4, FP4, E8M0, E8M0, True)
    x = exact_values(A.view(torch.uint8), unshuffle_scales(A_scale.view(torch.uint8))[: len(A)])
    return (x @ MXFP4Tensor.from_aiter(B, B_scale).dequantize(torch.float64).T).to(dtype)


def fused_moe(
    hidden_states, w1, w2, topk_weight, topk_ids, expert_mask=None, activation=ActivationType.Silu,
    quant_type=QuantType.No, doweight_stage1=False, w1_scale=None, w2_scale=None,
):  # fmt: skip
    assert (quant_type, activation) == (QuantType.per_1x32, ActivationType.Silu)
    assert (w1.dtype, w2.dtype, topk_weight.dtype, topk_ids.dtype) == (FP4, FP4, torch.float32, torch.int32)
    assert w1.is_shuffled and w2.is_shuffled
    banks = MXFP4Tensor.from_aiter(w1, w1_scale), MXFP4Tensor.from_aiter(w2, w2_scale)
    return exact_moe(Layer(hidden_states, *banks, topk_weight, topk_ids), rounding=AWAY).bfloat16()


def install(commit):
    """Adds these functions to the simulator's aiter, which takes them away with its own."""
    members = {
        "aiter": {
            "gemm_a4w4": gemm_a4w4,
            "QuantType": QuantType,
            "ActivationType": ActivationType,
            "moe_sorting_fwd": moe_sorting_fwd,
            "moe_sorting_opus_fwd": moe_sorting_fwd,
            "ck_moe_stage1_fwd": ck_moe_stage1_fwd,
            "ck_moe_stage2_fwd": ck_moe_stage2_fwd,
        },
        "aiter.ops.triton.quant.fused_mxfp4_quant": {
            "fused_dynamic_mxfp4_quant_moe_sort": quantiser_with(AWAY)
        },
        "aiter.fused_moe": {"fused_moe": fused_moe},
        "aiter.ops.triton.quant": {"dynamic_mxfp4_quant": lambda x: encode_blocks(x, EVEN)},
        "aiter.utility.fp4_utils": {"e8m0_shuffle": shuffle_scales},
        "aiter.ops.flydsl.moe_kernels": {"flydsl_moe_stage2": flydsl_moe_stage2},
    }
    if commit == COMMITS[1]:
        members["aiter"] |= {
            "moe_sorting_opus_fwd": newer_moe_sorting_opus_fwd,
            "moe_sorting_opus_get_workspace_size": moe_sorting_opus_get_workspace_size,
            "fused_dynamic_mxfp4_quant_moe_sort": quantiser_with(Rounding(scale="rceil")),
        }
    for name, functions in members.items():
        vars(sys.modules.setdefault(name, ModuleType(name))).update(functions)
