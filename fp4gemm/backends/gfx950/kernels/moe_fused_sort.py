"""Gate/up for at most 16 tokens, with no launch before it: it sorts, and quantises x in its K loop.

An expert then has one tile at most, so one program takes one expert and block_n rows of its weights. It reads
every id, and leaves at once if none is its expert's. A token that names an expert twice gets one row.
"""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4gemm.backends.common.moe_sort import experts_of
from fp4gemm.backends.gfx950.kernels.moe_gemms import gate_up_tile, note_pieces, tile_word
from fp4gemm.backends.gfx950.kernels.moe_sort_quantize import count_ones


@gluon.jit(do_not_specialize=["map_size", "slot_count"], do_not_specialize_on_alignment=["ids", "expert_map"])
def fp4gemm_moe_sort_gate_up(
    x: gl.tensor,
    ids: gl.tensor,
    slot_count: gl.int32,
    row_of_slot: gl.tensor,
    w: gl.tuple,
    tiles: gl.tuple,
    bias: gl.tensor,
    hidden: gl.tuple,
    expert_map: gl.tensor,
    map_size: gl.int64,
    experts: gl.constexpr,
    top_k: gl.constexpr,
    inter: gl.constexpr,
    loop: gl.constexpr,
    activation: gl.constexpr,
) -> None:
    column_tiles: gl.constexpr = (inter + loop.pair_distance + loop.block_n - 1) // loop.block_n
    expert, column_tile = gl.program_id(0) // column_tiles, gl.program_id(0) % column_tiles
    # Each wave holds every slot, and needs no barrier.
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [16, 4], [gl.num_warps(), 1], [1, 0])
    tokens = gl.arange(0, 16, gl.SliceLayout(1, layout))
    choices = gl.arange(0, triton.next_power_of_2(top_k), gl.SliceLayout(0, layout))[None, :]
    slots = gl.where(choices < top_k, tokens[:, None] * top_k + choices, slot_count)
    named = experts_of((ids, expert_map, map_size), slots, slot_count, experts)
    routed = gl.max((named == expert).to(gl.int32), 1)
    token_bits, first_row = gl.sum(routed << tokens), gl.sum(gl.sum((named < expert).to(gl.int32), 1))
    count, places = count_ones(token_bits), count_ones(token_bits & (1 << tokens) - 1)
    tile = expert, first_row, count
    if column_tile == 0:
        # The first expert's program also marks the slots that add nothing.
        own = (slots < slot_count) & (named % experts == expert)
        gl.store(row_of_slot + slots, gl.where(named < experts, first_row + places[:, None], -1), own)
        gl.store(tiles[0] + expert, tile_word(tile))
        if len(tiles) == 2:
            note_pieces(tiles, expert, tile, loop.block_m)
    if count > 0:
        token_digits = gl.sum((routed * tokens).to(gl.int64) << 4 * places)
        gate_up_tile(
            (x,),
            token_digits,
            w,
            bias,
            hidden,
            tile,
            column_tile,
            inter,
            loop,
            activation,
            x.dtype.element_ty,
        )
