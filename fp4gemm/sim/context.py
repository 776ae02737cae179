"""The `gfx950()` block, which puts the stand-ins in place and takes them away again."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from fp4gemm.sim.report import Run
from fp4gemm.sim.standins.aiter_launcher import simulated_aiter
from fp4gemm.sim.standins.hip_compiler import simulated_hip
from fp4gemm.sim.standins.triton_driver import simulated_triton

AITER_KERNELS_VARIABLE = "FP4GEMM_AITER_KERNELS"


@contextmanager
def gfx950(
    *, execute: bool = True, clock: bool = False, aiter: str | os.PathLike[str] | Literal[False] | None = None
) -> Iterator[Run]:
    """Make the CPU a gfx950: kernels launched on CPU tensors are compiled for it and executed here.

    With `execute=False` launches are compiled and recorded, and no tensor is touched. `aiter` is the folder
    that `fetch_aiter_kernels` filled, by default $FP4GEMM_AITER_KERNELS. With no folder, or with False,
    `import aiter` fails inside the block.

    With `clock=True` each launch's time is estimated too. That reads and writes the small integer tensors,
    such as a routing and its sorted tables, even with `execute=False`. See docs/estimates.md.
    """
    if aiter is None:
        aiter = os.environ.get(AITER_KERNELS_VARIABLE) or False
    run = Run(execute, clock=clock)
    with (
        simulated_triton(run),
        simulated_hip(run),
        simulated_aiter(run, None if aiter is False else Path(aiter)),
    ):
        yield run
