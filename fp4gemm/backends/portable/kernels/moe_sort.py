"""MoE's first launch. One program places one expert's slots, and the last marks those that add nothing."""

import triton
import triton.language as tl

from fp4gemm.backends.common.moe_sort import SortedSlots, empty_slots, place_slots
from fp4gemm.problem import MoeOperands, MoeProblem


@triton.jit(
    do_not_specialize=["map_size", "slot_count"], do_not_specialize_on_alignment=["ids", "expert_map"]
)
def fp4gemm_portable_moe_sort(
    ids: tl.tensor,
    expert_map: tl.tensor,
    map_size: tl.int64,
    result: tl.tuple,
    slot_count: tl.int32,
    experts: tl.constexpr,
    top_k: tl.constexpr,
) -> None:
    place_slots((ids, expert_map, map_size), result, slot_count, experts, top_k)


def sort_slots(problem: MoeProblem, operands: MoeOperands) -> SortedSlots:
    ids, expert_map, result = operands.topk_ids, operands.expert_map, empty_slots(problem, operands.x)
    map_size = 0 if expert_map is None else len(expert_map)
    fp4gemm_portable_moe_sort[(problem.experts + 1,)](
        ids, expert_map, map_size, result, ids.numel(), problem.experts, problem.top_k, num_warps=8
    )
    return result
