"""Compiles the CUDA sources with NVRTC. This needs no GPU."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import nvrtc

from fp4gemm.backends.sm90.cache import cached_binary

SOURCES = Path(__file__).parent / "cuda"
_OPTIONS = [
    b"--gpu-architecture=sm_90a",
    b"--std=c++17",
    b"--device-as-default-execution-space",
    b"--minimal",  # leaves out built-in headers that no kernel uses, so there is less to parse
]


def config_header(constants: Mapping[str, int | float | torch.dtype | None], cluster: int = 1) -> str:
    """The `config.h` that every source includes."""
    types = {
        None: "none",
        torch.float8_e5m2: "e5m2",
        torch.float8_e4m3fn: "e4m3",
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
            lines.append(f"#define {name}_IS_{types[value]}")
    return "\n".join(lines)


def checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        raise RuntimeError(f"a CUDA call failed with {status.name}")
    return values[0] if len(values) == 1 else values


@functools.cache
def _headers() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in sorted(SOURCES.glob("*.cuh"))}


@functools.cache
def compile_cubin(name: str, config: str) -> bytes:
    """The machine code of `cuda/{name}.cu`, whose kernel is `fp4gemm_{name}`."""
    source, headers = (SOURCES / f"{name}.cu").read_bytes(), {**_headers(), "config.h": config.encode()}
    inputs = (source, headers, _OPTIONS, checked(nvrtc.nvrtcVersion()))
    return cached_binary(name, repr(inputs).encode(), lambda: _run_nvrtc(name, source, headers))


def _run_nvrtc(name: str, source: bytes, headers: dict[str, bytes]) -> bytes:
    names = [header.encode() for header in headers]
    program = checked(
        nvrtc.nvrtcCreateProgram(source, f"{name}.cu".encode(), len(names), [*headers.values()], names)
    )
    try:
        if nvrtc.nvrtcCompileProgram(program, len(_OPTIONS), _OPTIONS)[0]:
            log = bytes(checked(nvrtc.nvrtcGetProgramLogSize(program)))
            checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise RuntimeError(f"{name}.cu does not compile:\n{log.decode()}\n{headers['config.h'].decode()}")
        cubin = bytes(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)
