"""aiter's Triton GEMM and FlyDSL MoE stages, traced from its source at the commits that were timed.

aiter's own host code picks each grid. Its packages are opened without their `__init__.py`, which need ROCm.
"""

import importlib
import io
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from fp4gemm.format.layouts import ceil_div, round_up
from fp4gemm.format.rounding import BLOCK
from fp4gemm.sim import COMPUTE_UNITS, Run, gfx950
from fp4gemm.sim.standins.flydsl_launcher import compile_only, launch_flydsl
from scripts.clock.published import Timing, blank_bytes, take_traces

# The tree of f3be04a1, which aiter's main branch no longer holds under that name.
_TRITON_COMMIT = "16e9b5a07935a7f1716e5fac39a94a988af586be"
TIMED_COMMIT = "e4048607a535ace3a2b51ded31b1c8c2d45c0879"  # of the ASM and MoE timings
_PACKAGES = ("", ".ops", ".ops.triton", ".ops.flydsl", ".ops.flydsl.kernels", ".utility")
_REPLACED: dict[str, dict[str, Any]] = {
    "aiter.jit.utils.torch_guard": {"torch_compile_guard": lambda **_: lambda function: function},
    "aiter.jit.utils.chip_info": {"get_cu_num": lambda: COMPUTE_UNITS, "get_gfx": lambda: "gfx950"},
    "aiter.utility.triton.triton_metadata_redirect": {"AOTMetadataContext": None},
    "aiter.utility.dtypes": {"fp4x2": torch.uint8, "fp8_e8m0": torch.uint8, "bf16": torch.bfloat16},
}
_TRITON_OPTIONS = {
    "BLOCK_SIZE_M": "block_m",
    "BLOCK_SIZE_N": "block_n",
    "BLOCK_SIZE_K": "block_k",
    "num_warps": "warps",
    "num_stages": "stages",
    "NUM_KSPLIT": "splits",
}
# The entrant's log does not give these for each timing.
_TRITON_ASSUMED = {"GROUP_SIZE_M": 1, "waves_per_eu": 2, "matrix_instr_nonkdim": 16, "cache_modifier": ".cg"}
_NOT_PASSED = ("stage", "MPerBlock")  # of what aiter reads from a kernel's name


@contextmanager
def extracted(clone: Path, commit: str, folder: str) -> Iterator[Path]:
    """A temporary root that holds one of aiter's folders as it was at a commit."""
    archive = subprocess.run(["git", "-C", clone, "archive", commit, folder], capture_output=True)
    if archive.returncode:
        raise ValueError(f"{clone} is not a clone of ROCm/aiter with {commit[:8]}: {archive.stderr.decode()}")
    with tempfile.TemporaryDirectory() as root:
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(root, filter="data")
        yield Path(root)


@contextmanager
def _aiter_at(clone: Path, commit: str, module: str) -> Iterator[tuple[Any, Run]]:
    folder = "/".join(module.split(".")[:3])
    with extracted(clone, commit, folder) as root, gfx950(execute=False, clock=True, aiter=False) as run:
        packages = {
            f"aiter{name}": {"__path__": [f"{root}/aiter{name.replace('.', '/')}"]} for name in _PACKAGES
        }
        for name, members in (packages | _REPLACED).items():
            sys.modules[name] = ModuleType(name)  # the block's end removes them
            vars(sys.modules[name]).update(members)
        yield importlib.import_module(module), run


