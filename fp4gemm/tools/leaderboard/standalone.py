"""From the board's input tuple to a row, and from the row to its kernels."""

import functools
from collections.abc import Callable

import torch
import triton

from fp4gemm.backends.gfx950.aiter.bridge import try_importing_aiter
from fp4gemm.backends.route import Config
from fp4gemm.format.tensor import MXFP4Tensor
from fp4gemm.problem import (
    Launcher,
    LinearOperands,
    LinearProblem,
    MoeOperands,
    MoeProblem,
    Problem,
    chunk_tokens,
)
from fp4gemm.target import Target
from fp4gemm.tools.leaderboard.entries import GEMM_ROUNDING, MOE_ROUNDING, BoardInput

# This module runs only as the end of a built file, where bundle.py has given these their values.
ROWS: dict[tuple[int, ...], tuple[str, Config]] = {}
DEFAULT_ROW: tuple[str, Config] = "", {}
BUILDERS: dict[str, Callable[..., Launcher]] = {}
AITER_ROUTES: tuple[str, ...] = ()

# Without AMD's instructions both operands are held as bf16. These bounds fit them in 64 KB of shared memory.
_TILE_BOUNDS = {
    "block_m": (16, 64),
    "block_n": (32, 64),
    "block_k": (128, 128),
    "warps": (4, 4),
    "num_stages": (1, 2),
}
_AMD_ONLY_OPTIONS = ("waves_per_eu", "non_temporal")


def without_amd(config: Config) -> Config:
    """The config that runs the same kernels on a GPU that is not a gfx950."""
    cut = {option: value for option, value in config.items() if option not in _AMD_ONLY_OPTIONS}
    for ending, (low, high) in _TILE_BOUNDS.items():
        cut |= {
            option: min(max(value, low), high) for option, value in cut.items() if option.endswith(ending)
        }
    return cut | {"native": False}


def target_for(device: torch.device) -> Target:
    driver = triton.runtime.driver
    if device.type == "cpu" and driver._active is None:
        raise ValueError(f"the inputs are on {device}; this file needs a GPU, or fp4gemm's simulator")
    chip = driver.active.utils.get_device_properties(driver.active.get_current_device())
    return Target(str(driver.active.get_current_target().arch), chip["multiprocessor_count"])


def row_for(shape: tuple[int, ...], target: Target) -> tuple[str, Config]:
    route, config = ROWS.get(shape, DEFAULT_ROW)
    if route in AITER_ROUTES and (target.arch != "gfx950" or try_importing_aiter() is not None):
        route, config = DEFAULT_ROW
    if route == "per_token" and target.arch != "gfx950":  # it is all Gluon
        route, config = DEFAULT_ROW
    return route, config if target.arch == "gfx950" else without_amd(config)


def build_row(shape: tuple[int, ...], problem: Problem, device: torch.device) -> Launcher:
    target = target_for(device)
    route, config = row_for(shape, target)
    if route not in BUILDERS:
        raise ValueError(f"the row for {shape} names {route!r}; this file holds only {', '.join(BUILDERS)}")
    return BUILDERS[route](problem, target, **config)


@functools.cache
def gemm_launcher(m: int, n: int, k: int, device: torch.device) -> Launcher:
    return build_row((m, n, k), LinearProblem(m, n, k, layout="aiter", rounding=GEMM_ROUNDING), device)


def gemm_kernel(data: BoardInput) -> torch.Tensor:
    a, _, _, b_shuffled, b_scales_shuffled = data
    (m, k), n = a.shape, b_shuffled.shape[0]
    out = a.new_empty(m, n)
    w = MXFP4Tensor.from_aiter(b_shuffled, b_scales_shuffled)
    gemm_launcher(m, n, k, a.device)(LinearOperands(a.contiguous(), w), out)
    return out


@functools.cache
def moe_launcher(shape: tuple[int, int, int, int, int], device: torch.device) -> Launcher:
    problem = MoeProblem(*shape, layout="aiter", rounding=MOE_ROUNDING)
    if problem.m > chunk_tokens(problem.top_k):
        raise ValueError(f"there are {problem.m} tokens; this file takes up to {chunk_tokens(problem.top_k)}")
    return build_row(shape, problem, device)


def moe_kernel(data: BoardInput) -> torch.Tensor:
    # Items 1 to 4 are the same weights and scales, not shuffled.
    gate_up, down, gate_up_scales, down_scales, topk_weights, topk_ids = data[5:11]
    x, (experts, gate_and_up_rows, _) = data[0].contiguous(), gate_up.shape
    shape = x.shape[0], gate_and_up_rows // 2, x.shape[1], experts, topk_ids.shape[1]
    banks = MXFP4Tensor.from_aiter(gate_up, gate_up_scales), MXFP4Tensor.from_aiter(down, down_scales)
    out = torch.empty_like(x)
    moe_launcher(shape, x.device)(
        MoeOperands(x, *banks, topk_weights.contiguous(), topk_ids.contiguous()), out
    )
    return out
