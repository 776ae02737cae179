"""Draws a timeline of `fp4gemm profile` for the docs: `python -m scripts.draw_timeline TIMELINE PICTURE`."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.patches import Patch

COLOURS = {"work": "#2b8a3e", "wait for global memory": "#c92a2a", "wait for a scalar load": "#f59f00"}
OTHER_WAITS, LAUNCH = "#1971c2", "#ced4da"


def draw(timeline: str, picture: str) -> None:
    events = json.loads(Path(timeline).read_bytes())["traceEvents"]
    titles = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    figure, rows = plt.subplots(
        len(titles), figsize=(10, 1.7 * len(titles)), sharex=True, layout="constrained"
    )
    for axes, (process, title) in zip(rows, titles.items(), strict=True):
        own = [event for event in events if event["pid"] == process]
        for event in (event for event in own if event["ph"] == "X" and event["tid"] <= 2):
            colour = LAUNCH if event["tid"] == 1 else COLOURS.get(event["name"].split(" at ")[0], OTHER_WAITS)
            axes.broken_barh(
                [(event["ts"], event["dur"])], (3.1 - event["tid"], 0.8), color=colour, linewidth=0
            )
        counts = [(event["ts"], event["args"]["in flight"]) for event in own if event["ph"] == "C"]
        most = max(count for _, count in counts)
        axes.fill_between(
            [us for us, _ in counts], [0.9 * count / most for _, count in counts], step="post", color="grey"
        )
        axes.set_yticks([2.5, 1.5, 0.5], ["launch", "one workgroup", f"accesses, up to {most}"])
        axes.set_title(title, loc="left", fontsize=10)
    rows[-1].set_xlabel("estimated µs")
    legend = [
        Patch(color=colour, label=name) for name, colour in {**COLOURS, "other waits": OTHER_WAITS}.items()
    ]
    figure.legend(handles=legend, loc="outside lower center", ncols=len(legend), frameon=False)
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    draw(*sys.argv[1:])
