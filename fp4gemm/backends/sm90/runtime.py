"""Compiles the CUDA sources with NVRTC, keeps the binaries on disk, and launches them."""

import functools
import hashlib
import os
import threading
from array import array
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver, nvrtc

from fp4gemm.files import write_atomically

SOURCES = Path(__file__).parent / "cuda"
_OPTIONS = [b"--gpu-architecture=sm_90a", b"--std=c++17", b"--device-as-default-execution-space"]
_thread = threading.local()


@dataclass(frozen=True)
class KernelSpec:
    """`cuda/{name}.cu` compiled with the constants in `config`, and how it is launched."""

    name: str
    config: str
    threads: int
    shared_bytes: int = 0
    # It may start before the previous kernel ends, and waits for that kernel's results itself.
    starts_early: bool = False
    # Ask for the most shared memory, so that a GEMM's blocks can start on an SM beside this kernel's.
    shares_sm: bool = False
    # Its blocks wait for one another, so they must all run at once.
    cooperative: bool = False


def config_header(constants: Mapping[str, int | float | torch.dtype | None], cluster: int = 1) -> str:
    """The `config.h` that every source includes."""
    types = {
        None: "none",
        torch.float8_e5m2: "e5m2",
        torch.bfloat16: "bf16",
        torch.float16: "fp16",
        torch.float32: "fp32",
        torch.int32: "int32",
        torch.int64: "int64",
    }
    attribute = f"__cluster_dims__({cluster})" if cluster > 1 else ""
    lines = ["#pragma once", '#include "numbers.cuh"', f"#define CLUSTER {attribute}"]
    for name, value in constants.items():
        if isinstance(value, int | float):
            lines.append(f"constexpr {type(value).__name__} {name} = {str(value).lower()};")
        else:
            lines.append(f"constexpr Type {name} = Type::{types[value]};")
    return "\n".join(lines)


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        raise RuntimeError(f"a CUDA call failed with {status.name}")
    return values[0] if len(values) == 1 else values


@functools.cache
def _headers() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in sorted(SOURCES.glob("*.cuh"))}


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fp4gemm"
    return Path(os.environ.get("FP4GEMM_CACHE") or default)


@functools.cache
def compile_cubin(name: str, config: str) -> bytes:
    """The machine code of one kernel. This needs no GPU."""
    source, headers = (SOURCES / f"{name}.cu").read_bytes(), {**_headers(), "config.h": config.encode()}
    inputs = (source, headers, _OPTIONS, _checked(nvrtc.nvrtcVersion()))
    path = cache_folder() / f"{name}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]}.cubin"
    if path.exists():
        return path.read_bytes()
    cubin = _run_nvrtc(name, source, headers)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, cubin)
    except OSError as error:
        raise OSError(
            f"cannot keep kernels in {path.parent}: {error}; set FP4GEMM_CACHE to a writable folder"
        ) from None
    return cubin


def _run_nvrtc(name: str, source: bytes, headers: dict[str, bytes]) -> bytes:
    names = [header.encode() for header in headers]
    program = _checked(
        nvrtc.nvrtcCreateProgram(source, f"{name}.cu".encode(), len(names), [*headers.values()], names)
    )
    try:
        if nvrtc.nvrtcCompileProgram(program, len(_OPTIONS), _OPTIONS)[0]:
            log = bytes(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            _checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise RuntimeError(f"{name}.cu does not compile:\n{log.decode()}\n{headers['config.h'].decode()}")
        cubin = bytes(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _bind_context(device: int) -> None:
    """torch binds a context to a thread only when it first needs one there."""
    if not int(_checked(driver.cuCtxGetCurrent())):
        _checked(driver.cuCtxSetCurrent(_checked(driver.cuDevicePrimaryCtxRetain(device))))
    _thread.bound = True


@functools.cache
def _load_function(spec: KernelSpec, device: int) -> Any:
    _bind_context(device)
    module = _checked(driver.cuModuleLoadData(compile_cubin(spec.name, spec.config)))
    function = _checked(driver.cuModuleGetFunction(module, spec.name.encode()))
    attribute = driver.CUfunction_attribute
    _checked(
        driver.cuFuncSetAttribute(
            function, attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, spec.shared_bytes
        )
    )
    if spec.shares_sm:
        _checked(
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
        if not hasattr(_thread, "bound"):
            _bind_context(self._device)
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
        attributes, names = [], driver.CUlaunchAttributeID
        if self._spec.starts_early:
            overlap = driver.CUlaunchAttribute()
            overlap.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            attributes.append(overlap)
        if self._spec.cooperative:
            together = driver.CUlaunchAttribute()
            together.id = names.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
            together.value.cooperative = 1
            attributes.append(together)
        config.attrs, config.numAttrs = attributes, len(attributes)
        return config
