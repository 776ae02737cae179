"""The command line's way into the gfx950 simulator."""

import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

import fp4gemm
from fp4gemm.backends.route import Choice
from fp4gemm.format.rounding import BLOCK
from fp4gemm.format.tensor import MXFP4Tensor
from fp4gemm.problem import MoeProblem, Problem
from fp4gemm.routing.table.files import SHIPPED_TABLE

NO_TRITON = "the gfx950 simulator needs Triton: pip install 'fp4gemm[sim]'"


def aiter_kernel_folder() -> Path:
    """Where aiter's code objects are, or would be put: the variable's folder, a checkout's, or the user's."""
    if named := os.environ.get("FP4GEMM_AITER_KERNELS"):
        return Path(named)
    in_checkout = SHIPPED_TABLE.parent / ".cache" / "aiter"
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return in_checkout if in_checkout.is_dir() else cache / "fp4gemm" / "aiter"


def why_no_aiter_kernels() -> str | None:
    folder = aiter_kernel_folder()
    if any(folder.glob("f4gemm_*.co")):
        return None
    return f"aiter's kernels are not in {folder}; `python -m fp4gemm.sim.fetch` with that folder gets them"


@contextmanager
def simulator(*, execute: bool = True, fetch_aiter: bool = False) -> Iterator[Any]:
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
        with fp4gemm.sim.gfx950(execute=execute, aiter=False if why_no_aiter_kernels() else folder) as run:
            yield run
    except fp4gemm.sim.MissingTool as error:
        raise ImportError(str(error)) from None


def compiled_launches(problem: Problem, choice: Choice) -> list[dict[str, Any]]:
    """What each kernel of a gfx950 choice compiles to. Nothing is executed, and no operand is touched."""
    m, n, k = problem.m, problem.n, problem.k
    operands: list[Any] = [torch.empty(m, k, dtype=problem.dtype)]
    options: dict[str, Any] = {"precision": problem.precision, "rounding": problem.rounding, "route": choice}
    if isinstance(problem, MoeProblem):
        operands += [_blank_weight(problem, problem.experts, *shape) for shape in ((2 * n, k), (k, n))]
        operands += [torch.empty(m, problem.top_k, dtype=t) for t in (problem.topk_weights, problem.topk_ids)]
        if problem.down_bias:
            options["gate_up_bias"] = torch.empty(problem.experts, 2 * n, dtype=problem.gate_up_bias)
            options["down_bias"] = torch.empty(problem.experts, k, dtype=problem.down_bias)
    else:
        operands += [_blank_weight(problem, n, k), problem.bias and torch.empty(n, dtype=problem.bias)]
    with simulator(execute=False) as run:
        getattr(fp4gemm, problem.op)(*operands, **options)
    return [_launch_record(launch) for launch in run.launches]


def _blank_weight(problem: Problem, *shape: int) -> MXFP4Tensor:
    parts = (
        torch.empty(*shape[:-1], shape[-1] // per, dtype=torch.uint8, device="meta") for per in (2, BLOCK)
    )
    laid_out = MXFP4Tensor.from_packed(*parts).with_layout(problem.layout)
    data, scales = (torch.empty(part.shape, dtype=torch.uint8) for part in (laid_out.data, laid_out.scales))
    return MXFP4Tensor(data, scales, laid_out.shape, laid_out.layout)


def _launch_record(launch: Any) -> dict[str, Any]:
    resources, loop = launch.resources, launch.resources.k_loop
    names = "vgprs", "sgprs", "spills", "lds_bytes", "workgroups", "waves_per_workgroup"
    return {
        "kernel": launch.name,
        **{name: getattr(resources, name) for name in names},
        "k_loop": loop and _counts(loop),
        "whole_kernel": _counts(resources.instructions),
    }


def _counts(instructions: Any) -> dict[str, int]:
    kinds = {kind: getattr(instructions, kind) for kind in ("mfma", "valu", "loads", "lds")}
    return {"total": instructions.total(), **kinds}
