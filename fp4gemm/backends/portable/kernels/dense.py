"""`direct`, `split_k` and `two_pass`: one GEMM kernel, which rounds x itself or follows a launch that has.

A program computes a block_m x block_n tile over one split of K. The grid is (tiles, splits).
"""

from typing import Any

import torch
import triton
import triton.language as tl

from fp4gemm.backends.common.quantizer_spec import quantizer_spec
from fp4gemm.backends.portable.kernels.combine import combine_rows
from fp4gemm.backends.portable.kernels.k_loop import multiply_tile
from fp4gemm.backends.portable.kernels.prepare import prepare_tokens
from fp4gemm.backends.portable.kernels.specs import compiler_options, gemm_spec
from fp4gemm.backends.portable.kernels.teams import multiply_in_teams
from fp4gemm.format.layouts import ceil_div
from fp4gemm.problem import LinearLauncher, LinearOperands, LinearProblem
from fp4gemm.target import Target

_BAND_TILES = tl.constexpr(8)


@triton.jit(do_not_specialize=["m"])
def fp4gemm_portable_gemm(
    x: tl.tensor,
    w: tl.tuple,
    bias: tl.tensor,
    out: tl.tensor,
    m: tl.int32,
    n: tl.constexpr,
    splits: tl.constexpr,
    gemm: tl.constexpr,
    quantizer: tl.constexpr,
) -> None:
    # Programs go down a band of a few row tiles before they move to the next weights, to share both in L2.
    band_size: tl.constexpr = _BAND_TILES * ((n + gemm.block_n - 1) // gemm.block_n)
    first_tile, within_band = tl.program_id(0) // band_size * _BAND_TILES, tl.program_id(0) % band_size
    height = tl.minimum(tl.cdiv(m, gemm.block_m) - first_tile, _BAND_TILES)
    first_row = (first_tile + within_band % height).to(tl.int64) * gemm.block_m
    rows, first_column = first_row + tl.arange(0, gemm.block_m), within_band // height * gemm.block_n

    steps: tl.constexpr = (gemm.k + gemm.block_k - 1) // gemm.block_k
    split = tl.program_id(1) if splits > 1 else tl.zeros((), tl.int32)
    first, last = split * steps // splits, (split + 1) * steps // splits
    if gemm.warps_k > 1:
        tokens, left = x + first_row * gemm.k, (m - first_row).to(tl.int32)
        strips = multiply_in_teams(tokens, left, w, first_column, n, first, last, gemm, quantizer)
    else:
        w_rows = first_column + tl.arange(0, gemm.block_n)
        w_rows = (tl.minimum(w_rows, n - 1) if n % gemm.block_n else w_rows).to(tl.int64)
        strips = (multiply_tile(x + rows * gemm.k, rows < m, w, w_rows, first, last, gemm, quantizer),)
    out_rows = out + (rows[:, None] * splits + split) * n
    for strip in tl.static_range(len(strips)):
        total = strips[strip]
        columns = first_column + strip * total.shape[1] + tl.arange(0, total.shape[1])
        if bias is not None:
            total += tl.load(bias + columns, columns < n).to(tl.float32)
        tl.store(out_rows + columns, total, (rows < m)[:, None] & (columns < n))


def build_dense(
    problem: LinearProblem, target: Target, *, prepares: bool, splits: int = 1, **tile: Any
) -> LinearLauncher:
    m, n, quantizer = problem.m, problem.n, quantizer_spec(problem)
    gemm, options = gemm_spec(problem, problem.k, target, tile), compiler_options(tile)
    splits = min(splits, ceil_div(problem.k, gemm.block_k))
    kernel = fp4gemm_portable_gemm[ceil_div(m, gemm.block_m) * ceil_div(n, gemm.block_n), splits]
    constants = n, splits, gemm, None if prepares else quantizer

    def launch(operands: LinearOperands, out: torch.Tensor) -> None:
        x, w, bias = operands
        x = prepare_tokens(x, quantizer, gemm.wgmma) if prepares else x
        if splits == 1:
            kernel(x, (w.data, w.scales), bias, out, m, *constants, **options)
            return
        partials = x.new_empty(m * splits, n, dtype=torch.float32)
        kernel(x, (w.data, w.scales), None, partials, m, *constants, **options)
        combine_rows(out, partials, splits, bias=bias)

    return launch
