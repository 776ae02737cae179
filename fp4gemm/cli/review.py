"""The table that `fp4gemm tune --model` ends with."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fp4gemm.cli.common import counted, show
from fp4gemm.problem import MoeProblem, Problem, chunk_tokens
from fp4gemm.routing.router import decide
from fp4gemm.routing.table.files import SHIPPED_TABLE, read_rows, shipped_rows
from fp4gemm.routing.table.format import label, sizes_of
from fp4gemm.routing.table.row import Row
from fp4gemm.target import Target
from fp4gemm.tools.bench.report import figure, geomean, plain_table

Layers = Mapping[Problem, Sequence[str]]


def describe_layer(problem: Problem) -> str:
    return f"M{label(problem).removeprefix(str(problem.m))} {problem.precision}"


def show_review(layers: Layers, records: list[dict[str, Any]], unit: str) -> None:
    """For each layer and M: what ran before, and what runs now."""
    columns = "layer", "shape", "M", "before", f"{unit} before", "now", f"{unit} now", "speed-up"
    table, gains = plain_table("", *columns, left=("shape", "before", "now")), []
    for shape, problem in {describe_layer(problem): problem for problem in layers}.items():
        names = dict.fromkeys(name for p in layers if describe_layer(p) == shape for name in layers[p])
        key = {name: size for name, size in sizes_of(problem).items() if name != "m"}
        key_of_record = {"op": problem.op, "precision": problem.precision, **key}.items()
        own = sorted((r for r in records if key_of_record <= r.items() and r["chosen"]), key=lambda r: r["m"])
        for place, record in enumerate(own):
            before, now = record["before"], record["chosen"]
            gains.append(before["us"] and now["us"] and before["us"] / now["us"])
            heading = ("", "") if place else (", ".join(names), shape)
            sides = before["route"], figure(before["us"]), now["route"], figure(now["us"])
            table.add_row(*heading, str(record["m"]), *sides, figure(gains[-1], "x"))
    table.add_row("geomean", *[""] * 6, figure(geomean(gains), "x"))
    show(table)


def show_coverage(layers: Layers, table: Path, target: Target, most_tokens: int) -> None:
    """Reads the table back with all its checks, and asks the router about every call."""
    own = read_rows(table) if table.exists() else []
    rows = own if table.resolve() == SHIPPED_TABLE.resolve() else [*own, *shipped_rows()]
    show(f"{table}: {counted(len(own), 'row')}, no faults")
    gaps = {
        describe_layer(p): gap for p in layers if (gap := _left_to_the_rule(p, rows, target, most_tokens))
    }
    for shape, gap in gaps.items():
        show(f"  {shape} is left to the rule at M = {', '.join(gap)}")
    if not gaps:
        show(f"Every call of this model on up to {most_tokens} tokens has a row.")


def _left_to_the_rule(layer: Problem, rows: list[Row], target: Target, most_tokens: int) -> list[str]:
    last = min(most_tokens, chunk_tokens(layer.top_k)) if isinstance(layer, MoeProblem) else most_tokens
    rows = [row for row in rows if row.matches(replace(layer, m=row.sizes["m"][0]), target.arch)]
    edges = {edge for row in rows for edge in (row.sizes["m"][0], row.sizes["m"][1] + 1)}
    starts = sorted(edge for edge in edges | {1} if edge <= last)
    return [
        f"{start}..{stop - 1}" if stop > start + 1 else str(start)
        for start, stop in zip(starts, [*starts[1:], last + 1], strict=True)
        if decide(replace(layer, m=start), target, rows).row is None
    ]
