"""`torch.cuda._compile_kernel`, with clang in place of hiprtc."""

import ctypes
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch

from fp4gemm.sim.code_object import Kernel, load_kernels
from fp4gemm.sim.dispatch import Argument, Size
from fp4gemm.sim.errors import SimulationError
from fp4gemm.sim.launch import launch
from fp4gemm.sim.report import Run
from fp4gemm.sim.toolchain import compile_hip, find_tool, run_tool, saved

_POINTER = "fp4gemm_named_kernel"
_runs: list[Run] = []  # of the open blocks, innermost last: callers keep kernels from one block to the next


@contextmanager
def simulated_hip(run: Run) -> Iterator[None]:
    _runs.append(run)
    try:
        with mock.patch.object(torch.cuda, "_compile_kernel", compile_kernel):
            yield
    finally:
        _runs.pop()


class HipKernel:
    """Called as torch's compiled kernels are: an int goes as 32 bits and a float as a double."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    def set_shared_memory_config(self, shared_mem_bytes: int) -> None:
        """gfx950 gives a launch any LDS that it has, unasked."""

    def __call__(
        self,
        grid: Size = (1, 1, 1),
        block: Size = (1, 1, 1),
        args: list[Any] | None = None,
        shared_mem: int = 0,
        stream: Any = None,
    ) -> None:
        name, parameters, values = self.kernel.name, self.kernel.parameters, args or []
        if not _runs:
            raise SimulationError(f"kernel {name} was compiled for the simulator; launch it in gfx950()")
        if len(values) != len(parameters):
            raise TypeError(f"kernel {name} takes {len(parameters)} arguments, not {len(values)}")
        arguments = []
        for position, (value, parameter) in enumerate(zip(values, parameters, strict=True)):
            encoded = _encode(value)
            size = len(encoded) if isinstance(encoded, bytes) else 8
            if size != parameter[".size"]:
                raise TypeError(
                    f"argument {position} of kernel {name} is {parameter['.size']} bytes wide, "
                    f"but torch passes a {type(value).__name__} as {size}"
                )
            arguments.append(Argument(str(position), parameter[".offset"], encoded))
        sizes = (grid[0], grid[1], grid[2]), (block[0], block[1], block[2])
        launch(_runs[-1], self.kernel, *sizes, arguments, shared_mem)


def compile_kernel(
    kernel_source: str,
    kernel_name: str,
    compute_capability: str | None = None,
    cuda_include_dirs: list[str] | None = None,
    nvcc_options: list[str] | None = None,
) -> HipKernel:
    if compute_capability is not None and not compute_capability.startswith("gfx950"):
        raise ValueError(f"the simulator compiles for gfx950, not {compute_capability}")
    options = (*(f"-I{folder}" for folder in cuda_include_dirs or []), *(nvcc_options or []))
    kernels = load_kernels(compile_hip(kernel_source, options))
    kernel = kernels.get(kernel_name) or _kernel_by_expression(kernel_source, kernel_name, options)
    kernel.hip_source = kernel_source
    return HipKernel(kernel)


def _kernel_by_expression(source: str, name: str, options: tuple[str, ...]) -> Kernel:
    """hiprtc also takes a C++ name, such as a template instance's. A pointer to the kernel finds it."""
    try:
        code_object = compile_hip(
            f'{source}\nextern "C" __device__ auto* const {_POINTER} = &{name};', options
        )
    except RuntimeError as error:
        raise ValueError(f"the source has no kernel {name}: {error}") from None
    with saved(code_object) as path:
        tables = run_tool(find_tool("llvm-readelf"), "--dyn-syms", "--relocations", path)
    (address,) = re.findall(rf"([0-9a-f]{{16}}) .* OBJECT .* {_POINTER}$", tables, re.MULTILINE)
    (target,) = re.findall(rf"^{address} .* ([0-9a-f]+)$", tables, re.MULTILINE)
    return next(
        each for each in load_kernels(code_object).values() if each.descriptor.entry == int(target, 16)
    )


def _encode(value: Any) -> torch.Tensor | bytes:
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(value, int):
        return bytes(ctypes.c_int(value))
    if isinstance(value, float):
        return bytes(ctypes.c_double(value))
    raise TypeError(f"a kernel argument is a tensor, an int or a float, not {type(value).__name__}")
