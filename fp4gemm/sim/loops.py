"""Builds loops.c for this CPU, once in a process, and calls its functions."""

import ctypes
import functools
import shutil
import tempfile
from pathlib import Path

import numpy as np

from fp4gemm.sim.toolchain import find_tool, run_tool

_OPTIONS = "-O3", "-march=native", "-fno-strict-aliasing", "-shared", "-fPIC"


@functools.cache
def _library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "loops.so")
        run_tool(
            shutil.which("cc") or find_tool("clang"),
            *_OPTIONS,
            Path(__file__).with_suffix(".c"),
            "-o",
            library,
        )
        return ctypes.CDLL(str(library))


def call_loop(name: str, *arguments: np.ndarray | int | None) -> bool:
    """An array, which must be dense and of the function's type, goes as the address of its first item."""
    words = (each.ctypes.data if isinstance(each, np.ndarray) else each for each in arguments)
    return bool(getattr(_library(), name)(*map(ctypes.c_void_p, words)))


def dense(values: np.ndarray, dtype: type = np.int64) -> np.ndarray:
    return np.ascontiguousarray(values, dtype)
