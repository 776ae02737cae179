"""aiter's tuned a4w4 GEMM CSV as `hip_asm` rows."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fp4gemm.backends.gfx950.aiter.asm_gemm import HIP_ASM
from fp4gemm.backends.gfx950.routes import GFX950
from fp4gemm.backends.registry import named_target
from fp4gemm.backends.route import Choice
from fp4gemm.problem import LinearProblem
from fp4gemm.routing.router import decide
from fp4gemm.routing.table.files import LARGEST_TABLE, active_rows
from fp4gemm.routing.table.format import clipped
from fp4gemm.routing.table.writing import LONGEST_LINE, row_lines
from fp4gemm.tools.harness.csv_files import read_csv, whole_number
from fp4gemm.tools.harness.shapes import checked_problem
from fp4gemm.tools.tune.search import exact_row

HEADING = "# Imported from aiter's tuned a4w4 GEMM table by `fp4gemm routes import`.\n"
_ARCH = "gfx950"
_NEEDED = {"kernelname": "kernelName", "splitk": "splitK"}
_ASM_KERNEL = re.compile(r"_ZN5aiter\d+f4gemm_bf16_per1x32Fp4_(no)?BpreShuffle_(\d+x\d+)E")
_LARGEST_ERROR_RATIO = 0.05  # the most that aiter's own tuner accepts by default


class TunedLine(NamedTuple):
    line: int
    sizes: tuple[int, int, int]
    tile: str
    us: float
    left_out: str | None  # why it gives no row


def read_tuned_gemms(path: Path) -> list[TunedLine]:
    """Every line of the file. Of several for one shape, all but the fastest are left out."""
    lines = read_csv(path, _tuned_line, "M,N,K,kernelName,splitK")
    best: dict[tuple[int, int, int], TunedLine] = {}
    for line in sorted((line for line in lines if not line.left_out), key=lambda line: line.us):
        best.setdefault(line.sizes, line)
    return [
        line
        if line.left_out or line is best[line.sizes]
        else line._replace(left_out=f"line {best[line.sizes].line} has the same shape, and is no slower")
        for line in lines
    ]


def overlay_text(lines: list[TunedLine]) -> bytes:
    """aiter's time leaves out the quantiser, so a row does not keep it."""
    text = [f"{HEADING}version: 1\n{_ARCH}:\n  linear:\n"]
    for line in sorted(lines, key=lambda line: (line.sizes[1:], line.sizes[0])):
        row = exact_row(LinearProblem(*line.sizes), Choice(HIP_ASM.name, {"tile": line.tile}), _ARCH)
        row = replace(row, source="published")
        text.append(f"    - {''.join(row_lines(row, {}, LONGEST_LINE))}\n")
    if len(content := "".join(text).encode()) > LARGEST_TABLE:
        raise ValueError(f"these {len(lines):,} rows would pass a route table's {LARGEST_TABLE:,} bytes")
    return content


def _tuned_line(number: int, header: list[str], cells: list[str]) -> TunedLine:
    if "experts" in header:
        raise ValueError(
            "this table holds MoE rows, and only dense GEMMs can be imported; `fp4gemm tune` takes its shapes"
        )
    for name, written in _NEEDED.items():
        if name not in header:
            raise ValueError(f"the header has no column {written}; this is not a table that aiter has tuned")
    if len(cells) < len(header):
        raise ValueError(f"this line has {len(cells)} values, and the header names {len(header)}")
    values = dict(zip(header, cells, strict=False))
    m, n, k = (whole_number(header, values, name) for name in "mnk")
    us, error_ratio = (_number(values, name) for name in ("us", "errratio"))
    split, target = _number(values, "splitk"), named_target(_ARCH)
    units = whole_number(header, values, "cu_num") if "cu_num" in header else target.compute_units
    kernel = _ASM_KERNEL.fullmatch(values["kernelname"])
    reason = None
    if values.get("gfx", _ARCH) != _ARCH:
        reason = f"it was tuned for {clipped(repr(values['gfx']))}, not {_ARCH}"
    elif units != target.compute_units:
        reason = f"it was tuned for {units} compute units, and the MI355X has {target.compute_units}"
    elif "us" in header and not 0 < us < math.inf:
        reason = "aiter's tuner found no kernel for it"
    elif not kernel:
        reason = "its kernel is not one of aiter's ASM GEMMs"
    elif kernel[1]:
        reason = "its kernel takes weights that are not shuffled"
    elif split:
        reason = "it splits K, which sums in bf16 with atomics; hip_asm never does"
    elif not error_ratio >= 0:
        reason = f"its errRatio is {error_ratio}, so aiter's tuner did not check its results"
    elif error_ratio > _LARGEST_ERROR_RATIO:
        reason = f"aiter's tuner found {error_ratio:.0%} of its results wrong"
    tile = kernel[2] if kernel else ""
    return TunedLine(number, (m, n, k), tile, us, reason or _why_refused(m, n, k, tile))


def _number(values: dict[str, str], name: str) -> float:
    try:
        return float(values.get(name, 0))
    except ValueError:
        written = {"errratio": "errRatio", **_NEEDED}.get(name, name)
        raise ValueError(f"{written} is {values[name]!r}; it must be a number") from None


def _why_refused(m: int, n: int, k: int, tile: str) -> str | None:
    problem, target = LinearProblem(m, n, k, layout=GFX950.layout.name), named_target(_ARCH)
    try:
        if reason := HIP_ASM.declines(problem, target):
            return reason
        checked_problem({"m": m, "n": n, "k": k})
        if tile not in HIP_ASM.options["tile"]:
            return f"hip_asm has no tile {tile}"
        HIP_ASM.configure({"tile": tile}, problem, target)
    except ValueError as error:
        return str(error)
    # aiter's tuner timed neither the quantiser nor our routes, so it can only say which tile is best.
    if (today := decide(problem, target, active_rows(None)).route) is not HIP_ASM:
        return f"it takes {today.name}, which is estimated faster than a quantiser and an ASM GEMM"
    return None
