"""Down for up to 512 tokens, with no launch after it: no expert's result goes to memory.

One program makes 32 columns of every token's result, so it goes through all the experts. Gate/up has listed
their rows in pieces of 16, and each row's place: 16 times its piece, and its number in that. Each wave takes
pieces of its own, and loads their operands straight into the MFMA's registers. The results of a window of
pieces then pass through LDS, where each token finds its own. It adds them in fp32: by window, and within one
in the order of its slots.
"""

from typing import Any

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import cdna4

from fp4gemm.backends.gfx950.kernels.bands import finish, stacked
from fp4gemm.backends.gfx950.kernels.convert import bytes_of
from fp4gemm.backends.gfx950.kernels.dialects import indices
from fp4gemm.backends.gfx950.kernels.loads import scale_offsets, scale_row_bytes, without_padding
from fp4gemm.backends.gfx950.kernels.moe_gemms import PIECE_ROWS, tile_of_word
from fp4gemm.backends.gfx950.kernels.ring import IN_ORDER, add_product, mfma_layout, reinterpret, run_layout

_WAVES, _TURNS = gl.constexpr(8), gl.constexpr(4)
_PARKED = gl.constexpr(_TURNS.value * _WAVES.value * PIECE_ROWS.value)
# The last piece stays empty. Its zeros are what a slot of another window finds.
_WINDOW = gl.constexpr(_PARKED.value - PIECE_ROWS.value)


@tl.core.extern
def _intrinsic(name: Any, *operands: tl.tensor, _semantic: Any = None) -> tl.tensor:
    kinds = {(tl.int32,) * len(operands): (f"llvm.amdgcn.{name.value}", tl.int32)}
    return tl.core.extern_elementwise("", "", list(operands), kinds, is_pure=True, _semantic=_semantic)


@gluon.jit
def _thread() -> gl.tensor:
    """Each thread works out a scalar for itself, so it may differ between them.

    Gluon 3.6 has no other way to give each wave its own x, or each lane its own row of LDS.
    """
    return _intrinsic("workitem.id.x")


@gluon.jit
def _start_in_window(turn: gl.tensor) -> gl.tensor:
    wave = _intrinsic("readfirstlane.i32", _thread()) >> 6
    return ((turn * _WAVES + wave) * PIECE_ROWS).to(gl.uint32)


@gluon.jit
def _load_pieces(listed: gl.tuple, window: gl.tensor) -> gl.tensor:
    """A lane loads each turn's. The compiler would wait at once for a load that is the same in all lanes."""
    index = (window * _WINDOW + _start_in_window(_thread() % _TURNS)) // PIECE_ROWS
    return gl.load(listed[0] + gl.minimum(index, listed[1] - 1))


