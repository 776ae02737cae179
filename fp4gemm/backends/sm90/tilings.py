"""The ways to cut a dense problem into blocks that the rule ranks. The tuner starts from them too."""

import itertools
from bisect import bisect_left
from collections.abc import Iterator, Sequence

from fp4gemm.backends.route import Config
from fp4gemm.backends.sm90.geometry.dense import DensePipeline, InPlacePipeline
from fp4gemm.backends.sm90.layout import STEP
from fp4gemm.format.layouts import ceil_div
from fp4gemm.problem import LinearProblem
from fp4gemm.target import Target


def split_k_tilings(problem: LinearProblem, target: Target) -> Iterator[Config]:
    sizes = [size for size in (1, 2, 4, 8, 16, 32, 48, 64) if problem.m / 4 <= size < 2 * problem.m]
    block_ms = sizes[-1:] if problem.m <= 16 else [size for size in sizes if size >= 16]
    steps = ceil_div(problem.k, STEP)
    for block_m, block_n, splits in itertools.product(block_ms, (64, 128, 192, 256), range(1, 9)):
        blocks = ceil_div(problem.m, block_m) * ceil_div(problem.n, block_n) * splits
        wastes_steps = ceil_div(steps, splits) * (splits - 1) >= steps
        if wastes_steps or not 0.5 <= blocks / target.compute_units <= 2:
            continue
        resident = ceil_div(blocks, target.compute_units)
        for groups_k in {max(256 // block_n // resident, 1), max(128 // block_n // resident, 1)}:
            yield {
                "block_m": block_m,
                "block_n": block_n,
                "splits": splits,
                "groups_k": groups_k,
                "resident": resident,
            }


def _token_tiles(m: int, allowed: Sequence[int]) -> set[int]:
    """Widths that cut m tokens into even tiles, with little to spare: the largest few, and all from 128."""
    most = max(ceil_div(m, 128), 8)
    counts = {tiles for width in allowed[1:] if (tiles := ceil_div(m, width)) <= most}
    widths = sorted({allowed[bisect_left(allowed, ceil_div(m, tiles))] for tiles in counts})
    return {*widths[-4 if m > 64 else -2 if m > 16 else -1 :], *(width for width in widths if width >= 128)}


def one_pass_tilings(problem: LinearProblem, target: Target) -> Iterator[Config]:
    return two_pass_tilings(problem, target, InPlacePipeline.widths)


def two_pass_tilings(
    problem: LinearProblem, target: Target, widths: Sequence[int] = DensePipeline.widths
) -> Iterator[Config]:
    steps = ceil_div(problem.k, STEP)
    for block_m, block_n, splits in itertools.product(
        _token_tiles(problem.m, widths), (64, 128, 192, 256), (1, 2, 3, 4, 8)
    ):
        blocks = ceil_div(problem.m, block_m) * ceil_div(problem.n, block_n) * splits
        too_few = blocks < target.compute_units * 0.45 and block_n > 64
        if too_few or (splits > 1 and (blocks > target.compute_units or steps < 4 * splits)):
            continue
        for groups_k in (1, 2, 4) if blocks <= target.compute_units else (1,):
            tiling = {"block_m": block_m, "block_n": block_n, "splits": splits, "groups_k": groups_k}
            yield tiling
            if blocks > target.compute_units and block_n <= 128 and block_m <= 96:
                yield tiling | {"resident": 2}
