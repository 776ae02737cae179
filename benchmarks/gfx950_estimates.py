"""The estimates in docs/gfx950.md.

python benchmarks/gfx950_estimates.py contest moe models-decode models-batch prefill asm decode
"""

import argparse
import csv
import random
import statistics
from dataclasses import replace
from pathlib import Path

import torch

import fp4gemm
from fp4gemm import LinearProblem, MoeProblem, SiTU, SwiGLU
from fp4gemm.backends.registry import named_target
from fp4gemm.routing.router import decide
from fp4gemm.routing.table.format import label
from fp4gemm.sim.clock.chip import MI355X
from fp4gemm.tools.estimate.calls import seeded_routing
from fp4gemm.tools.harness.cases import draw_routing
from fp4gemm.tools.leaderboard.boards import GEMM_BOARD, MOE_BOARD

TIMINGS = Path(__file__).parents[1] / "scripts" / "clock" / "timings"
ASM_SHAPES = 60
DECODE = [*(LinearProblem(m, 28672, 8192) for m in (1, 32, 64)), LinearProblem(16, 8192, 28672)]

PREFILL = [(8192, 10240, 8192), (8192, 57344, 8192), (8192, 8192, 28672), (4096, 28672, 4096)]
PEAK_FLOPS_A_US = {"a4w4": 10e9, "a8w4": 5e9, "a16w4": 2.5e9}
ACTIVATIONS = {
    "Silu": SwiGLU(),
    "Swiglu": SwiGLU(alpha=1.702, limit=7.0, up_offset=1.0),
    "Situv2": SiTU(gate_limit=4.0, up_limit=25.0),
}
UNSEEN_SEED = 1  # the rows were tuned on seed 0


def print_times(problems):
    totals = []
    for problem in problems:
        generator = torch.Generator().manual_seed(UNSEEN_SEED)
        ids = draw_routing(problem, "even", generator)[1] if problem.op == "moe" else None
        estimate = fp4gemm.estimate(problem, topk_ids=ids)
        totals.append(estimate.us)
        launches = " + ".join(f"{kernel.us:.1f}" for kernel in estimate.kernels)
        print(label(problem), problem.precision, f"{estimate.us:.1f} = {launches}", flush=True)
    print(f"geomean {statistics.geometric_mean(totals):.2f}")


def print_models(tokens):
    """The rule's whole call over aiter's published stages, and the same for only reading the weights."""
    with (TIMINGS / "moe_models.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if int(row["tokens"]) in tokens]
    ratios = []
    for row in rows:
        sizes = (int(row[size]) for size in ("tokens", "inter", "hidden", "experts", "top_k"))
        problem = MoeProblem(
            *sizes, row["precision"], layout="aiter", activation=ACTIVATIONS[row["activation"]]
        )
        choice = decide(problem, named_target("gfx950"), ()).choice
        us, published = fp4gemm.estimate(problem, choice).us, float(row["us"])
        weight_bytes = len(seeded_routing(problem, "even").unique()) * 3 * problem.n * problem.k * 17 / 32
        ratios.append((us / published, weight_bytes * MI355X.hbm_read_byte / 1e3 / published))
        print(row["model"], label(problem), problem.precision, choice.route, end=": ")
        print(
            f"{us:.1f} / {published:.1f} = {ratios[-1][0]:.2f}; weights alone {ratios[-1][1]:.2f}", flush=True
        )
    print(
        "geomean {:.3f}; weights alone {:.3f}".format(
            *map(statistics.geometric_mean, zip(*ratios, strict=True))
        )
    )


def print_prefill():
    for precision, peak in PEAK_FLOPS_A_US.items():
        for m, n, k in PREFILL:
            us = fp4gemm.estimate(LinearProblem(m, n, k, precision)).us
            print(
                (m, n, k),
                precision,
                f"{us:.0f}, or {us * peak / (2 * m * n * k):.2f} times the peak's",
                flush=True,
            )


def print_decode():
    print_times(DECODE)
    moe = [MOE_BOARD.benchmarks[place] for place in (0, 4, 5)]
    print_times([replace(problem, precision="a16w4") for problem in DECODE + moe])


def print_beside_asm():
    """`two_pass`'s GEMM, on a seeded sample of aiter's timings. Outputs of 2 GiB are left out for memory."""
    with (TIMINGS / "asm_gemm.csv").open() as file:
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
    "models-decode": lambda: print_models(range(1, 9)),
    "models-batch": lambda: print_models(range(64, 8193)),
    "prefill": print_prefill,
    "asm": print_beside_asm,
    "decode": print_decode,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    for table in parser.parse_args().tables:
        TABLES[table]()
