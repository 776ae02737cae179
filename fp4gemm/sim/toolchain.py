"""Finding and running LLVM's programs."""

import functools
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fp4gemm.sim.errors import MissingTool

OLDEST_LLVM = 22
_NAME_SUFFIXES = [f"-{OLDEST_LLVM}", "", *(f"-{OLDEST_LLVM + newer}" for newer in range(1, 12))]

HIP_SOURCE_NAME = "kernel.hip"

_INCLUDE = Path(__file__).with_name("include")
_HIP_OPTIONS = [
    *("-x", "hip", "--offload-arch=gfx950", "--cuda-device-only", "--no-gpu-bundle-output"),
    *("-nogpulib", "-nogpuinc", "-std=c++17", "-O3"),
    *("-fdeclspec", f"-I{_INCLUDE}", "-include", "hip/hip_runtime.h"),
    *("-mllvm", "-amdgpu-function-calls=false"),  # the simulator has no calls
    "-gline-tables-only",
]


def find_tool(name: str) -> str:
    """The path of an LLVM program that knows gfx950, under its plain or its versioned name."""
    return _find_tool(name, os.environ.get("PATH"))


@functools.cache
def _find_tool(name: str, search_path: str | None) -> str:
    too_old = ""
    for suffix in _NAME_SUFFIXES:
        if path := shutil.which(name + suffix, path=search_path):
            version = re.search(r"(?:version|LLD) (\d+)\.", run_tool(path, "--version"))
            if version and int(version[1]) >= OLDEST_LLVM:
                return path
            too_old = f" ({path} is older)"
    raise MissingTool(
        f"the gfx950 simulator needs {name} from LLVM {OLDEST_LLVM} or newer on PATH{too_old}. On Debian or "
        f"Ubuntu: apt-get install clang-{OLDEST_LLVM} lld-{OLDEST_LLVM} llvm-{OLDEST_LLVM}"
    )


def run_tool(*command: str | Path) -> str:
    """Run a program and return what it printed."""
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{Path(command[0]).name} failed:\n{done.stderr}")
    return done.stdout


@contextmanager
def saved(code_object: bytes) -> Iterator[Path]:
    """As a file, for a program to read."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.co")
        path.write_bytes(code_object)
        yield path


@functools.cache
def compile_hip(source: str, options: tuple[str, ...] = ()) -> bytes:
    """Compile HIP, as hiprtc takes it, to a gfx950 code object."""
    clang = find_tool("clang")
    find_tool("ld.lld")  # clang links with it, and reports its absence obscurely
    with tempfile.TemporaryDirectory() as folder:
        source_file, object_file = Path(folder, HIP_SOURCE_NAME), Path(folder, "kernel.co")
        source_file.write_text(source, encoding="utf-8")
        run_tool(clang, *_HIP_OPTIONS, *options, source_file, "-o", object_file)
        return object_file.read_bytes()
