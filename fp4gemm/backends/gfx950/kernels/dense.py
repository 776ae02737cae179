"""`direct`, `split_k` and `two_pass`: one GEMM kernel, alone, before a sum or after a quantiser.

One program computes a block_m x block_n tile over one split of K. The grid is (tiles, splits).
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from fp4gemm.backends.gfx950.kernels.dialects import in_dialect
from fp4gemm.backends.gfx950.kernels.k_loop import add_bias, in_runs, multiply_tile, store_tile
from fp4gemm.backends.gfx950.kernels.quantizer import quantize_with_triton
from fp4gemm.backends.gfx950.kernels.specs import Tiling
from fp4gemm.format.layouts import ceil_div
from fp4gemm.problem import LinearLauncher, LinearOperands, LinearProblem
from fp4gemm.target import Target

_BAND_TILES = tl.constexpr(8)
_SUM_BLOCK = tl.constexpr(256)


@triton.jit
def tile_of_program(
    tiles_m: tl.tensor, tiles_n: tl.tensor, inverse: tl.tensor, dies: tl.constexpr
) -> tl.tuple:
    """Tiles that share operands go to the same L2 cache at about the same time."""
    # Workgroups are dealt to the dies (XCDs) in turn. This gives each die one run of consecutive tiles.
    program, tiles = tl.program_id(0).to(tl.uint32), tiles_m * tiles_n
    die = program % dies
    tile = die * (tiles // dies) + tl.minimum(die, tiles % dies) + program // dies
    # A run goes down a band of a few row tiles before it moves to the next weights.
    top, height = tile * 0, tiles_m
    if tiles_m > _BAND_TILES:
        top = tile // (_BAND_TILES * tiles_n) * _BAND_TILES
        tile, height = tile - top * tiles_n, tl.minimum(tiles_m - top, _BAND_TILES)
        inverse = tl.where(height == _BAND_TILES, 2**30 // _BAND_TILES, inverse)
    column = tl.umulhi(tile << 2, inverse.to(tl.uint32))
    return (top + tile - column * height).to(tl.int32), column.to(tl.int32)


@triton.jit(do_not_specialize=["m", "inverse"])
def fp4gemm_gemm(
    x: tl.tuple,
    w: tl.tuple,
    out: tl.tensor,
    m: tl.int32,
    n: tl.int32,
    inverse: tl.int32,
    bias: tl.tensor,
    loop: tl.constexpr,
) -> None:
    tiles_m, tiles_n = tl.cdiv(m.to(tl.uint32), loop.block_m), tl.cdiv(n.to(tl.uint32), loop.block_n)
    tile_m, tile_n = tile_of_program(tiles_m, tiles_n, inverse, 8 if loop.scaled_mfma else 1)
    row, column = tile_m * loop.block_m, tile_n * loop.block_n
    split = tl.program_id(1) if loop.steps * loop.block_k < loop.k else 0
    total = multiply_tile(x, (row, m - row), w, (column, n - column), loop)
    total = add_bias(total, bias, column, n - column).to(out.dtype.element_ty)
    total = in_runs(total, 128 // total.dtype.primitive_bitwidth, loop.block_n)
    height = tl.minimum(m - row, loop.block_m) if loop.block_m < 16 else m - row
    store_tile(out + ((split * m.to(tl.int64) + row) * n + column), n, total, height, n - column)


@triton.jit(do_not_specialize=["m"])
def fp4gemm_sum_splits(
    partials: tl.tensor, bias: tl.tensor, out: tl.tensor, m: tl.int32, n: tl.int32, splits: tl.constexpr
) -> None:
    """One program adds up one run of the flattened output, always in the same order."""
    first, size = tl.program_id(0).to(tl.int64) * _SUM_BLOCK, m.to(tl.int64) * n
    offsets = tl.arange(0, _SUM_BLOCK)
    mask = offsets < tl.minimum(size - first, _SUM_BLOCK).to(tl.int32)
    total = tl.load(partials + first + offsets, mask)
    for split in tl.static_range(1, splits):
        total += tl.load(partials + (split * size + first) + offsets, mask)
    if bias is not None:
        total += tl.load(bias + ((first % n).to(tl.int32) + offsets) % n).to(tl.float32)
    tl.store(out + first + offsets, total, mask)


def band_inverse(tiles_m: int) -> int:
    """2^30 over the last band's height. Dividing by that height would delay the kernel's first load."""
    return ceil_div(2**30, (tiles_m - 1) % _BAND_TILES.value + 1)


def _build_gemm(
    problem: LinearProblem, tiling: Tiling, packed: bool = False, splits: int = 1
) -> tuple[Callable[..., None], int]:
    """The kernel's launcher, and how many splits it makes: none is left without a step."""
    m, n, k = problem.m, problem.n, problem.k
    loop, options = tiling.loop(problem, n, k, packed=packed, splits=splits), tiling.compiler_options()
    grid = ceil_div(m, loop.block_m) * ceil_div(n, loop.block_n), ceil_div(k, loop.steps * loop.block_k)
    kernel = in_dialect(fp4gemm_gemm, loop.lds_stages > 0)[grid]
    sizes = m, n, band_inverse(ceil_div(m, loop.block_m))
    return lambda x, w, bias, out: kernel(x, (w.data, w.scales), out, *sizes, bias, loop, **options), grid[1]


def build_triton_direct(problem: LinearProblem, target: Target, **options: Any) -> LinearLauncher:
    gemm, _ = _build_gemm(problem, Tiling(**options))
    return lambda operands, out: gemm((operands.x,), operands.w, operands.bias, out)


def build_triton_split_k(
    problem: LinearProblem, target: Target, splits: int, **options: Any
) -> LinearLauncher:
    m, n = problem.m, problem.n
    gemm, splits = _build_gemm(problem, Tiling(**options), splits=splits)
    grid = (ceil_div(m * n, _SUM_BLOCK.value),)

    def launch(operands: LinearOperands, out: torch.Tensor) -> None:
        x, w, bias = operands
        partials = x.new_empty(splits, m, n, dtype=torch.float32)
        gemm((x,), w, None, partials)
        fp4gemm_sum_splits[grid](partials, bias, out, m, n, splits, num_warps=1, enable_fp_fusion=False)

    return launch


def build_triton_two_pass(problem: LinearProblem, target: Target, **options: Any) -> LinearLauncher:
    tiling = Tiling(**options)
    quantizer = tiling.quantizer(problem)
    if not quantizer.changes_values:
        return build_triton_direct(problem, target, **options)
    gemm, _ = _build_gemm(problem, tiling, packed=True)
    return lambda operands, out: gemm(
        quantize_with_triton(operands.x, quantizer), operands.w, operands.bias, out
    )
