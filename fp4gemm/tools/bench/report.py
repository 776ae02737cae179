"""A benchmark's results as JSON and as tables."""

import json
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from fp4gemm.routing.table.format import SIZE_NAMES
from fp4gemm.tools.bench.comparison import FLOOR, OURS
from fp4gemm.tools.bench.peers import LIKE_FOR_LIKE
from fp4gemm.tools.harness.hard_values import HARD_VALUES

RESULTS_VERSION = 1
_BEST_PEER = "best peer"
Record = dict[str, Any]


def load_results(path: Path) -> dict[str, Any]:
    try:
        results = json.loads(path.read_bytes())
        if (results["kind"], results["version"]) != ("bench", RESULTS_VERSION):
            raise ValueError(f"it is version {results['version']} of {results['kind']}'s")
        if missing := {"gpu", "versions", "repeats", "processes", "contenders", "missing"} - results.keys():
            raise KeyError(min(missing))
        list(time_tables(results))
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{path} is not a file that `fp4gemm bench --json` wrote ({error!r})") from None
    return results


def shape_of(record: Record) -> str:
    return "x".join(str(record[name]) for name in SIZE_NAMES[record["op"]])


def groups(results: dict[str, Any]) -> dict[str, list[Record]]:
    """Each suite's records, a skewed load's apart."""
    grouped: dict[str, list[Record]] = {}
    for record in results["results"]:
        grouped.setdefault(record["suite"] + ", skewed" * (record["load"] == "skewed"), []).append(record)
    return grouped


def contenders_in(results: dict[str, Any], records: Sequence[Record]) -> list[str]:
    tried = {name for record in records for name in (*record["us"], *record["failures"])}
    return [name for name in results["contenders"] if name in tried]


def rival(name: str) -> str:
    """What one of ours is measured against."""
    precision = OURS[name]["precision"]
    return precision if name != precision else LIKE_FOR_LIKE.get(precision, _BEST_PEER)


def rival_us(record: Record, name: str) -> float | None:
    if rival(name) != _BEST_PEER:
        return record["us"].get(rival(name))
    return min((us for peer, us in record["us"].items() if peer not in (*OURS, FLOOR)), default=None)


def speedup(record: Record, name: str) -> float | None:
    ours, theirs = record["us"].get(name), rival_us(record, name)
    return theirs / ours if ours and theirs else None


def geomean(values: Sequence[Any]) -> float | None:
    """None if a value is missing: a mean of fewer shapes would not compare with the others."""
    return statistics.geometric_mean(values) if values and all(values) else None


def summarise(results: dict[str, Any]) -> dict[str, Any]:
    summary = {}
    for title, records in groups(results).items():
        names = contenders_in(results, records)
        summary[title] = {
            "us": {name: geomean([record["us"].get(name) for record in records]) for name in names},
            "speedup": {p: geomean([speedup(record, p) for record in records]) for p in names if p in OURS},
        }
    return summary


def plain_table(title: str, *columns: str, left: Sequence[str] = ()) -> Table:
    """Printed in Markdown, so that it can be pasted."""
    table = Table(title=title, title_justify="left", box=box.MARKDOWN)
    for column in columns:
        table.add_column(column, justify="left" if column in (columns[0], *left) else "right")
    return table


def figure(value: float | None, unit: str = "") -> str:
    return "-" if value is None else f"{value:.{2 if unit or value < 100 else 1}f}{unit}"


def time_tables(results: dict[str, Any]) -> Iterator[Table]:
    summary = summarise(results)
    for title, records in groups(results).items():
        means, speedups = summary[title]["us"], summary[title]["speedup"]
        ratios = [f"{name} vs {rival(name)}" for name in speedups]
        table = plain_table(f"{title} (us)", "shape", *means, *ratios, "route", left=["route"])
        for record in records:
            times = [
                "failed" if name in record["failures"] else figure(record["us"].get(name)) for name in means
            ]
            routes = " / ".join(dict.fromkeys(f"{r['route']} ({r['by']})" for r in record["routes"].values()))
            table.add_row(
                shape_of(record), *times, *(figure(speedup(record, p), "x") for p in speedups), routes
            )
        table.add_row("geomean", *map(figure, means.values()), *(figure(r, "x") for r in speedups.values()))
        yield table


def hard_value_tables(results: dict[str, Any]) -> Iterator[Table]:
    for title, records in groups(results).items():
        table = plain_table(f"{title}, time on hard values over time on normal ones", "shape", *HARD_VALUES)
        for record in records:
            for precision, ratios in record.get("hard_values", {}).items():
                table.add_row(
                    f"{shape_of(record)} {precision}",
                    *(figure(ratios.get(name), "x") for name in HARD_VALUES),
                )
        if table.row_count:
            yield table


def stage_tables(results: dict[str, Any]) -> Iterator[Table]:
    for title, records in groups(results).items():
        table = plain_table(f"{title}, launches (us)", "shape", "kernel", "start", "length", left=["kernel"])
        for record in records:
            for precision, launches in record["stages"].items():
                for index, launch in enumerate(launches):
                    shape = "" if index else f"{shape_of(record)} {precision}"
                    table.add_row(
                        shape, launch["kernel"][:70], figure(launch["start_us"]), figure(launch["us"])
                    )
        if table.row_count:
            yield table


def estimate_tables(results: dict[str, Any]) -> Iterator[Table | str]:
    """On gfx950: how the simulator's clock fares against this machine."""
    for title, records in groups(results).items():
        table = plain_table(f"{title}, estimates (us)", "shape", "measured", "estimate", "difference")
        remarks = []
        for record in records:
            for name, estimate in record.get("estimates", {}).items():
                measured, us = record["us"].get(name), estimate.get("us")
                difference = f"{us / measured - 1:+.0%}" if us and measured else "-"
                table.add_row(f"{shape_of(record)} {name}", figure(measured), figure(us), difference)
                found = f"An estimate leaves out the timer's overhead, and {estimate.get('error')}."
                remarks.append(found if us else f"There is no estimate where {estimate['why_none']}")
        if table.row_count:
            yield table
            yield from dict.fromkeys(remarks)


def notes(results: dict[str, Any]) -> Iterator[str]:
    if results.get("cut_short"):
        yield "This run was cut short: a shape may have no time, or one from fewer processes."
    yield from (f"{name} is missing: {reason}" for name, reason in results["missing"].items())
    for record in results["results"]:
        for name, failure in record["failures"].items():
            yield f"{name} failed on {shape_of(record)}: {failure}"
