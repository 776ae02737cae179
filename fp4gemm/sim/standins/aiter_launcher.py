"""aiter's host launcher for its ASM a4w4 GEMMs. The kernels that it starts are AMD's own code objects."""

import re
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from fp4gemm.sim.code_object import load_kernels
from fp4gemm.sim.dispatch import Argument
from fp4gemm.sim.errors import MissingTool
from fp4gemm.sim.launch import launch
from fp4gemm.sim.report import Run

_SYMBOL = re.compile(r"_ZN5aiter\d+(f4gemm_bf16_per1x32Fp4_(?:no)?BpreShuffle_(\d+)x(\d+))E")
_SPLITTING_KERNELS = ("_BpreShuffle_256x256", "_BpreShuffle_128x512")  # the others ignore log2_k_split
_SLOT_BYTES = 16
_K_STEP = 256

_open_blocks: list[tuple[Run, Path | None]] = []  # innermost last: callers keep the function between blocks


@contextmanager
def simulated_aiter(run: Run, folder: Path | None) -> Iterator[None]:
    """Hide any real aiter, which cannot take CPU tensors, and offer the stand-in if there is a folder."""
    hidden = _remove_aiter_modules()
    sys.modules.update(_modules() if folder else {"aiter": None})  # type: ignore[dict-item]
    _open_blocks.append((run, folder))
    try:
        yield
    finally:
        _open_blocks.pop()
        _remove_aiter_modules()
        sys.modules.update(hidden)


def gemm_a4w4_asm(
    A: torch.Tensor,
    B: torch.Tensor,
    A_scale: torch.Tensor,
    B_scale: torch.Tensor,
    out: torch.Tensor,
    kernelName: str,
    bias: torch.Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    bpreshuffle: bool = True,
    log2_k_split: int | None = None,
) -> torch.Tensor:
    """Like aiter's, this checks no shapes. Unlike it, it has no heuristic: the kernel must be named."""
    run, folder = _open_blocks[-1] if _open_blocks else (None, None)
    if run is None or folder is None:
        raise RuntimeError("the simulator's aiter works only inside a gfx950() block that has its kernels")
    if out.dtype != torch.bfloat16:
        raise RuntimeError(f"gemm_a4w4_asm writes bfloat16, not {out.dtype}")
    if not any(folder.glob("f4gemm_*.co")):
        raise MissingTool(f"aiter's kernels are not in {folder}. Run: python -m fp4gemm.sim.fetch {folder}")
    named = _SYMBOL.fullmatch(kernelName)
    path = folder / f"{named[1]}.co" if named else None
    kernel = load_kernels(path.read_bytes()).get(kernelName) if path and path.exists() else None
    if named is None or kernel is None:
        raise RuntimeError(f"gemm_a4w4_asm has no kernel named {kernelName!r}")

    m, n, k = A.shape[0], B.shape[0], 2 * A.shape[1]
    log2_split = (log2_k_split or 0) if named[1].endswith(_SPLITTING_KERNELS) else 0
    slices = 1
    if log2_split:
        if k % (1 << log2_split):
            raise RuntimeError(f"K = {k} is not a multiple of the {1 << log2_split} splits")
        slices = _ceil_div(k, _ceil_div(k >> log2_split, _K_STEP) * _K_STEP)
        if run.execute:
            out.zero_()

    slots: dict[str, Any] = {
        "out": out,
        "bias": bias,
        "A": A,
        "B": B,
        "alpha": float(alpha),
        "beta": float(beta),
        **_strides(D=out.stride(0), C=out.stride(0), A=2 * A.stride(0), B=2 * B.stride(0)),
        "M": m,
        "N": n,
        "K": k,
        "A_scale": A_scale,
        "B_scale": B_scale,
        **_strides(A_scale=A_scale.stride(0), B_scale=B_scale.stride(0)),
        "log2_k_split": log2_split,
    }
    arguments = [
        Argument(name, _SLOT_BYTES * slot, _encode(value)) for slot, (name, value) in enumerate(slots.items())
    ]
    grid = (_ceil_div(n, int(named[3])), _ceil_div(m, int(named[2])), slices)
    launch(run, kernel, grid, (256, 1, 1), arguments)
    return out


def _strides(**rows: int) -> dict[str, int]:
    """Each matrix has a slot for its row stride, then one that the kernels never read."""
    return {f"stride_{name}{axis}": (row, 0)[axis] for name, row in rows.items() for axis in (0, 1)}


def _encode(value: torch.Tensor | float | None) -> torch.Tensor | bytes:
    if isinstance(value, torch.Tensor):
        return value
    return struct.pack("<f" if isinstance(value, float) else "<I", value or 0)


def _ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def _remove_aiter_modules() -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "aiter"}


def _modules() -> dict[str, ModuleType]:
    contents: dict[str, dict[str, Any]] = {
        "aiter": {"gemm_a4w4_asm": gemm_a4w4_asm},
        "aiter.dtypes": {
            "fp4x2": torch.float4_e2m1fn_x2,
            "fp8_e8m0": torch.float8_e8m0fnu,
            "bf16": torch.bfloat16,
            "fp16": torch.float16,
            "fp32": torch.float32,
        },
        "aiter.ops": {},
        "aiter.ops.gemm_op_a4w4": {"gemm_a4w4_asm": gemm_a4w4_asm},
    }
    modules: dict[str, ModuleType] = {}
    for name, members in contents.items():
        modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
        vars(modules[name]).update(members)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(modules[parent], child, modules[name])
    return modules
