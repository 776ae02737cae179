"""MoE's first launch: one program for each expert gathers its slots, while the rest quantise the tokens."""

import torch
import triton
import triton.language as tl

from fp4gemm.backends.common.moe_sort import SortedSlots, empty_slots, place_slots
from fp4gemm.backends.common.quantizer_spec import QuantizerSpec
from fp4gemm.backends.gfx950.kernels.quantizer import RUN_BLOCKS, RUN_OPTIONS, quantize_run
from fp4gemm.format.layouts import ceil_div
from fp4gemm.format.rounding import BLOCK
from fp4gemm.problem import MoeOperands, MoeProblem


@triton.jit(
    do_not_specialize=["map_size", "slot_count", "blocks"],
    do_not_specialize_on_alignment=["ids", "expert_map"],
)
def fp4gemm_moe_sort_quantize(
    # The first 14 dwords of arguments come in registers, so those needed first stand first.
    x: tl.tensor,
    blocks: tl.int32,
    slot_count: tl.int32,
    ids: tl.tensor,
    result: tl.tuple,
    packed: tl.tuple,
    expert_map: tl.tensor,
    map_size: tl.int64,
    k: tl.constexpr,
    experts: tl.constexpr,
    top_k: tl.constexpr,
    quantizer: tl.constexpr,
) -> None:
    if tl.program_id(0) <= experts:
        place_slots((ids, expert_map, map_size), result, slot_count, experts, top_k)
    elif packed is not None:
        quantize_run(x, packed, tl.program_id(0) - (experts + 1), blocks, k, quantizer)


def sort_and_quantize(
    problem: MoeProblem,
    operands: MoeOperands,
    packed: tuple[torch.Tensor, ...] | None,
    quantizer: QuantizerSpec,
) -> SortedSlots:
    """Sorts the slots, and fills `packed`, if given, from x."""
    x, expert_map, slots = operands.x, operands.expert_map, problem.m * problem.top_k
    result = empty_slots(problem, x)
    blocks = x.numel() // BLOCK if packed else 0
    fp4gemm_moe_sort_quantize[(problem.experts + 1 + ceil_div(blocks, RUN_BLOCKS.value),)](
        x,
        blocks,
        slots,
        operands.topk_ids,
        result,
        packed,
        expert_map,
        0 if expert_map is None else len(expert_map),
        problem.k,
        problem.experts,
        problem.top_k,
        quantizer,
        **RUN_OPTIONS,
    )
    return result
