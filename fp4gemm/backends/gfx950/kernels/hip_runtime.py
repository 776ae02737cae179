"""Whether torch can compile a HIP kernel here, and a quick way to launch one."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from fp4gemm.backends.gfx950.kernels.hip_driver import driver_launcher


def why_hip_does_not_compile() -> str | None:
    """ROCm's torch wheels run without ROCm's own folder, but do not compile without it."""
    return _try_compiling(torch.cuda._compile_kernel)


@functools.cache
def _try_compiling(compiler: Callable[..., Any]) -> str | None:
    try:
        compiler('extern "C" __global__ void fp4gemm_probe() {}', "fp4gemm_probe")
    except Exception as error:  # torch looks for folders, libraries and setuptools, each with its own error
        return f"torch cannot compile a HIP kernel; is ROCM_PATH set? {type(error).__name__}: {error}"
    return None


def launcher_of(kernel: Any, device: torch.device) -> Callable[..., None]:
    """`launch(grid, block, arguments)`. The simulator's kernels launch themselves."""
    return driver_launcher(kernel, device.index) if device.type == "cuda" else kernel
