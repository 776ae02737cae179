"""MoE's first launch: one program for each expert gathers its slots, while the rest quantise the tokens.

A sorting program reads every id, so none waits for another, and nothing needs zeroing.
"""

import torch
import triton
import triton.language as tl

from fp4gemm.backends.common.moe_sort import SortedSlots, empty_slots, experts_of, place_slots
from fp4gemm.backends.common.quantizer_spec import QuantizerSpec
from fp4gemm.backends.gfx950.kernels.quantizer import RUN_BLOCKS, RUN_OPTIONS, RUN_WARPS, quantize_run
from fp4gemm.format.layouts import ceil_div
from fp4gemm.format.rounding import BLOCK
from fp4gemm.problem import MoeOperands, MoeProblem

_THREADS = tl.constexpr(64 * RUN_WARPS)
_FEW_SLOTS = tl.constexpr(3 * _THREADS.value)  # which `place_slots` takes in one round trip
_LOADS_AT_ONCE = tl.constexpr(10)
_CHUNK = tl.constexpr(30 * _THREADS.value)  # slots whose matches fit the bits of a lane's word


@triton.jit
def _scan(routing: tl.tuple, first: tl.tensor, slot_count: tl.tensor, experts: tl.constexpr) -> tl.tuple:
    """For each lane of a chunk: how many of its slots are earlier experts', and a bit for each of ours."""
    expert, lanes = tl.program_id(0), tl.arange(0, _THREADS)
    earlier, bits = tl.zeros_like(lanes), tl.zeros_like(lanes)
    for turn in range(0, tl.cdiv(tl.minimum(slot_count - first, _CHUNK), _THREADS), _LOADS_AT_ONCE):
        matches = tl.zeros_like(lanes)
        for index in tl.static_range(_LOADS_AT_ONCE):
            ids = experts_of(routing, first + (turn + index) * _THREADS + lanes, slot_count, experts)
            earlier, matches = earlier + (ids < expert), matches | tl.where(ids == expert, 1 << index, 0)
        bits |= matches << turn
    # The slots past the end count as naming no expert.
    turns = tl.minimum((slot_count - first - lanes + _THREADS - 1).to(tl.uint32) // _THREADS, 31)
    return earlier, bits & (1 << turns.to(tl.int32)) - 1


@triton.jit
def _sum_and_max(
    total: tl.tensor, most: tl.tensor, other_total: tl.tensor, other_most: tl.tensor
) -> tl.tuple:
    return total + other_total, tl.maximum(most, other_most)


@triton.jit
def count_ones(bits: tl.tensor) -> tl.tensor:
    """They are summed in pairs, then fours, then bytes. LLVM knows this for one instruction."""
    bits = bits.to(tl.uint32)
    bits -= bits >> 1 & 0x55555555
    bits = (bits & 0x33333333) + (bits >> 2 & 0x33333333)
    return ((bits + (bits >> 4) & 0x0F0F0F0F) * 0x01010101 >> 24).to(tl.int32)


@triton.jit
def _place_many_slots(
    routing: tl.tuple, result: tl.tuple, slot_count: tl.tensor, experts: tl.constexpr, top_k: tl.constexpr
) -> None:
    """`place_slots`, with the first chunk read once, and stores made only as often as a lane has slots."""
    expert, lanes = tl.program_id(0), tl.arange(0, _THREADS)
    earlier, bits = _scan(routing, 0, slot_count, experts)
    own = count_ones(bits)
    most = own
    for first in range(_CHUNK, slot_count, _CHUNK):
        more_earlier, more_bits = _scan(routing, first, slot_count, experts)
        earlier, own = earlier + more_earlier, own + count_ones(more_bits)
        most = tl.maximum(most, count_ones(more_bits))
    first_row, turns = tl.reduce((earlier, most), 0, _sum_and_max)
    rows = first_row + tl.cumsum(own) - own
    for first in range(0, slot_count, _CHUNK):
        if first > 0:
            bits = _scan(routing, first, slot_count, experts)[1]
        for _ in range(turns):
            slots, mask = first + count_ones(~bits & bits - 1) * _THREADS + lanes, bits != 0
            tl.store(result.row_of_slot + slots, tl.where(expert < experts, rows, -1), mask)
            tl.store(result.token_of_row + rows, slots // top_k, mask & (expert < experts))
            rows, bits = rows + mask, bits & bits - 1
    tl.store(result.first_rows + expert, first_row)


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
    padded: tl.constexpr,
) -> None:
    routing, run = (ids, expert_map, map_size), tl.program_id(0) - (experts + 1)
    if run < 0:
        if slot_count <= _FEW_SLOTS:
            place_slots(routing, result, slot_count, experts, top_k)
        else:
            _place_many_slots(routing, result, slot_count, experts, top_k)
    elif packed is not None:
        if padded:
            tokens = (run * RUN_BLOCKS + tl.arange(0, RUN_BLOCKS)) // (k // 32)
            if tl.min(experts_of(routing, tokens, slot_count, experts)) == experts:
                return
        quantize_run(x, packed, run, blocks, k, quantizer)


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
        problem.padded,
        **RUN_OPTIONS,
    )
    return result
