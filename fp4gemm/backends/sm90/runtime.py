"""Loads and launches the compiled kernels."""

import functools
import threading
from array import array
from dataclasses import dataclass
from typing import Any

import torch
from cuda.bindings import driver

from fp4gemm.backends.sm90.compiler import checked, compile_cubin

_thread = threading.local()


@dataclass(frozen=True)
class KernelSpec:
    """`cuda/{name}.cu` compiled with the constants in `config`, and how it is launched."""

    name: str
    config: str
    threads: int
    shared_bytes: int = 0
    # Ask for the most shared memory, so that a GEMM's blocks can start on an SM beside this kernel's.
    shares_sm: bool = False
    # A programmatic dependent launch: it may start before the kernel ahead ends, and must call `pdl_wait`.
    starts_early: bool = True


def bind_context(device: int) -> None:
    """torch binds a context to a thread only when it first needs one there."""
    if hasattr(_thread, "bound"):
        return
    if not int(checked(driver.cuCtxGetCurrent())):
        checked(driver.cuCtxSetCurrent(checked(driver.cuDevicePrimaryCtxRetain(device))))
    _thread.bound = True


@functools.cache
def _load_function(spec: KernelSpec, device: int) -> Any:
    bind_context(device)
    module = checked(driver.cuModuleLoadData(compile_cubin(spec.name, spec.config)))
    function = checked(driver.cuModuleGetFunction(module, f"fp4gemm_{spec.name}".encode()))
    attribute = driver.CUfunction_attribute
    checked(
        driver.cuFuncSetAttribute(
            function, attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, spec.shared_bytes
        )
    )
    if spec.shares_sm:
        checked(
            driver.cuFuncSetAttribute(
                function, attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100
            )
        )
    return function


class Launch:
    """A kernel on the current device, with its grid. Call it with the 64-bit words of its `Arguments`."""

    def __init__(self, spec: KernelSpec, blocks: int) -> None:
        self._spec, self._blocks, self._device = spec, blocks, torch.cuda.current_device()
        self._function = _load_function(spec, self._device)
        self._configs: dict[int, Any] = {}

    def __call__(self, *words: int) -> None:
        bind_context(self._device)
        stream = torch._C._cuda_getCurrentRawStream(self._device)
        config = self._configs.get(stream) or self._configs.setdefault(stream, self._config_for(stream))
        # The driver takes a list of pointers to arguments. Ours has one entry, which points just past itself.
        buffer = array("Q", (0, *words))
        address = buffer.buffer_info()[0]
        buffer[0] = address + 8
        (status,) = driver.cuLaunchKernelEx(config, self._function, address, 0)
        if status:
            raise RuntimeError(f"launching {self._spec.name} failed with {status.name}")

    def _config_for(self, stream: int) -> Any:
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = self._blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = self._spec.threads, 1, 1
        config.sharedMemBytes, config.hStream = self._spec.shared_bytes, driver.CUstream(stream)
        attribute = driver.CUlaunchAttribute()
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = int(self._spec.starts_early)
        config.attrs, config.numAttrs = [attribute], 1
        return config
