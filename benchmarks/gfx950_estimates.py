"""The estimates in docs/gfx950.md: `python benchmarks/gfx950_estimates.py TABLE [CHECKOUT]`.

TABLE is contest, decode, small, moe or asm. With CHECKOUT, this clock estimates that version's kernels.
"""

import csv
import importlib.util
import random
import statistics
import sys
from pathlib import Path

import torch

HERE = Path(__file__).parents[1]
# Here, since this script cannot import the library until it knows from which checkout.
CONTEST_SHAPES = [
    (4, 2880, 512),
    (16, 2112, 7168),
    (32, 4096, 512),
    (32, 2880, 512),
    (64, 7168, 2048),
    (256, 3072, 1536),
]
DECODE = [(1, 28672, 8192), (32, 28672, 8192), (64, 28672, 8192), (16, 8192, 28672)]
# One shape well inside the bound up to which the rule takes `direct`, three on it, and three past it.
SMALL = [
    (128, 4096, 512),
    (1024, 4096, 256),
    (512, 4096, 512),
    (256, 4096, 1024),
    (512, 4096, 1024),
    (128, 4096, 2048),
    (512, 4096, 2048),
]
# Tokens, experts with the shared one, and I.
MOE = [*((m, e, i) for e, i in ((257, 256), (33, 512)) for m in (16, 128, 512)), (512, 33, 2048)]
ASM_SHAPES = 60


def import_library(checkout):
    sys.path.insert(0, str(checkout))
    library = importlib.import_module("fp4gemm")
    spec = importlib.util.spec_from_file_location("fp4gemm.sim", HERE / "fp4gemm" / "sim" / "__init__.py")
    library.sim = sys.modules["fp4gemm.sim"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(library.sim)
    return library


def blank_weight(*shape):
    parts = (torch.empty(*shape[:-1], shape[-1] // per, dtype=torch.uint8, device="meta") for per in (2, 32))
    w = fp4gemm.MXFP4Tensor.from_packed(*parts).with_layout("aiter")
    data, scales = (torch.empty(part.shape, dtype=torch.uint8) for part in (w.data, w.scales))
    return fp4gemm.MXFP4Tensor(data, scales, w.shape, w.layout)


def kernel_times(op, m, k, *operands, **options):
    with fp4gemm.sim.gfx950(execute=False, clock=True, aiter=HERE / ".cache" / "aiter") as run:
        op(torch.empty(m, k, dtype=torch.bfloat16), *operands, **options)
    return [kernel.us for kernel in run.estimate.kernels]


def linear_times(m, n, k, **options):
    return kernel_times(fp4gemm.linear, m, k, blank_weight(n, k), **options)


def moe_times(tokens, experts, inter, hidden=7168, **options):
    scores = torch.randn(tokens, experts - 1, generator=torch.Generator().manual_seed(0))
    ids = torch.nn.functional.pad(scores.topk(8).indices, (0, 1), value=experts - 1).int()
    banks = blank_weight(experts, 2 * inter, hidden), blank_weight(experts, hidden, inter)
    rounding = fp4gemm.Rounding(ties="away")
    return kernel_times(
        fp4gemm.moe, tokens, hidden, *banks, torch.ones(ids.shape), ids, rounding=rounding, **options
    )


def print_times(shapes, times_of, **options):
    totals = []
    for shape in shapes:
        times = times_of(*shape, **options)
        totals.append(sum(times))
        print(shape, f"{totals[-1]:.1f} =", " + ".join(f"{us:.1f}" for us in times), flush=True)
    print(f"geomean {statistics.geometric_mean(totals):.2f}")


def print_beside_asm():
    """`two_pass`'s GEMM, on a seeded sample of aiter's timings. Outputs of 2 GiB are left out for memory."""
    with (HERE / "scripts" / "clock" / "timings" / "asm_gemm.csv").open() as file:
        measured = {tuple(int(row[size]) for size in "mnk"): float(row["us"]) for row in csv.DictReader(file)}
    shapes = sorted(shape for shape in measured if shape[0] >= 128 and shape[0] * shape[1] < 1 << 30)
    ratios = []
    for shape in [*sorted(random.Random(0).sample(shapes, ASM_SHAPES)), (4096, 8192, 8192)]:
        quantiser, gemm = linear_times(*shape, route="two_pass")
        ratios.append(gemm / measured[shape])
        print(shape, f"{gemm:.1f} (and {quantiser:.1f} to quantise), ASM {measured[shape]:.1f}", flush=True)
    ratios = ratios[:ASM_SHAPES]
    print(f"geomean {statistics.geometric_mean(ratios):.3f}, from {min(ratios):.2f} to {max(ratios):.2f}")


if __name__ == "__main__":
    table, checkout = [*sys.argv[1:], HERE][:2]
    fp4gemm = import_library(checkout)
    if table == "asm":
        print_beside_asm()
    elif table == "small":
        for route in "direct", "hip_asm":
            print_times(SMALL, linear_times, route=route)
    elif table == "decode":
        for precision in "a4w4", "a16w4":
            print_times(DECODE, linear_times, precision=precision)
        print_times([MOE[0], MOE[4], MOE[5]], moe_times, precision="a16w4")
    else:
        print_times(*{"contest": (CONTEST_SHAPES, linear_times), "moe": (MOE, moe_times)}[table])
