"""Launching a FlyDSL function, such as aiter's MoE stages, with no ROCm.

FlyDSL compiles to an MLIR module that holds the code object and a few lines of host code.
"""

import operator
import os
import re
import struct
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from fp4gemm.sim.code_object import load_kernels
from fp4gemm.sim.dispatch import Argument
from fp4gemm.sim.errors import MissingTool
from fp4gemm.sim.launch import launch
from fp4gemm.sim.report import Run
from fp4gemm.sim.toolchain import find_tool

_VALUE = re.compile(r"%\w+")
_ARITHMETIC: dict[str, Any] = {
    **dict.fromkeys(("sext", "zext", "trunc"), int),
    **dict.fromkeys(("udiv", "sdiv"), operator.floordiv),
    **{name: getattr(operator, name) for name in ("add", "sub", "mul")},
}


@contextmanager
def compile_only() -> Iterator[None]:
    """FlyDSL looks for the linker in a ROCm folder, and its callers ask torch for a queue."""
    with tempfile.TemporaryDirectory() as rocm:
        linker = Path(rocm, "llvm", "bin", "ld.lld")
        linker.parent.mkdir(parents=True)
        linker.symlink_to(find_tool("ld.lld"))
        settings = {"COMPILE_ONLY": "1", "FLYDSL_GPU_ARCH": "gfx950", "ARCH": "gfx950", "ROCM_PATH": rocm}
        with mock.patch.dict(os.environ, settings):
            try:
                from flydsl.expr import Stream
            except ImportError as error:
                raise MissingTool("aiter's MoE stages need FlyDSL: pip install flydsl==0.3.1") from error
            with mock.patch.object(torch.cuda, "current_stream", lambda: Stream(None)):
                yield


def launch_flydsl(run: Run, function: Any, arguments: Sequence[Any], tensors: Sequence[torch.Tensor]) -> None:
    """`tensors` are what the leading arguments point to."""
    function(*arguments)
    module = list(function._mem_cache.values())[-1]._ir_text
    escaped = re.findall(r'bin = "(.*?)"', module)[0].encode()
    binary = re.sub(rb"\\(\\|..)", lambda m: b"\\" if m[1] == b"\\" else bytes([int(m[1], 16)]), escaped)
    values: dict[str, Any] = {
        f"%arg{at}": value for at, value in enumerate([*tensors, *arguments[len(tensors) :]])
    }
    for result, name, rest in re.findall(r"(%\d+) = llvm\.([\w.]+)(.*)", module):
        operands = [values[each] for each in _VALUE.findall(rest)]
        values[result] = _ARITHMETIC[name](*operands) if operands else int(rest[1:].split()[0])
    ((name, sizes, passed),) = re.findall(r"@kernels::@(\w+) (blocks in .*?) args\((.*)\)", module)
    kernel = load_kernels(binary)[name]
    x, y, z, wide, high, deep, *shared = (values[each] for each in _VALUE.findall(sizes))
    encoded = [
        Argument(each, parameter[".offset"], _encode(values[each]))
        for each, parameter in zip(_VALUE.findall(passed), kernel.parameters, strict=True)
    ]
    launch(run, kernel, (x, y, z), (wide, high, deep), encoded, *shared)


def _encode(value: torch.Tensor | float) -> torch.Tensor | bytes:
    if isinstance(value, torch.Tensor):
        return value
    return struct.pack("<f" if isinstance(value, float) else "<i", value)
