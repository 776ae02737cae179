"""Loads a tile of blocks from wherever a layout's `Addressing` puts them."""

import triton
import triton.language as tl


@triton.jit
def read_blocks(
    w: tl.tuple,
    rows: tl.tensor,
    first_block: tl.tensor,
    blocks: tl.constexpr,
    addressing: tl.constexpr,
    end: tl.tensor = None,
    streams: tl.constexpr = False,
) -> tl.tuple:
    """Plain codes as [rows, blocks * 4] words, and [rows, blocks] scales. Blocks past K are zeros.

    `rows` are stored rows, which must exist. `blocks` is a power of two, and `first_block` a multiple of it:
    one for all rows, or a column with one for each. `end` is a block that stands in for the end of K. With
    `streams`, the codes are the first to leave the cache.
    """
    rows, block, word = rows[:, None], tl.arange(0, blocks)[None, :], tl.arange(0, 4 * blocks)[None, :]
    # A tuple keeps its items constant only if it is named as a constant itself.
    word_rows: tl.constexpr = addressing.word_rows
    word_blocks: tl.constexpr = addressing.word_blocks
    scale_rows: tl.constexpr = addressing.scale_rows
    scale_blocks: tl.constexpr = addressing.scale_blocks
    codes = w[0].to(tl.pointer_type(tl.uint32), bitcast=True) + _offsets(first_block, word_blocks)
    codes += _offsets(rows, word_rows) + (_offsets(word // 4, word_blocks) + word % 4)
    scales = w[0] + addressing.inline_scales if addressing.inline_scales else w[1]
    scales += _offsets(first_block, scale_blocks)
    scales += _offsets(rows, scale_rows) + _offsets(block, scale_blocks)
    eviction: tl.constexpr = "evict_first" if streams else ""
    masked: tl.constexpr = end is not None or addressing.blocks % blocks > 0
    if masked:
        left = (addressing.blocks if end is None else end) - first_block
        words = tl.load(codes, word < 4 * left, other=0, eviction_policy=eviction)
        scales = tl.load(scales, block < left, other=0)
    else:
        words, scales = tl.load(codes, eviction_policy=eviction), tl.load(scales)

    if addressing.inline_scales:
        scales += tl.load(w[1] + 2 * rows) - addressing.top_exponent
        if masked:
            scales = tl.where(block < left, scales, 0)
    if addressing.sign_bits is not None:
        stored = words
        words &= 0x77777777
        for code in tl.static_range(8):
            words |= (stored >> _item(tl.constexpr(addressing.sign_bits), code) & 1) << 4 * code + 3
    return words, scales


@triton.jit
def stored_rows(matrix: tl.tensor, rows: tl.tensor, n: tl.tensor, addressing: tl.constexpr) -> tl.tensor:
    """Of one [n, K] matrix of a bank. Rows past the last repeat it."""
    padded = (n + (addressing.row_multiple - 1)) // addressing.row_multiple * addressing.row_multiple
    return matrix.to(tl.int64) * padded + tl.minimum(rows, n - 1)


@triton.jit
def _offsets(index: tl.tensor, digits: tl.constexpr) -> tl.tensor:
    offsets = tl.zeros_like(index)
    for place in tl.static_range(0, _length(digits) - 1, 2):
        offsets += index % _item(digits, place + 1) * _item(digits, place)
        index //= _item(digits, place + 1)
    return offsets + index * _item(digits, -1)


@triton.constexpr_function
def _item(numbers: tuple[int, ...], index: int) -> int:
    return numbers[index]


@triton.constexpr_function
def _length(numbers: tuple[int, ...]) -> int:
    return len(numbers)
