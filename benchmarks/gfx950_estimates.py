"""The estimates in docs/gfx950.md.

python benchmarks/gfx950_estimates.py contest moe asm decode
"""

import argparse
import csv
import random
import statistics
from dataclasses import replace
from pathlib import Path

import fp4gemm
from fp4gemm import LinearProblem
from fp4gemm.routing.table.format import label
from fp4gemm.tools.leaderboard.boards import GEMM_BOARD, MOE_BOARD

ASM_TIMINGS = Path(__file__).parents[1] / "scripts" / "clock" / "timings" / "asm_gemm.csv"
ASM_SHAPES = 60
DECODE = [*(LinearProblem(m, 28672, 8192) for m in (1, 32, 64)), LinearProblem(16, 8192, 28672)]


def print_times(problems):
    totals = []
    for problem in problems:
        estimate = fp4gemm.estimate(problem)
        totals.append(estimate.us)
        launches = " + ".join(f"{kernel.us:.1f}" for kernel in estimate.kernels)
        print(label(problem), problem.precision, f"{estimate.us:.1f} = {launches}", flush=True)
    print(f"geomean {statistics.geometric_mean(totals):.2f}")


def print_decode():
    print_times(DECODE)
    moe = [MOE_BOARD.benchmarks[place] for place in (0, 4, 5)]
    print_times([replace(problem, precision="a16w4") for problem in DECODE + moe])


def print_beside_asm():
    """`two_pass`'s GEMM, on a seeded sample of aiter's timings. Outputs of 2 GiB are left out for memory."""
    with ASM_TIMINGS.open() as file:
        measured = {tuple(int(row[size]) for size in "mnk"): float(row["us"]) for row in csv.DictReader(file)}
    shapes = sorted(shape for shape in measured if shape[0] >= 128 and shape[0] * shape[1] < 1 << 30)
    ratios = []
    for shape in [*sorted(random.Random(0).sample(shapes, ASM_SHAPES)), (4096, 8192, 8192)]:
        quantiser, gemm = (
            kernel.us for kernel in fp4gemm.estimate(LinearProblem(*shape), "two_pass").kernels
        )
        ratios.append(gemm / measured[shape])
        print(shape, f"{gemm:.1f} (and {quantiser:.1f} to quantise), ASM {measured[shape]:.1f}", flush=True)
    ratios = ratios[:ASM_SHAPES]
    print(f"geomean {statistics.geometric_mean(ratios):.3f}, from {min(ratios):.2f} to {max(ratios):.2f}")


TABLES = {
    "contest": lambda: print_times(GEMM_BOARD.benchmarks),
    "moe": lambda: print_times(MOE_BOARD.benchmarks),
    "asm": print_beside_asm,
    "decode": print_decode,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    for table in parser.parse_args().tables:
        TABLES[table]()
