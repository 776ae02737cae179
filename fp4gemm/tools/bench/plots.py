"""Draws a benchmark's results: bars for a suite, and time against M for a sweep."""

import importlib.util
import itertools
import math
from pathlib import Path
from typing import Any

from fp4gemm.tools.bench.comparison import FLOOR, OURS
from fp4gemm.tools.bench.report import Record, contenders_in, geomean, groups, shape_of

_FORMATS = (".png", ".svg", ".pdf")
_OUR_COLOURS = {"a4w4": "#d55e00", "a8w4": "#cc79a7", "a16w4": "#e69f00", FLOOR: "#222222"}
_PEER_COLOURS = ("#999999", "#56b4e9", "#0072b2")
_SHORTEST_SWEEP = 4


def check_plot_file(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"the plot's file is {path}; its name must end in {', '.join(_FORMATS)}")
    if not importlib.util.find_spec("matplotlib"):
        raise ImportError("a plot needs matplotlib: pip install 'fp4gemm[bench]'")


def save_plot(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    panels = [panel for title, records in groups(results).items() for panel in _panels(title, records)]
    columns = min(len(panels), 2 if len(panels) == 4 else 3)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(max(5.2 * columns, 7.5), 3.9 * rows + 0.7), layout="constrained")
    # A rotation changes a time by less than a log axis shows.
    drawn = [name for name in results["contenders"] if name in _OUR_COLOURS or name not in OURS]
    results = results | {"contenders": drawn}
    peers = [name for name in drawn if name not in _OUR_COLOURS]
    colours = _OUR_COLOURS | dict(zip(peers, itertools.cycle(_PEER_COLOURS)))
    legend: dict[str, Any] = {}
    for index, (draw, title, records) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, index)
        draw(axes, records, {name: colours[name] for name in contenders_in(results, records)})
        axes.set_title(title, loc="left", parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
        legend |= {name: handle for handle, name in zip(*axes.get_legend_handles_labels(), strict=True)}
    names = [name for name in results["contenders"] if name in legend]
    labels = [f"fp4gemm {name}" if name in OURS else name for name in names]
    figure.legend([legend[n] for n in names], labels, loc="outside lower center", ncols=7, frameon=False)
    figure.suptitle(f"{results['gpu']}, cold cache. Lower is faster.", parse_math=False)
    figure.savefig(path, dpi=130)


def _panels(title: str, records: list[Record]) -> list[tuple[Any, str, list[Record]]]:
    by_weight: dict[str, list[Record]] = {}
    for record in records:
        by_weight.setdefault(shape_of(record | {"m": "M"}), []).append(record)
    if min(map(len, by_weight.values())) < _SHORTEST_SWEEP:
        return [(_draw_bars, title, records)]
    return [(_draw_sweep, f"{title}: {shape}", sweep) for shape, sweep in by_weight.items()]


def _draw_sweep(axes: Any, records: list[Record], colours: dict[str, str]) -> None:
    records = sorted(records, key=lambda record: record["m"])
    for name, colour in colours.items():
        style = {"linestyle": ":"} if name == FLOOR else {"marker": "o", "markersize": 3}
        times = [record["us"].get(name, math.nan) for record in records]
        ours = name in OURS
        axes.plot(
            [r["m"] for r in records], times, color=colour, label=name, lw=1 + ours, zorder=2 + ours, **style
        )
    axes.set(xscale="log", yscale="log", xlabel="M", ylabel="µs")
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(lambda us, _: f"{us:g}" if f"{us:e}"[0] in "25" else "")
    axes.grid(alpha=0.25)


def _draw_bars(axes: Any, records: list[Record], colours: dict[str, str]) -> None:
    """A suite's times differ a hundredfold, so each shape's bars are scaled to its first contender's."""
    times = [[record["us"].get(name) for name in colours] for record in records]
    times.append([geomean(column) for column in zip(*times, strict=True)])
    units = [next(filter(None, row), math.nan) for row in times]
    width = 0.84 / max(len(colours), 1)
    for index, (name, colour) in enumerate(colours.items()):
        places = [shape + (index - (len(colours) - 1) / 2) * width for shape in range(len(times))]
        heights = [(row[index] or math.nan) / unit for row, unit in zip(times, units, strict=True)]
        style = {"fill": False, "edgecolor": colour, "linewidth": 0.7} if name == FLOOR else {"color": colour}
        bars = axes.bar(places, heights, width, label=name, **style)
        figures = [f"{row[index]:.{int(row[index] < 100)}f}" if row[index] else "" for row in times]
        axes.bar_label(bars, figures, rotation=90, fontsize=6, padding=2)
    axes.set_xticks(
        range(len(times)), [*map(shape_of, records), "geomean"], rotation=30, ha="right", fontsize=8
    )
    axes.set_ylabel("time relative to the first bar (labels in µs)", fontsize=9)
    axes.margins(y=0.12)
