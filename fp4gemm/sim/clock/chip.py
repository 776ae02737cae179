"""What the clock knows of the chip: its published shape, and the constants fitted to published timings."""

import json
from pathlib import Path
from typing import NamedTuple

CYCLE_NS = 1 / 2.4
SIMDS = 4  # in a compute unit
SIMD_REGISTERS = 512  # for each lane, handed out in eights
SIMD_WAVES = 8
LINE_BYTES = 128
L1_BYTES = 32 << 10  # and so the most that a compute unit can have in flight
L2_BYTES = 4 << 20
HBM_PEAK_TBS = 8.0

FITTED_FILE = Path(__file__).with_name("fitted.json")


class Chip(NamedTuple):
    """Nanoseconds for one of each thing. The defaults, from data sheets where any exist, start the fit."""

    launch: float = 1500.0
    code_line: float = 20.0  # fetching a line of code for the first time
    lds_latency: float = 29.0
    barrier: float = 13.0
    l2_latency: float = 150.0
    fabric_latency: float = 100.0  # on top of that, to the Infinity Cache
    hbm_latency: float = 250.0  # and on top of that
    crowding_byte: float = 1 / 20000  # and on top of that, for each byte that the chip has asked of HBM
    stored_byte: float = 1 / 60  # out of one compute unit
    fabric_byte: float = 1 / 8000  # into any L2. This and the next two are shared by the whole chip
    hbm_read_byte: float = 1 / 7000
    hbm_written_byte: float = 1 / 5000
    throttle: float = 0.4  # lost to a lower frequency, in a nanosecond with every matrix core busy


class ClockError(NamedTuple):
    """The clock's relative error on published timings that it was not fitted to."""

    median: float
    p90: float

    def __str__(self) -> str:
        return f"the clock's error is {self.median:.0%} in the median and {self.p90:.0%} at p90"


_fitted = json.loads(FITTED_FILE.read_bytes())
MI355X = Chip(**_fitted["chip"])
CLOCK_ERRORS = {name: ClockError(*error) for name, error in _fitted["errors"].items()}
