"""The problems to time: named suites, shapes as typed, and CSV files of them."""

import re
from pathlib import Path
from typing import Any

from fp4gemm.format.rounding import BLOCK
from fp4gemm.ops.checks import LARGEST_SIZE
from fp4gemm.ops.moe import MOST_EXPERTS
from fp4gemm.precision import PRECISIONS
from fp4gemm.problem import LinearProblem, MoeProblem, Problem
from fp4gemm.routing.table.format import SIZE_NAMES, unknown_name
from fp4gemm.routing.table.ranges import size_step
from fp4gemm.tools.harness.csv_files import read_csv, whole_number

# GPT-OSS's QKV projection, DeepSeek-R1's second query projection and Llama 3 8B's down projection.
_SWEPT_LAYERS = ((5120, 2880), (24576, 1536), (4096, 14336))
_SWEPT_M = (1, 3, 8, 17, 33, 64, 100, 255, 513, 1024, 2049, 8192)
# The experts of GPT-OSS 20B, and those of DeepSeek-R1 cut over eight GPUs: by columns, and by experts.
_SWEPT_EXPERTS = ((2880, 2880, 32, 4), (256, 7168, 257, 9), (2048, 7168, 33, 9))
_SWEPT_TOKENS = (1, 3, 17, 64, 255, 1025, 8192)


# "contest" and "moe" are the benchmark shapes of the two leaderboards.
SUITES: dict[str, list[Problem]] = {
    "contest": [
        LinearProblem(4, 2880, 512),
        LinearProblem(16, 2112, 7168),
        LinearProblem(32, 4096, 512),
        LinearProblem(32, 2880, 512),
        LinearProblem(64, 7168, 2048),
        LinearProblem(256, 3072, 1536),
    ],
    "llm": [
        LinearProblem(1, 7168, 16384),
        LinearProblem(16, 28672, 8192),
        LinearProblem(64, 28672, 8192),
        LinearProblem(256, 8192, 8192),
        LinearProblem(4096, 8192, 8192),
    ],
    "moe": [
        *(MoeProblem(tokens, 256, 7168, 257, 9) for tokens in (16, 128, 512)),
        *(MoeProblem(tokens, 512, 7168, 33, 9) for tokens in (16, 128, 512)),
        MoeProblem(512, 2048, 7168, 33, 9),
    ],
    "sweep": [LinearProblem(m, n, k) for n, k in _SWEPT_LAYERS for m in _SWEPT_M],
    "moe-sweep": [MoeProblem(m, *layer) for layer in _SWEPT_EXPERTS for m in _SWEPT_TOKENS],
}


def checked_problem(sizes: dict[str, int], precision: str = "a4w4") -> Problem:
    op = "moe" if "experts" in sizes else "linear"
    for name, size in sizes.items():
        largest = MOST_EXPERTS if name in ("experts", "top_k") else LARGEST_SIZE
        if not 1 <= size <= largest:
            raise ValueError(f"{name.upper()} is {size}; it must be from 1 to {largest}")
        if size % size_step(op, name):
            raise ValueError(f"{name.upper()} is {size}; it must be a multiple of {BLOCK}")
    if op == "moe" and sizes["top_k"] > sizes["experts"]:
        raise ValueError(f"TOP_K is {sizes['top_k']}; it cannot be more than the {sizes['experts']} experts")
    if precision not in PRECISIONS:
        raise ValueError(unknown_name("precision", precision, PRECISIONS))
    fields: dict[str, Any] = {**sizes, "precision": precision}
    return MoeProblem(**fields) if op == "moe" else LinearProblem(**fields)


def named_problems(name: str) -> list[Problem]:
    """The problems of a suite, a CSV file, or a shape: MxNxK, or MxNxKxEXPERTSxTOP_K for MoE."""
    if name in SUITES:
        return SUITES[name]
    if re.fullmatch(r"[0-9]+([x,][0-9]+)*", name.lower()):
        numbers = [int(number) for number in re.split("[x,]", name.lower())]
        for names in SIZE_NAMES.values():
            if len(names) == len(numbers):
                return [checked_problem(dict(zip(names, numbers, strict=True)))]
        raise ValueError(f"{name} is not a shape; write MxNxK, or MxNxKxEXPERTSxTOP_K for MoE")
    if Path(name).exists() or re.search(r"[./]", name):
        return read_shapes(Path(name))
    raise ValueError(unknown_name("suite", name, SUITES))


def read_shapes(path: Path) -> list[Problem]:
    """The distinct problems in one of aiter's untuned CSV files, or in a file of recorded misses."""
    columns = "M,N,K (or token,model_dim,inter_dim,expert,topk)"
    return list(dict.fromkeys(read_csv(path, _csv_problem, columns)))


def _csv_problem(line: int, header: list[str], cells: list[str]) -> Problem:
    values = dict(zip(header, cells, strict=False))
    names = SIZE_NAMES["moe" if values.get("experts") or values.get("top_k") else "linear"]
    sizes = {name: whole_number(header, values, name) for name in names}
    return checked_problem(sizes, values.get("precision", "").lower() or "a4w4")
