"""Launches a kernel that torch compiled. torch's own launch opens the GPU's library anew every time."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch


def driver_launcher(kernel: Any, index: int) -> Callable[..., None]:
    launch_kernel = torch.cuda._utils._get_gpu_runtime_library().cuLaunchKernel

    def launch(grid: tuple[int, ...], block: tuple[int, ...], arguments: list[Any]) -> None:
        # An int is read from the low half of its word.
        count = len(arguments)
        words = (ctypes.c_uint64 * count)(*[a if type(a) is int else a.data_ptr() for a in arguments])
        first = ctypes.addressof(words)
        pointers = (ctypes.c_void_p * count)(*range(first, first + 8 * count, 8))
        stream = ctypes.c_void_p(torch._C._cuda_getCurrentRawStream(index))
        torch.cuda._utils._check_cuda(launch_kernel(kernel.func, *grid, *block, 0, stream, pointers, None))

    return launch
