"""The library's way into the gfx950 simulator, with aiter's kernels found or fetched."""

import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import fp4gemm
from fp4gemm.routing.table.files import SHIPPED_TABLE

NO_TRITON = "the gfx950 simulator needs Triton: pip install 'fp4gemm[sim]'"


def aiter_kernel_folder() -> Path:
    """Where aiter's code objects are, or would be put: the variable's folder, a checkout's, or the user's."""
    if named := os.environ.get("FP4GEMM_AITER_KERNELS"):
        return Path(named)
    in_checkout = SHIPPED_TABLE.parent / ".cache" / "aiter"
    if in_checkout.is_dir():
        return in_checkout
    # Unlike Path.home(), expanduser does not raise where there is no home.
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fp4gemm", "aiter")


def why_no_aiter_kernels() -> str | None:
    folder = aiter_kernel_folder()
    if any(folder.glob("f4gemm_*.co")):
        return None
    return f"aiter's kernels are not in {folder}; `python -m fp4gemm.sim.fetch` with that folder gets them"


@contextmanager
def simulator(*, execute: bool = True, clock: bool = False, fetch_aiter: bool = False) -> Iterator[Any]:
    """`fp4gemm.sim.gfx950`, with whatever it lacks raised as an ImportError that says how to get it."""
    if not importlib.util.find_spec("triton"):
        raise ImportError(NO_TRITON)
    folder = aiter_kernel_folder()
    if fetch_aiter and why_no_aiter_kernels():
        print(f"Downloading aiter's kernels (40 MB, once) to {folder}", file=sys.stderr)
        try:
            fp4gemm.sim.fetch_aiter_kernels(folder)
        except RuntimeError as error:
            raise ImportError(f"hip_asm needs aiter's kernels, and pip could not get them: {error}") from None
    try:
        with fp4gemm.sim.gfx950(
            execute=execute, clock=clock, aiter=False if why_no_aiter_kernels() else folder
        ) as run:
            yield run
    except fp4gemm.sim.MissingTool as error:
        raise ImportError(str(error)) from None


def require_tools(*, hip: bool) -> None:
    """Without clang the router would pass over the HIP quantiser, and another call would be estimated."""
    from fp4gemm.sim.toolchain import find_tool

    for name in "llvm-objdump", "llvm-readelf", *("clang", "ld.lld") * hip:
        find_tool(name)
