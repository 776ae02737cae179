"""Estimates beside published measurements: their error, and a plot of one against the other."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fp4gemm.sim.clock.chip import ClockError
from scripts.clock.published import Timing


class Score(NamedTuple):
    label: str
    measured: np.ndarray
    estimated: np.ndarray

    @classmethod
    def of(cls, label: str, timings: Sequence[Timing], estimated: Sequence[float]) -> "Score":
        return cls(label, np.array([timing.us for timing in timings]), np.array(estimated))

    @property
    def error(self) -> ClockError:
        return ClockError(*np.quantile(np.abs(self.estimated / self.measured - 1), [0.5, 0.9]).tolist())

    def only(self, rows: np.ndarray, label: str) -> "Score":
        return Score(label, self.measured[rows], self.estimated[rows])

    def __str__(self) -> str:
        (median, p90), bias = self.error, np.median(self.estimated / self.measured - 1)
        figures = f"median {median:5.1%}  p90 {p90:5.1%}  bias {bias:+5.1%}"
        return f"{self.label:28}{len(self.measured):5} times  {figures}"


def plot_scores(scores: Sequence[Score], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4 * len(scores), 4.2), layout="constrained")
    for axes, score in zip(figure.subplots(1, len(scores), squeeze=False)[0], scores, strict=True):
        ends = np.array([score.measured.min() / 1.4, score.measured.max() * 1.4])
        axes.fill_between(ends, ends * 0.8, ends * 1.2, color="0.9", label="within 20%")
        axes.loglog(score.measured, score.estimated, ".", markersize=3 if len(score.measured) > 100 else 7)
        title = f"{score.label}\nerror: median {score.error.median:.1%}, p90 {score.error.p90:.1%}"
        axes.set(title=title, xlabel="published measurement, µs", ylabel="estimate, µs", xlim=ends, ylim=ends)
        steps = (1,) if ends[1] > 1000 else (1, 2, 5)
        ticks = [
            tick for power in range(5) for step in steps if ends[0] < (tick := step * 10**power) < ends[1]
        ]
        for axis in axes.xaxis, axes.yaxis:
            axis.set_ticks(ticks, map(str, ticks))
            axis.set_ticks([], minor=True)
        axes.legend(loc="upper left", frameon=False)
    figure.savefig(path, dpi=110)
