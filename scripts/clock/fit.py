"""Fitting the chip's constants to timings.

A replay is slow, but its critical path is a sum of constants, and a launch takes as long as its longest path.
So a few replays collect each launch's paths, and the fit runs on those.
"""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import least_squares

from fp4gemm.sim.clock.chip import Chip
from fp4gemm.sim.clock.estimate import critical_path, mfma_ns, throttled
from fp4gemm.sim.clock.records import Trace

_ROUNDS = 3
_OUTLIER = 0.05  # errors past this count linearly: some published times are of a slower chip, or a bad day
_PULL = 0.4  # towards the starting values, which decides the constants that the timings say little about


class Fit:
    def __init__(self, traces: Sequence[Trace], measured_us: Sequence[float]) -> None:
        self.traces, self.measured_us = traces, np.array(measured_us)
        self.mfma_ns = np.array([mfma_ns(trace) for trace in traces])
        # Each is [launches, constants + 1]: how often each constant is paid, and the time spent in cycles.
        self.paths: list[np.ndarray] = []

    def collect_paths(self, chip: Chip) -> None:
        counts = np.zeros((len(self.traces), len(chip) + 1))
        columns = [*Chip._fields, None]
        for row, trace in zip(counts, self.traces, strict=True):
            for (_, constant), ns in critical_path(trace, chip).items():
                row[columns.index(constant)] += ns
        self.paths.append(counts / [*chip, 1])

    def to_all(self) -> Chip:
        chip = Chip()
        for _ in range(_ROUNDS):
            self.collect_paths(chip)
            chip = self.to(np.ones(len(self.traces), bool))
        return chip

    def to(self, rows: np.ndarray) -> Chip:
        """The constants for the chosen rows' times alone, from the paths collected so far."""
        paths, mfma = np.array(self.paths)[:, rows], self.mfma_ns[rows]

        def residuals(logs: np.ndarray) -> np.ndarray:
            chip = Chip(*np.exp(logs) * Chip())
            ns = (paths @ [*chip, 1]).max(0)
            ns += chip.throttle * throttled(mfma, ns)
            errors = np.log(ns / 1e3 / self.measured_us[rows])
            return np.r_[errors / (1 + (errors / _OUTLIER) ** 2) ** 0.25, _PULL * logs]

        return Chip(*(np.exp(least_squares(residuals, np.zeros(len(Chip._fields))).x) * Chip()).tolist())
