"""Launching a kernel: checking and recording the launch, then estimating or executing it."""

import gc
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fp4gemm.sim.clock.estimate import estimate_launch
from fp4gemm.sim.clock.trace import trace_launch
from fp4gemm.sim.code_object import Kernel
from fp4gemm.sim.dispatch import Argument, Dispatch, Size
from fp4gemm.sim.errors import SimulationError
from fp4gemm.sim.report import Launch, Run
from fp4gemm.sim.resources import LDS_LIMIT, resources_of
from fp4gemm.sim.waves import LANES


def launch(
    run: Run, kernel: Kernel, grid: Size, block: Size, arguments: Sequence[Argument], dynamic_lds: int = 0
) -> None:
    """Record a launch in `run` and, as the run asks, estimate its time and execute it."""
    threads, most_threads = math.prod(block), kernel.metadata[".max_flat_workgroup_size"]
    if min(grid) < 1 or min(block) < 1 or threads > most_threads:
        raise SimulationError(
            f"kernel {kernel.name}: cannot launch a grid of {grid} with blocks of {block}; each size must "
            f"be positive, and a block at most {most_threads} threads"
        )
    resources = resources_of(kernel, math.prod(grid), -(-threads // LANES), dynamic_lds)
    if resources.lds_bytes > LDS_LIMIT:
        raise SimulationError(
            f"kernel {kernel.name} needs {resources.lds_bytes} bytes of LDS, and gfx950 has {LDS_LIMIT}"
        )
    record = Launch(kernel.name, grid, resources, kernel)
    run.launches.append(record)
    try:
        if run.clock:
            with _collector_paused():
                dispatch = Dispatch(kernel, record, block, arguments)
                if run.memo and not run.execute:
                    record.trace, record.estimate = run.memo.estimate(dispatch, arguments)
                else:
                    record.trace = trace_launch(dispatch, run.execute)
                    record.estimate = estimate_launch(record.trace)
        if run.execute:
            Dispatch(kernel, record, block, arguments).execute()
    except SimulationError as fault:
        run.faults.append(fault)
        raise


@contextmanager
def _collector_paused() -> Iterator[None]:
    """The replay makes millions of tuples and no cycles, and collecting them doubles its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
