"""The problems to time: named suites, shapes as typed, and CSV files of them."""

import contextlib
import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fp4gemm.format.rounding import BLOCK
from fp4gemm.ops.checks import LARGEST_SIZE
from fp4gemm.ops.moe import MOST_EXPERTS
from fp4gemm.precision import PRECISIONS
from fp4gemm.problem import LinearProblem, MoeProblem, Problem
from fp4gemm.routing.table.format import SIZE_NAMES, clipped, unknown_name
from fp4gemm.routing.table.ranges import size_step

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
_COMMENT = r"#(?![A-Z]{1,5}[/!?])"  # but not a spreadsheet's #N/A or #REF!
# aiter's names for the sizes of a MoE layer.
_CSV_ALIASES = {"token": "m", "inter_dim": "n", "model_dim": "k", "expert": "experts", "topk": "top_k"}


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
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = file.readlines()
    except UnicodeDecodeError:
        raise ValueError(f"{path}: this is not UTF-8 text; save it as 'CSV UTF-8'") from None
    starts = [(start, delimiter) for delimiter in ",;\t" for start in _header_line(lines, delimiter)]
    if not starts:
        raise ValueError(
            f"{path}: no header names the columns M,N,K (or token,model_dim,inter_dim,expert,topk)"
        )
    start, delimiter = min(starts)
    # Strict, or a stray quote would swallow the shapes below it.
    records = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    header: list[str] = []
    number, problems = start + 1, []
    try:
        for record in records:
            cells = [cell.strip() for cell in record]
            if names := _column_names(cells):
                header = names
            elif any(cells) and not re.match(_COMMENT, cells[0]):
                problems.append(_csv_problem(header, cells))
            number = start + records.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{path}:{number}: a quoted value does not end where its cell does ({error})"
        ) from None
    except ValueError as error:
        raise ValueError(f"{path}:{number}: {clipped(error)}") from None
    if not problems:
        raise ValueError(f"{path}: there are no shapes under the header")
    return list(dict.fromkeys(problems))


def _header_line(lines: list[str], delimiter: str) -> Iterator[int]:
    """The index of the header's first line, if one with this delimiter comes before any shape."""
    records, start = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 0
    with contextlib.suppress(csv.Error):
        for cells in records:
            if _column_names(cells):
                yield start
                return
            if len(cells) > 1 and all(cell.strip().isdigit() for cell in cells):
                return
            start = records.line_num


def _column_names(cells: list[str]) -> list[str] | None:
    """The cells as the names of columns, if they are a header."""
    words = (re.sub(r"[\s-]+", "_", cell.strip().lower()) for cell in cells)
    names = [_CSV_ALIASES.get(word, word) for word in words]
    return names if {"m", "n", "k"} <= {*names} else None


def _csv_problem(header: list[str], cells: list[str]) -> Problem:
    if any(cells[len(header) :]):
        raise ValueError(f"this line has {len(cells)} values, and the header names {len(header)}")
    values = dict(zip(header, cells, strict=False))
    sizes = {}
    for name in SIZE_NAMES["moe" if values.get("experts") or values.get("top_k") else "linear"]:
        if header.count(name) > 1:
            raise ValueError(f"the header has two columns for {name.upper()}")
        # As a spreadsheet may write it. 2.000 is refused, since some write two thousand so.
        text = values.get(name, "")
        if not re.fullmatch(r"[0-9]{1,15}(\.00?|(\.[0-9]+)?[eE]\+?0?[0-9])?", text) or float(text) % 1:
            raise ValueError(f"{name.upper()} is {text!r}; it must be a whole number, with no separators")
        sizes[name] = int(float(text))
    return checked_problem(sizes, values.get("precision", "").lower() or "a4w4")
