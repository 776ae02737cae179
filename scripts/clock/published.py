"""The published timings in `timings/`, each beside the traces of the launches that it timed."""

import csv
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from fp4gemm.backends.gfx950.aiter.bridge import asm_kernel_name
from fp4gemm.format.layouts import round_up
from fp4gemm.format.rounding import BLOCK
from fp4gemm.sim import Run
from fp4gemm.sim.clock.records import Trace
from fp4gemm.sim.standins.aiter_launcher import gemm_a4w4_asm
from fp4gemm.tools.estimate.simulator import simulator

TIMINGS = Path(__file__).with_name("timings")
FOLDS = 3
SEALED_FOLD = 0  # its rows play no part in choosing the clock's structure, or the tile rule
_COPIES = 101  # of the operands, which aiter's harness takes in turn
_INFINITY_CACHE_BYTES = 256 << 20


class Timing(NamedTuple):
    sizes: tuple[int, ...]  # M, N and K; for MoE, experts and top-k too
    kernel: str
    us: float
    traces: list[Trace]


def read_timings(name: str) -> list[dict[str, str]]:
    return list(csv.DictReader((TIMINGS / name).read_text(encoding="utf-8").splitlines()))


def family_folds() -> dict[tuple[int, ...], int]:
    """The ASM timings' (N, K) families are dealt out in order, so a sample of rows keeps its folds."""
    families = sorted({(int(row["n"]), int(row["k"])) for row in read_timings("asm_gemm.csv")})
    return {family: place % FOLDS for place, family in enumerate(families)}


def blank_bytes(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.uint8)


def take_traces(run: Run) -> list[Trace]:
    launches, run.launches = run.launches, []
    return [launch.trace for launch in launches if launch.trace]


def asm_timings(rows: list[dict[str, str]]) -> Iterator[Timing]:
    with simulator(execute=False, clock=True, fetch_aiter=True) as run:
        for row in rows:
            m, n, k = sizes = tuple(int(row[name]) for name in "mnk")
            shapes = (m, k // 2), (n, k // 2), (round_up(m, 32), k // BLOCK), (n, k // BLOCK)
            a, b, a_scales, b_scales = (blank_bytes(*shape) for shape in shapes)
            out = torch.empty(m, n, dtype=torch.bfloat16)
            gemm_a4w4_asm(a, b, a_scales, b_scales, out, asm_kernel_name(row["tile"]))
            operands = sum(tensor.nbytes for tensor in (a, b, a_scales, b_scales, out))
            traces = [t._replace(warm=_COPIES * operands <= _INFINITY_CACHE_BYTES) for t in take_traces(run)]
            yield Timing(sizes, row["tile"], float(row["us"]), traces)