@gluon.jit
def _own_pieces(words: gl.tensor, piece_count: gl.tensor, window: gl.tensor) -> gl.tuple:
    """This wave's (expert, first row, rows) for each turn of a window."""
    pieces: gl.tuple = ()
    for turn in gl.static_range(_TURNS):
        low = _intrinsic("readlane.i32", words.to(gl.int32), gl.to_tensor(turn))
        high = _intrinsic("readlane.i32", (words >> 32).to(gl.int32), gl.to_tensor(turn))
        expert, first_row, count = tile_of_word(low, high)
        start = _start_in_window(turn)
        place = window * _WINDOW + start
        exists = (start < _WINDOW) & (place // PIECE_ROWS < piece_count)
        pieces += ((expert, first_row, gl.where(exists, count, 0)),)
    return pieces


@gluon.jit
def _grid(height: gl.constexpr, width: gl.constexpr, layout: gl.constexpr) -> gl.tuple:
    rows = gl.arange(0, height, gl.SliceLayout(1, layout))[:, None]
    return rows, gl.arange(0, width, gl.SliceLayout(0, layout))[None, :].broadcast_to(height, width)


@gluon.jit
def _load_dwords(
    base: gl.tensor, offsets: gl.tensor, mask: gl.tensor, once: gl.constexpr = False
) -> gl.tensor:
    """Masked lanes bring zeros. Bytes would be repacked, and so waited for, as soon as they were loaded."""
    cache: gl.constexpr = ".cg" if once else ""
    return cdna4.buffer_load(base.to(gl.pointer_type(gl.uint32), bitcast=True), offsets, mask, cache=cache)


@gluon.jit
def _load_step(
    hidden: gl.tuple, w: gl.tuple, piece: gl.tuple, step: gl.constexpr, n: gl.constexpr, loop: gl.constexpr
) -> gl.tuple:
    """256 of K for each wave's piece: codes and scales of x, and of its expert's two groups of 16 rows."""
    expert, first_row, count = piece
    k: gl.constexpr = loop.k
    bits: gl.constexpr = loop.quantizer.bits
    length: gl.constexpr = min(k - 256 * step, 256)
    row = expert.to(gl.int64) * n + gl.program_id(0) * 32
    dwords = _grid(_WAVES, 64, gl.BlockedLayout([1, 1], [1, 64], [_WAVES, 1], [1, 0]))[1]
    w_scales = _load_dwords(w[1] + row * scale_row_bytes(k, True) + step * 256, dwords, count > 0)
    dwords = _grid(_WAVES, 1024, gl.BlockedLayout([1, 4], [1, 64], [_WAVES, 1], [1, 0]))[1]
    offsets, mask = dwords // 512 * (2 * k) + dwords % 512, (count > 0) & (dwords % 512 < 2 * length)
    w_codes = _load_dwords(w[0] + row * (k // 2) + step * 2048, offsets, mask, loop.non_temporal)

    rows, dwords = _grid(PIECE_ROWS, 8 * bits, gl.DotOperandLayout(0, mfma_layout(loop), 4))
    offsets, mask = rows * (k * bits // 32) + dwords, (rows < count) & (dwords < length * bits // 32)
    codes = _load_dwords(hidden[0] + first_row * (k * bits // 8) + step * 32 * bits, offsets, mask)
    layout: gl.constexpr = gl.DotOperandLayout(0, mfma_layout(loop), 16)
    rows, blocks = _grid(PIECE_ROWS, 8, cdna4.get_mfma_scale_layout(layout, [PIECE_ROWS, 8]))
    offsets = (scale_offsets(first_row + rows, 0, k) >> 2) + (blocks >> 2)
    return codes, _load_dwords(hidden[1] + step * 256, offsets, rows < count), w_codes, w_scales


@gluon.jit
def _add_step(sums: gl.tensor, loaded: gl.tuple, step: gl.constexpr, loop: gl.constexpr) -> gl.tensor:
    """Every byte was loaded by the lane that multiplies it, so undoing the shuffle moves nothing."""
    scales = (loaded[1] >> (indices(loaded[1], 1)[None, :] % 4 * 8).to(gl.uint32)).to(gl.uint8)
    x = bytes_of(loaded[0]).reshape(PIECE_ROWS, 32 * loop.quantizer.bits), without_padding(scales, step, loop)
    layout: gl.constexpr = gl.DotOperandLayout(1, mfma_layout(loop), 16)
    codes = bytes_of(loaded[2]).reshape(_WAVES, 2, 8, 16, 16).permute(2, 4, 0, 1, 3).reshape(128, 32 * _WAVES)
    scales = bytes_of(loaded[3]).reshape(_WAVES, 4, 16, 2, 2).permute(0, 4, 2, 3, 1).reshape(32 * _WAVES, 8)
    scales = gl.convert_layout(scales, cdna4.get_mfma_scale_layout(layout, scales.shape), assert_trivial=True)
    w = gl.convert_layout(codes, layout, assert_trivial=True), without_padding(scales, step, loop)
    return add_product(sums, x, w, loop)


@gluon.jit
def _add_window(
    totals: gl.tuple, results: gl.tensor, slots: gl.tuple, first_run: gl.tensor, window: gl.tensor
) -> gl.tuple:
    """Adds a thread's slots to its runs of columns. A run's rows lie together, and so in different banks."""
    run: gl.constexpr = totals[0].shape[1]
    by_run = results.reshape(_PARKED, 32 // run, run).permute(1, 0, 2)
    parked = gl.allocate_shared_memory(
        gl.float32, by_run.shape, gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0]), by_run
    )
    runs = reinterpret(parked, gl.float32, [32 // run * _PARKED, 1, run], IN_ORDER)
    for choice in gl.static_range(len(slots)):
        place, weight = slots[choice]
        row = first_run * _PARKED + gl.minimum((place - window * _WINDOW).to(gl.uint32), _WINDOW).to(gl.int32)
        sums: gl.tuple = ()
        for index in gl.static_range(len(totals)):
            found = runs.index(row + index * _PARKED).load(totals[0].type.layout)
            sums += (gl.fma(found, weight, totals[index]),)
        totals = sums
        # Left to itself the compiler reads so far ahead that it spills.
        if (choice + 1) * len(totals) % 8 == 0:
            for index in gl.static_range(len(totals)):
                finish(totals[index])
    return totals


@gluon.jit(do_not_specialize=["tokens", "piece_count"], do_not_specialize_on_alignment=["weights"])
def fp4gemm_moe_down_combine(
    listed: gl.tensor,
    piece_count: gl.int32,
    tokens: gl.int32,
    row_of_slot: gl.tensor,
    place_of_row: gl.tensor,
    weights: gl.tensor,
    hidden: gl.tuple,
    w: gl.tuple,
    bias: gl.tensor,
    out: gl.tensor,
    n: gl.constexpr,
    top_k: gl.constexpr,
    most_tokens: gl.constexpr,
    ahead: gl.constexpr,
    loop: gl.constexpr,
) -> None:
    """A thread sums one token's runs of columns. A wave has `ahead` steps in flight, even while it sums."""
    steps: gl.constexpr = loop.steps
    lanes: gl.constexpr = loop.lanes
    run: gl.constexpr = min(32 * most_tokens // lanes, 8)
    runs: gl.constexpr = 32 * most_tokens // lanes // run
    layout: gl.constexpr = run_layout(run, run, _WAVES)
    token, first_run = _thread() % most_tokens, _thread() // most_tokens * runs
    first_slot = gl.minimum(token, tokens - 1) * top_k

    # The experts' weights wait only for the list, and the slots' two round trips run beside those.
    words, following = _load_pieces((listed, piece_count), 0), _load_pieces((listed, piece_count), 1)
    rows: gl.tuple = ()
    factors: gl.tuple = ()
    for choice in gl.static_range(top_k):
        rows += (gl.load(row_of_slot + first_slot + choice),)
        factors += (gl.load(weights + first_slot + choice),)
    pieces = _own_pieces(words, piece_count, 0)
    coming: gl.tuple = (_load_step(hidden, w, pieces[0], 0, n, loop),)
    finish(token)
    places: gl.tuple = ()
    for choice in gl.static_range(top_k):
        places += (gl.load(place_of_row + gl.maximum(rows[choice], 0)),)
    finish(token)
    for index in gl.static_range(1, ahead):
        coming += (_load_step(hidden, w, pieces[index // steps], index % steps, n, loop),)
    slots: gl.tuple = ()
    last = gl.zeros((lanes,), gl.int32, gl.SliceLayout(1, layout))
    for choice in gl.static_range(top_k):
        place = gl.where(rows[choice] >= 0, places[choice], -1)
        slots += ((place, gl.where(rows[choice] >= 0, factors[choice].to(gl.float32), 0.0)),)
        last = gl.maximum(last, place)

    totals = (gl.zeros((1, run), gl.float32, layout),) * runs
    for window in range(gl.max(last, 0) // _WINDOW + 1):
        both = pieces + _own_pieces(following, piece_count, window + 1)
        pieces, following = both[_TURNS:], _load_pieces((listed, piece_count), window + 2)
        results: gl.tuple = ()
        for turn in gl.static_range(_TURNS):
            expert, _, count = both[turn]
            sums = gl.zeros((PIECE_ROWS, 32 * _WAVES), gl.float32, mfma_layout(loop))
            for step in gl.static_range(steps):
                if count > 0:
                    sums = _add_step(sums, coming[0], step, loop)
                piece = both[turn + (step + ahead) // steps]
                coming = coming[1:] + (_load_step(hidden, w, piece, (step + ahead) % steps, n, loop),)  # noqa: RUF005
            if bias is not None:
                columns = _grid(PIECE_ROWS, 32 * _WAVES, mfma_layout(loop))[1] % 32
                own = bias + expert.to(gl.int64) * n + gl.program_id(0) * 32
                sums += cdna4.buffer_load(own, columns, count > 0).to(gl.float32)
            results += (
                sums.reshape(PIECE_ROWS, _WAVES, 32).permute(1, 0, 2).reshape(_WAVES * PIECE_ROWS, 32),
            )
        totals = _add_window(totals, stacked(results), slots, first_run, window)

    # With a row for each thread, none is taken for a copy of another.
    offsets = token * n + first_run * run + _grid(lanes, run, layout)[1]
    for index in gl.static_range(runs):
        values = totals[index].to(out.dtype.element_ty).broadcast_to(lanes, run)
        cdna4.buffer_store(values, out + gl.program_id(0) * 32 + index * run, offsets, token < tokens)
