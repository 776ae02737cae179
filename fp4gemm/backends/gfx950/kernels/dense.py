"""`direct`, `split_k` and `two_pass`: one GEMM kernel, alone, before a sum or after a quantiser.

One program computes a block_m x block_n tile over one split of K. The grid is (tiles, splits).
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from fp4gemm.backends.gfx950.kernels.k_loop import activations_at, multiply_tile, weights_at
from fp4gemm.backends.gfx950.kernels.quantizer import quantize_with_triton
from fp4gemm.backends.gfx950.kernels.specs import LoopSpec, Tiling
from fp4gemm.format.layouts import ceil_div
from fp4gemm.format.tensor import MXFP4Tensor
from fp4gemm.problem import LinearLauncher, LinearOperands, LinearProblem
from fp4gemm.target import Target

_BAND_TILES = tl.constexpr(8)
_SUM_BLOCK = tl.constexpr(256)


@triton.jit
def tile_of_program(tiles_m: tl.tensor, tiles_n: tl.tensor, dies: tl.constexpr) -> tl.tuple:
    """Tiles that share operands go to the same L2 cache at about the same time."""
    # Workgroups are dealt to the dies (XCDs) in turn. This gives each die one run of consecutive tiles.
    program, tiles = tl.program_id(0).to(tl.uint32), tiles_m * tiles_n
    die = program % dies
    tile = die * (tiles // dies) + tl.minimum(die, tiles % dies) + program // dies
    # A run goes down a band of a few row tiles before it moves to the next weights.
    band, within_band = tile // (_BAND_TILES * tiles_n), tile % (_BAND_TILES * tiles_n)
    height = tl.minimum(tiles_m - band * _BAND_TILES, _BAND_TILES)
    return (band * _BAND_TILES + within_band % height).to(tl.int32), (within_band // height).to(tl.int32)


@triton.jit(do_not_specialize=["m"])
def fp4gemm_gemm(
    x: tl.tuple,
    w: tl.tuple,
    bias: tl.tensor,
    out: tl.tensor,
    m: tl.int32,
    n: tl.int32,
    block_m: tl.constexpr,
    split_steps: tl.constexpr,
    loop: tl.constexpr,
) -> None:
    tile_m, tile_n = tile_of_program(
        tl.cdiv(m.to(tl.uint32), block_m),
        tl.cdiv(n.to(tl.uint32), loop.block_n),
        8 if loop.scaled_mfma else 1,
    )
    first_row, first_column = tile_m * block_m, tile_n * loop.block_n
    all_steps: tl.constexpr = (loop.k + loop.block_k - 1) // loop.block_k
    split = tl.program_id(1) if split_steps < all_steps else tl.zeros((), tl.int32)
    steps = (
        tl.minimum(split_steps, all_steps - split * split_steps) if all_steps % split_steps else split_steps
    )
    rows, columns = tl.arange(0, block_m), tl.arange(0, loop.block_n)
    total = multiply_tile(
        activations_at(x, first_row, loop),
        rows,
        m - first_row,
        weights_at(w, first_column, loop),
        n - first_column,
        split * split_steps,
        steps,
        loop,
    )
    present = columns < n - first_column
    if bias is not None:
        total += tl.load(bias + first_column + columns, present).to(tl.float32)
    out += (split.to(tl.int64) * m + first_row) * n + first_column
    tl.store(out + (rows[:, None] * n + columns), total, (rows[:, None] < m - first_row) & present)


@triton.jit(do_not_specialize=["m"])
def fp4gemm_sum_splits(
    partials: tl.tensor, bias: tl.tensor, out: tl.tensor, m: tl.int32, n: tl.int32, splits: tl.constexpr
) -> None:
    """One program adds up one run of the flattened output, always in the same order."""
    first, size = tl.program_id(0).to(tl.int64) * _SUM_BLOCK, m.to(tl.int64) * n
    offsets = tl.arange(0, _SUM_BLOCK)
    present = offsets < tl.minimum(size - first, _SUM_BLOCK).to(tl.int32)
    total = tl.load(partials + first + offsets, present)
    for split in tl.static_range(1, splits):
        total += tl.load(partials + (split * size + first) + offsets, present)
    if bias is not None:
        total += tl.load(bias + ((first % n).to(tl.int32) + offsets) % n).to(tl.float32)
    tl.store(out + first + offsets, total, present)


def _build_gemm(
    problem: LinearProblem, tiling: Tiling, loop: LoopSpec, splits: int = 1
) -> tuple[Callable[..., None], int]:
    """The kernel's launcher, and how many splits it makes: none is left without a step."""
    m, n, steps = problem.m, problem.n, ceil_div(loop.k, loop.block_k)
    split_steps = ceil_div(steps, splits)
    grid = ceil_div(m, tiling.block_m) * ceil_div(n, tiling.block_n), ceil_div(steps, split_steps)
    options = tiling.compiler_options()

    def launch(
        x: tuple[torch.Tensor, ...], w: MXFP4Tensor, bias: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        fp4gemm_gemm[grid](
            x, (w.data, w.scales), bias, out, m, n, tiling.block_m, split_steps, loop, **options
        )

    return launch, grid[1]


def build_triton_direct(problem: LinearProblem, target: Target, **options: Any) -> LinearLauncher:
    tiling = Tiling(**options)
    gemm, _ = _build_gemm(problem, tiling, tiling.loop(problem, problem.n, problem.k, packed=False))
    return lambda operands, out: gemm((operands.x,), operands.w, operands.bias, out)


def build_triton_split_k(
    problem: LinearProblem, target: Target, splits: int, **options: Any
) -> LinearLauncher:
    tiling, m, n = Tiling(**options), problem.m, problem.n
    gemm, splits = _build_gemm(problem, tiling, tiling.loop(problem, n, problem.k, packed=False), splits)
    grid = (ceil_div(m * n, _SUM_BLOCK.value),)

    def launch(operands: LinearOperands, out: torch.Tensor) -> None:
        x, w, bias = operands
        partials = x.new_empty(splits, m, n, dtype=torch.float32)
        gemm((x,), w, None, partials)
        fp4gemm_sum_splits[grid](partials, bias, out, m, n, splits, num_warps=1)

    return launch


def build_triton_two_pass(problem: LinearProblem, target: Target, **options: Any) -> LinearLauncher:
    tiling = Tiling(**options)
    quantizer = tiling.quantizer(problem)
    if not quantizer.changes_values:
        return build_triton_direct(problem, target, **options)
    shuffled = tiling.native and quantizer.bits < 16
    loop = tiling.loop(problem, problem.n, problem.k, packed=True, shuffled_activation_scales=shuffled)
    gemm, _ = _build_gemm(problem, tiling, loop)
    return lambda operands, out: gemm(
        quantize_with_triton(operands.x, quantizer, shuffled), operands.w, operands.bias, out
    )
