"""Options and output that several commands share."""

import json
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from fp4gemm.backends.registry import backends_for
from fp4gemm.files import write_atomically
from fp4gemm.format.rounding import BLOCK, TIE_RULES, Rounding
from fp4gemm.format.tensor import prepared_layout
from fp4gemm.precision import PRECISIONS
from fp4gemm.problem import Problem
from fp4gemm.tools.harness.shapes import checked_problem


def _choices(name: str, values: Iterable[str]) -> Any:
    return StrEnum(name, [*values])


Precision: Any = _choices("Precision", PRECISIONS)
Ties: Any = _choices("Ties", TIE_RULES)


class Load(StrEnum):
    even = "even"
    skewed = "skewed"


class DType(StrEnum):
    bf16 = "bf16"
    fp16 = "fp16"


SizeM = Annotated[int, typer.Argument(metavar="M", help="Rows of x, or tokens.")]
SizeN = Annotated[
    int, typer.Argument(metavar="N", help="Rows of the weight, or an expert's intermediate size.")
]
SizeK = Annotated[int, typer.Argument(metavar="K", help="Columns of x, or the hidden size.")]
Experts = Annotated[int | None, typer.Option(help="Make it a MoE layer with this many experts.")]
TopK = Annotated[int | None, typer.Option(help="Experts for each token.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Portable = Annotated[bool, typer.Option("--portable", help="Use the portable routes, on plain weights.")]
Jobs = Annotated[
    int | None, typer.Option(min=1, help="Processes that compile. Default: a core each, up to 16.")
]
Tokens = Annotated[
    str | None, typer.Option("--m", help="Use these M, such as 1,16,96, in place of each shape's.")
]


def printable(text: object) -> str:
    """One line that cannot steer a terminal: control characters are written as escapes."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in str(text))


def show(*things: Any) -> None:
    """Prints users' text as text, and a table whole however narrow the terminal."""
    things = tuple("\n".join(map(printable, x.split("\n"))) if isinstance(x, str) else x for x in things)
    Console(markup=False, highlight=False, emoji=False, width=1000, soft_wrap=True).print(*things)


@contextmanager
def progress_bars(*, summaries: bool = True) -> Iterator[Progress]:
    """A bar for the phase in hand, on a terminal, and with `summaries` a line for each phase as it ends."""
    console = Console(stderr=True)
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    quiet, on_screen = not console.is_terminal, sys.stdout.isatty()
    kind = _Phases if summaries else Progress
    with kind(
        *columns, transient=not summaries, console=console, disable=quiet, redirect_stdout=on_screen
    ) as bars:
        yield bars


class _Phases(Progress):
    def track(self, sequence: Any, total: Any = None, *, description: str = "", **_: Any) -> Any:  # type: ignore[override]
        began, total = time.perf_counter(), len(sequence) if total is None else total
        task = self.add_task(description, total=total)
        for item in sequence:
            yield item
            self.advance(task)
        self.remove_task(task)
        self.console.print(f"{description}: {total} in {time.perf_counter() - began:.1f} s", highlight=False)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def check_writable(*paths: Path | None) -> None:
    """Called before long work, whose results must have somewhere to go."""
    for path in filter(None, paths):
        if path.is_dir():
            raise ValueError(f"{path} is a folder; name a file")
        if not path.parent.is_dir():
            raise ValueError(f"{path} cannot be written: there is no folder {path.parent}")


def save_json(path: Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=1).encode() + b"\n")


def with_each_m(problems: Sequence[Problem], tokens: str | None) -> list[Problem]:
    if tokens is None:
        return list(problems)
    if not all(m.strip().isdecimal() for m in tokens.split(",")):
        raise ValueError(f"--m is {tokens!r}; it must be whole numbers with commas between, such as 1,16,96")
    sizes = [checked_problem({"m": int(m), "n": 1, "k": BLOCK}).m for m in tokens.split(",")]
    return list(dict.fromkeys(replace(problem, m=m) for problem in problems for m in sizes))


def typed_problem(
    m: int, n: int, k: int, experts: int | None, top_k: int | None, precision: str, dtype: str, ties: str
) -> Problem:
    sizes = {"m": m, "n": n, "k": k}
    if experts is not None and top_k is not None:
        sizes |= {"experts": experts, "top_k": top_k}
    elif experts is not None or top_k is not None:
        raise ValueError("a MoE layer needs both --experts and --top-k")
    activations = torch.bfloat16 if dtype == DType.bf16 else torch.float16
    return replace(
        checked_problem(sizes, str(precision)), dtype=activations, rounding=Rounding(ties=str(ties))
    )


def timed_layout(arch: str, portable: bool) -> str:
    """The layout in which weights reach the architecture's own routes, or the portable ones."""
    if portable and any(
        r.form == "native" and "plain" in r.supports["layout"] for r in backends_for(arch)[0].routes
    ):
        raise ValueError(
            f"--portable needs a GPU that sends plain weights to the portable routes; {arch} does not"
        )
    return "plain" if portable else prepared_layout(arch)