def triton_timings(clone: Path, rows: list[dict[str, str]]) -> Iterator[Timing]:
    with _aiter_at(clone, _TRITON_COMMIT, "aiter.ops.triton.gemm.basic.gemm_a16wfp4") as (gemms, run):
        for row in rows:
            m, n, k = sizes = tuple(int(row[name]) for name in "mnk")
            config = {option: int(row[column]) for option, column in _TRITON_OPTIONS.items()}
            w, scales = blank_bytes(n // 16, 8 * k), blank_bytes(round_up(n, 256) // 32, k)
            x = torch.empty(m, k, dtype=torch.bfloat16)
            gemms.gemm_a16wfp4_preshuffle(x, w, scales, config=config | _TRITON_ASSUMED)
            yield Timing(sizes, "x".join(map(str, config.values())), float(row["us"]), take_traces(run))


def moe_timings(clone: Path, rows: list[dict[str, str]]) -> Iterator[Timing]:
    """Two for each row: gate/up, and down with its sum where that is a launch of its own."""
    with compile_only(), _aiter_at(clone, TIMED_COMMIT, "aiter.ops.flydsl.moe_kernels") as (kernels, run):
        tensors: list[torch.Tensor] = []
        pointer_to = kernels.ptr_arg

        def remember(tensor: torch.Tensor) -> Any:
            tensors.append(tensor)
            return pointer_to(tensor)

        def launch(function: Any, arguments: tuple[Any, ...]) -> None:
            launch_flydsl(run, function, arguments, tensors)
            tensors.clear()

        kernels.ptr_arg, kernels._run_compiled = remember, launch
        for row in rows:
            sizes = tuple(int(row[name]) for name in ("tokens", "inter", "hidden", "experts", "top_k"))
            for stage, operands in enumerate(_stage_operands(*sizes, int(row["block_m"])), 1):
                named = kernels.get_flydsl_kernel_params(row[f"kernel{stage}"])
                options = {name: value for name, value in named.items() if name not in _NOT_PASSED}
                getattr(kernels, f"flydsl_moe_stage{stage}")(**operands, **options)
                yield Timing(sizes, row[f"kernel{stage}"], float(row[f"us{stage}"]), take_traces(run))


def _stage_operands(*sizes: int) -> list[dict[str, Any]]:
    """As aiter's tuner passes them, under its routing: the top k of normal scores."""
    tokens, inter, hidden, experts, top_k, block_m = sizes
    ids = torch.randn(tokens, experts, generator=torch.Generator().manual_seed(0)).topk(top_k).indices
    routing = _sorted_as_aiter_does(ids, experts, block_m)
    rows = round_up(len(routing["sorted_token_ids"]), 256)
    gate_up = {
        "a": blank_bytes(tokens, hidden // 2),
        "a1_scale": blank_bytes(rows, hidden // BLOCK),
        "w1": blank_bytes(experts, 2 * inter, hidden // 2),
        "w1_scale": blank_bytes(experts * 2 * inter, hidden // BLOCK),
        "use_async_copy": True,
    }
    down = {
        "inter_states": blank_bytes(tokens, top_k, inter // 2),
        "a2_scale": blank_bytes(rows, inter // BLOCK),
        "w2": blank_bytes(experts, hidden, inter // 2),
        "w2_scale": blank_bytes(experts * hidden, inter // BLOCK),
        "sorted_weights": torch.ones(rows),
        "out": torch.empty(tokens, hidden, dtype=torch.bfloat16),
    }
    return [gate_up | routing, down | routing]


def _sorted_as_aiter_does(ids: torch.Tensor, experts: int, block_m: int) -> dict[str, Any]:
    """Each expert's slots, as `choice << 24 | token`, padded to whole blocks with one out of range."""
    tokens, top_k = ids.shape
    room = ids.numel() + experts * block_m - top_k
    slots = torch.full((room,), top_k << 24 | tokens, dtype=torch.int32)
    block_experts, used = torch.zeros(ceil_div(room, block_m), dtype=torch.int32), 0
    for expert in ids.unique().tolist():
        token, choice = (ids == expert).nonzero(as_tuple=True)
        slots[used : used + len(token)] = choice << 24 | token
        block_experts[used // block_m :] = expert
        used += round_up(len(token), block_m)
    counts = torch.tensor([used, tokens], dtype=torch.int32)
    return {
        "sorted_token_ids": slots,
        "sorted_expert_ids": block_experts,
        "num_valid_ids": counts,
        "topk": top_k,
    }
