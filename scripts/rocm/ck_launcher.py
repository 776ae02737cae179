"""aiter's two CK stage functions, with Composable Kernel's own kernels executed in the simulator."""

import ctypes
import functools
import re
import sys
from typing import Any

import torch

from fp4gemm.sim.code_object import load_kernels
from fp4gemm.sim.dispatch import Argument
from fp4gemm.sim.errors import MissingTool, SimulationError
from fp4gemm.sim.launch import launch
from fp4gemm.sim.report import Run
from scripts.rocm.ck_build import Stage

_POINTERS = "x", "x_scales", "w", "w_scales", "slots", "block_experts", "counts", "weights", "out"
_SIZES = "tokens", "top_k", "sorted_rows", "n", "k"


class StageNotBuilt(MissingTool):
    pass


class _Call(ctypes.Structure):
    _fields_ = (*((name, ctypes.c_void_p) for name in _POINTERS), *((name, ctypes.c_int) for name in _SIZES))


class _Launch(ctypes.Structure):
    """The kernel's argument follows."""

    _fields_ = (("kernel", ctypes.c_char_p), ("grid", ctypes.c_uint * 3), ("block", ctypes.c_uint * 3))


def install_ck_stages(run: Run) -> None:
    """Adds them to the aiter of the open `gfx950()` block."""
    for number in 1, 2:
        setattr(sys.modules["aiter"], f"ck_moe_stage{number}_fwd", functools.partial(_run_stage, run, number))


def _run_stage(
    run: Run,
    number: int,
    x: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    slots: torch.Tensor,
    block_experts: torch.Tensor,
    counts: torch.Tensor,
    out: torch.Tensor,
    top_k: int,
    *,
    kernelName: str,
    block_m: int,
    sorted_weights: torch.Tensor | None = None,
    **options: Any,
) -> None:
    stage = Stage(f"stage{number}", re.findall(r"gemm\d_(\w+?_\dx\d)_", kernelName)[0])
    if not stage.library.exists():
        raise StageNotBuilt(f"CK's {stage} is not built. Run: python -m scripts.rocm.ck_build {stage}")
    w, x_scales, w_scales = (
        (gate_up, down)[number - 1],
        options[f"a{number}_scale"],
        options[f"w{number}_scale"],
    )
    operands = x, x_scales, w, w_scales, slots, block_experts, counts, sorted_weights, out
    addresses = [None if each is None else each.data_ptr() for each in operands]
    sorted_rows = min(len(x) * top_k * block_m, len(slots))
    call = _Call(*addresses, len(x), top_k, sorted_rows, out.shape[-1], 2 * x.shape[-1])

    plan_launch = ctypes.CDLL(str(stage.library)).plan_launch
    plan_launch.restype = ctypes.POINTER(_Launch)
    if not (found := plan_launch(ctypes.byref(call))):
        raise SimulationError(f"CK's {stage} does not support this call")
    planned = found.contents
    kernel = load_kernels(stage.code_object.read_bytes())[planned.kernel.decode()]
    (parameter,) = kernel.parameters
    record = ctypes.string_at(ctypes.addressof(planned) + ctypes.sizeof(planned), parameter[".size"])
    # The record holds the host's pointers, and the simulator gives each tensor an address of its own.
    arguments = [Argument("record", 0, record)] + [
        Argument(name, record.index(address.to_bytes(8, "little")), tensor)
        for name, tensor, address in zip(_POINTERS, operands, addresses, strict=True)
        if tensor is not None and address
    ]
    launch(run, kernel, tuple(planned.grid), tuple(planned.block), arguments)
