"""What the library notes, on request, each time that it routes a new problem."""

import functools
import os
import sys
import threading
import warnings

from fp4gemm.format.tensor import prepared_layout
from fp4gemm.problem import Problem
from fp4gemm.routing.cells import OPTION_NAMES, option_cells
from fp4gemm.routing.router import Decision
from fp4gemm.routing.table.format import SIZE_NAMES, describe_choice, label, sizes_of
from fp4gemm.target import Target

_MISS_COLUMNS = (*SIZE_NAMES["moe"], *OPTION_NAMES)
_appending = threading.Lock()


def note_decision(problem: Problem, target: Target, decision: Decision, forced: bool) -> None:
    if os.environ.get("FP4GEMM_VERBOSE", "0") not in ("", "0"):
        why = "route=" if forced else decision.row.origin if decision.row else "the rule"
        choice = describe_choice(decision.route.name, decision.config)
        call = f"{problem.op} {label(problem)} {problem.precision} on {target.arch}"
        note = f"; {decision.config_note}" if decision.config_note else ""
        print(f"fp4gemm: {call}: {choice}, {decision.route.form}, by {why}{note}", file=sys.stderr)
    # A row that was tuned for a batch-invariant call would slow the others that it matches.
    is_miss = not (forced or decision.row or problem.batch_invariant)
    if is_miss and (path := os.environ.get("FP4GEMM_MISSES")):
        try:
            _append_miss(path, _miss_line(problem, target))
        except OSError as error:  # A full disk must not stop a server.
            message = f"FP4GEMM_MISSES names {path}, which cannot be written: {error.strerror}"
            warnings.warn(message, stacklevel=1)


def _miss_line(problem: Problem, target: Target) -> str:
    """A prepared weight has no layout here, so that the shapes of one machine can be tuned for another."""
    layout = "" if problem.layout == prepared_layout(target.arch) else problem.layout
    cells = {**sizes_of(problem), **option_cells(problem), "precision": problem.precision, "layout": layout}
    return ",".join(str(cells.get(name, "")) for name in _MISS_COLUMNS)


def _append_miss(path: str, line: str) -> None:
    """One appending write, so that the ranks of a server can share a file."""
    with _appending, open(path, "ab+", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        known = _lines_in(path) if size else set()
        new = [text.encode() for text in (",".join(_MISS_COLUMNS), line) if text.encode() not in known]
        if new:
            file.seek(max(size - 1, 0))
            unended = file.read(1) not in (b"", b"\n")
            file.write(b"\n" * unended + b"".join(text + b"\n" for text in new))
            known.update(new)
        if not size:
            _lines_in.cache_clear()


@functools.cache
def _lines_in(path: str) -> set[bytes]:
    with open(path, "rb") as file:
        return set(file.read().splitlines())
