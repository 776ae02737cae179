"""Options and output that several commands share."""

import json
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from fp4gemm.routing.route import Config
from fp4gemm.routing.table_edit import write_atomically
from fp4gemm.routing.table_format import flow_text


class Precision(StrEnum):
    a4w4 = "a4w4"
    a16w4 = "a16w4"


class Load(StrEnum):
    even = "even"
    skewed = "skewed"


Jobs = Annotated[
    int | None, typer.Option(min=1, help="Processes that compile. Default: a core each, up to 16.")
]
Tokens = Annotated[
    str | None, typer.Option("--m", help="Use these M, such as 1,16,96, in place of each shape's.")
]


def show(*things: Any) -> None:
    """Prints users' text as it is, and a table whole however narrow the terminal."""
    Console(markup=False, highlight=False, emoji=False, width=1000, soft_wrap=True).print(*things)


def describe_choice(route: str, config: Config) -> str:
    return f"{route} {flow_text(dict(config))}" if config else route


@contextmanager
def progress_bars() -> Iterator[Progress]:
    """Bars on a terminal. A log gets one line for each phase instead, as it ends."""
    console = Console(stderr=True)
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    kind = Progress if console.is_terminal else _LoggedProgress
    with kind(
        *columns, console=console, disable=not console.is_terminal, redirect_stdout=sys.stdout.isatty()
    ) as bars:
        yield bars


class _LoggedProgress(Progress):
    def track(self, sequence: Any, total: Any = None, *, description: str = "", **_: Any) -> Any:  # type: ignore[override]
        began, count = time.perf_counter(), 0
        for item in sequence:
            yield item
            count += 1
        print(f"{description}: {count} in {time.perf_counter() - began:.1f} s", file=sys.stderr, flush=True)


def check_writable(*paths: Path | None) -> None:
    """Called before long work, whose results must have somewhere to go."""
    for path in filter(None, paths):
        if path.is_dir():
            raise ValueError(f"{path} is a folder; name a file")
        if not path.parent.is_dir():
            raise ValueError(f"{path} cannot be written: there is no folder {path.parent}")


def save_json(path: Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=1).encode() + b"\n")


def with_each_m(problems: Sequence[Any], tokens: str | None) -> list[Any]:
    from fp4gemm.bench.shapes import checked_problem, sizes_of

    if tokens is None:
        return list(problems)
    if not all(m.strip().isdecimal() for m in tokens.split(",")):
        raise ValueError(f"--m is {tokens!r}; it must be whole numbers with commas between, such as 1,16,96")
    resized = (
        checked_problem(sizes_of(p) | {"m": int(m)}, p.precision) for p in problems for m in tokens.split(",")
    )
    return list(dict.fromkeys(resized))
