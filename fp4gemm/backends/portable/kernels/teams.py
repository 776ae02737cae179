"""The K loop for few tokens, which keeps memory busy with few programs: each warp takes its own part of K.

In a step a warp takes four blocks, and each lane takes whole blocks of x and of the weights, from memory
straight into the registers where the MMA wants them. So rounding x costs no exchange between lanes, and the
loop has no shared memory and no barrier. Weights come in strips of 16 rows, so a tile may have 48.
"""

import triton
import triton.language as tl

from fp4gemm.backends.portable.kernels.decode import decode_tile, to_decode_order
from fp4gemm.backends.portable.kernels.k_loop import add_product
from fp4gemm.backends.portable.kernels.pairs import from_pairs
from fp4gemm.backends.portable.kernels.rounding import seen_tile
from fp4gemm.format.kernels.reader import read_blocks


@triton.jit
def multiply_in_teams(
    x: tl.tensor,
    m: tl.tensor,
    w: tl.tuple,
    first_column: tl.tensor,
    n: tl.constexpr,
    first_step: tl.tensor,
    last_step: tl.tensor,
    gemm: tl.constexpr,
    quantizer: tl.constexpr,
) -> tl.tuple:
    """`multiply_tile` for the first of x's m rows, as an fp32 [block_m, 16] for each strip."""
    teams: tl.constexpr = gemm.warps_k
    block_m: tl.constexpr = gemm.block_m
    strips: tl.constexpr = gemm.block_n // 16
    end = tl.minimum(last_step * (4 * teams), gemm.k // 32)
    totals = (tl.zeros((teams, 16, block_m), tl.float32),) * strips
    next_weights = _read_strips(w, first_column, n, first_step, end, gemm)
    next_tokens = _read_tokens(x, m, first_step, end, gemm)
    for step in range(first_step, last_step):
        weights, tokens = next_weights, next_tokens
        next_tokens = _read_tokens(x, m, step + 1, end, gemm)
        next_weights = _read_strips(w, first_column, n, step + 1, end, gemm)
        # Always so. But the compiler would move the loads to the loop's end if no branch were in the way.
        if step < last_step + m - 1:
            values = from_pairs(tokens, x.dtype.element_ty).reshape(tokens.shape[0], 32)
            totals = _add_products(totals, weights, values, gemm, quantizer)
    sums: tl.tuple = ()
    for strip in tl.static_range(strips):
        sums += (_sum_rows(totals[strip].permute(2, 1, 0).reshape(block_m * 16, teams)).reshape(block_m, 16),)
    return sums


@triton.jit
def _row_and_block(index: tl.tensor, step: tl.tensor, teams: tl.constexpr) -> tl.tuple:
    """Triton deals a load's rows to lanes, then warps, then registers. In this order they suit the MMA."""
    # With `% 4` it would see that four scales are neighbours, and give them all to one lane.
    block = index // 32 % teams * 4 + (index & 3)
    return index // (32 * teams) * 8 + index // 4 % 8, step * (4 * teams) + block


@triton.jit
def _read_strips(
    w: tl.tuple, first_row: tl.tensor, n: tl.constexpr, step: tl.tensor, end: tl.tensor, gemm: tl.constexpr
) -> tl.tuple:
    teams: tl.constexpr = gemm.warps_k
    row, block = _row_and_block(tl.arange(0, 64 * teams), step, teams)
    strips: tl.tuple = ()
    for strip in tl.static_range(tl.constexpr(gemm.block_n // 16)):
        rows = first_row.to(tl.int64) + row + 16 * strip
        rows = tl.minimum(rows, n - 1) if n % gemm.block_n else rows
        strips += (read_blocks(w, rows, block[:, None], 1, tl.constexpr(gemm.addressing), end, True),)
    return strips


@triton.jit
def _read_tokens(
    x: tl.tensor, m: tl.tensor, step: tl.tensor, end: tl.tensor, gemm: tl.constexpr
) -> tl.tensor:
    """A block in each row, as 16 words. A lane loads 16 bytes at a time, and so its block in quarters."""
    teams: tl.constexpr = gemm.warps_k
    blocks: tl.constexpr = gemm.block_m * 4 * teams
    index = tl.arange(0, 4 * blocks)[:, None]
    row, block = _row_and_block(index % blocks, step, teams)
    offsets = row * (gemm.k // 2) + block * 16 + index // blocks * 4 + tl.arange(0, 4)
    words = x.to(tl.pointer_type(tl.uint32), bitcast=True)
    quarters = tl.load(words + offsets, (row < m) & (block < end), other=0)
    return quarters.reshape(4, blocks, 4).permute(1, 0, 2).reshape(blocks, 16)


@triton.jit
def _add_products(
    totals: tl.tuple, strips: tl.tuple, values: tl.tensor, gemm: tl.constexpr, quantizer: tl.constexpr
) -> tl.tuple:
    teams: tl.constexpr = gemm.warps_k
    if quantizer is not None:
        values = to_decode_order(seen_tile(values, quantizer), False)
    values = _as_operand(values, teams).permute(0, 2, 1)
    sums: tl.tuple = ()
    for strip in tl.static_range(len(strips)):
        weights = _as_operand(decode_tile(strips[strip][0], strips[strip][1], False), teams)
        sums += (add_product(totals[strip], weights, values),)
    return sums


@triton.jit
def _as_operand(blocks: tl.tensor, teams: tl.constexpr) -> tl.tensor:
    """[teams, rows, 128], with a row's four blocks interleaved as its four lanes hold them: by fours."""
    rows: tl.constexpr = blocks.shape[0] // (4 * teams)
    return blocks.reshape(rows // 8, teams, 8, 4, 8, 4).permute(1, 0, 2, 4, 3, 5).reshape(teams, rows, 128)


@triton.jit
def _sum_rows(tile: tl.tensor) -> tl.tensor:
    """Splitting gathers each row in one lane. `tl.sum` would add across warps, at many shuffles a value."""
    if tile.shape[1] > 1:
        even, odd = tile.reshape(tile.shape[0], tile.shape[1] // 2, 2).split()
        tile = _sum_rows(even + odd)
    return tile
