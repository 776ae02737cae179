"""The problems to time: named suites, shapes as typed, and CSV files of them."""

import functools
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from fp4gemm.format.rounding import BLOCK
from fp4gemm.ops.checks import LARGEST_SIZE
from fp4gemm.ops.moe import MOST_EXPERTS
from fp4gemm.precision import PRECISIONS
from fp4gemm.problem import LinearProblem, MoeProblem, Problem
from fp4gemm.routing.cells import read_options
from fp4gemm.routing.table.format import SIZE_NAMES, unknown_name
from fp4gemm.routing.table.ranges import size_step
from fp4gemm.tools.harness.csv_files import read_csv, whole_number

# GPT-OSS's QKV projection, DeepSeek-R1's second query projection and Llama 3 8B's down projection.
_SWEPT_LAYERS = ((5120, 2880), (24576, 1536), (4096, 14336))
_SWEPT_M = (1, 3, 8, 17, 33, 64, 100, 255, 513, 1024, 2049, 8192)
# GPT-OSS's output and QKV projections, DeepSeek-R1's first query projection, Qwen3-32B's output projection,
# the down projections of Qwen2.5-7B and Gemma 2 9B, Phi-3 Mini's QKV, and Qwen3-4B's gate/up.
_MID_LAYERS: tuple[tuple[int, int], ...] = ((2880, 4096), (5120, 2880), (1536, 7168), (5120, 8192))
_MID_LAYERS += ((3584, 18944), (3584, 14336), (9216, 3072), (19456, 2560))
_MID_M = (96, 128, 160, 200, 256, 320, 400, 512)
# The experts of GPT-OSS 20B, and those of DeepSeek-R1 cut over eight GPUs: by columns, and by experts.
_SWEPT_EXPERTS = ((2880, 2880, 32, 4), (256, 7168, 257, 9), (2048, 7168, 33, 9))
_SWEPT_TOKENS = (1, 3, 17, 64, 255, 1025, 8192)


# aiter's columns that change the problem: what each word in them, if a cell holds it, means in one of ours.
_AITER_COLUMNS = {
    ("q_dtype_a", "precision"): {
        **dict.fromkeys(("float4", "fp4", "int4", "uint8"), "a4w4"),
        **dict.fromkeys(("float8", "fp8", "int8"), "a8w4"),
        **dict.fromkeys(("float16", "bf16", "fp16"), "a16w4"),
    },
    ("act_type", "activation"): {
        "silu": "SwiGLU",
        "gelu": "GeGLU",
        "swiglu": "SwiGLU alpha=1.702 limit=7 up_offset=1",
        "relu2": "ReLU2",
    },
}
_DTYPE_WORDS = {"bf16": "bfloat16", "fp16": "float16"}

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
    "mid-sweep": [LinearProblem(m, n, k) for n, k in _MID_LAYERS for m in _MID_M],
    "moe-sweep": [MoeProblem(m, *layer) for layer in _SWEPT_EXPERTS for m in _SWEPT_TOKENS],
}


def checked_problem(sizes: dict[str, int], precision: str = "a4w4", **options: Any) -> Problem:
    op = "moe" if "experts" in sizes else "linear"
    for name, size in sizes.items():
        largest = MOST_EXPERTS if name in ("experts", "top_k") else LARGEST_SIZE
        if not 1 <= size <= largest:
            raise ValueError(f"{name.upper()} is {size}; it must be from 1 to {largest}")
        if size % size_step(op, name):
            raise ValueError(f"{name.upper()} is {size}; it must be a multiple of {BLOCK}")
    if op == "moe" and sizes["top_k"] > sizes["experts"] and not options.get("expert_map"):
        raise ValueError(f"TOP_K is {sizes['top_k']}; it cannot be more than the {sizes['experts']} experts")
    if precision not in PRECISIONS:
        raise ValueError(unknown_name("precision", precision, PRECISIONS))
    fields: dict[str, Any] = {**sizes, "precision": precision, **options}
    return MoeProblem(**fields) if op == "moe" else LinearProblem(**fields)


def named_problems(name: str, layout: str = "plain") -> list[Problem]:
    """The problems of a suite, a CSV file, or a shape: MxNxK, or MxNxKxEXPERTSxTOP_K for MoE.

    Their weights have this layout, unless a file states another.
    """
    if name in SUITES:
        return [replace(problem, layout=layout) for problem in SUITES[name]]
    if re.fullmatch(r"[0-9]+([x,][0-9]+)*", name.lower()):
        numbers = [int(number) for number in re.split("[x,]", name.lower())]
        for names in SIZE_NAMES.values():
            if len(names) == len(numbers):
                return [checked_problem(dict(zip(names, numbers, strict=True)), layout=layout)]
        raise ValueError(f"{name} is not a shape; write MxNxK, or MxNxKxEXPERTSxTOP_K for MoE")
    if Path(name).exists() or re.search(r"[./]", name):
        return read_shapes(Path(name), layout)
    raise ValueError(unknown_name("suite", name, SUITES))


def read_shapes(path: Path, layout: str = "plain") -> list[Problem]:
    """The distinct problems in one of aiter's untuned CSV files, or in a file of recorded misses."""
    columns = "M,N,K (or token,model_dim,inter_dim,expert,topk)"
    return list(dict.fromkeys(read_csv(path, functools.partial(_csv_problem, layout), columns)))


def _csv_problem(layout: str, line: int, header: list[str], cells: list[str]) -> Problem:
    values = dict(zip(header, cells, strict=False))
    kind = MoeProblem if values.get("experts") or values.get("top_k") else LinearProblem
    sizes = {name: whole_number(header, values, name) for name in SIZE_NAMES[kind.op]}
    return checked_problem(sizes, **{"layout": layout, **read_options(kind, _in_our_words(values))})


def _in_our_words(values: dict[str, str]) -> dict[str, str]:
    dtype, bias = (values.get(name, "").lower() for name in ("dtype", "bias"))
    dtype = _DTYPE_WORDS.get(dtype, dtype)
    flags = {"true": dtype or "bfloat16", "1": dtype or "bfloat16", "false": "", "0": ""}
    ours = values | {"dtype": dtype, "bias": flags.get(bias, _DTYPE_WORDS.get(bias, bias))}
    for (theirs, name), meanings in _AITER_COLUMNS.items():
        if (text := values.get(theirs)) and not ours.get(name):
            if not (word := next((word for word in meanings if word in text.lower()), None)):
                raise ValueError(f"{theirs} is {text!r}, for which fp4gemm has no {name}")
            ours[name] = meanings[word]
    return ours
