"""The tile options that the Triton routes share: their values, their limits and their portable form."""

from dataclasses import replace

import torch

from fp4gemm.format.layouts import ceil_div
from fp4gemm.problem import Problem
from fp4gemm.routing.route import Config, Route
from fp4gemm.target import Target

TILE_OPTIONS = {
    "block_m": (4, 8, 16, 32, 64, 128, 256),
    "block_n": (32, 64, 128, 256),
    "block_k": (128, 256, 512, 1024),
    "num_warps": (1, 2, 4, 8),
    "num_stages": (1, 2, 3),
    "waves_per_eu": range(9),
    "non_temporal": (False, True),
}
_GFX950_ONLY_OPTIONS = ("waves_per_eu", "non_temporal")
_GFX950_LDS_BYTES = 160 * 1024
# The portable form holds both operands as bf16. Within these bounds they fit in 64 KB of shared memory.
_PORTABLE_BOUNDS = {
    "block_m": (16, 64),
    "busy_block_m": (16, 64),
    "block_n": (32, 64),
    "down_block_n": (32, 64),
    "block_k": (128, 128),
    "down_block_k": (128, 128),
    "num_warps": (4, 4),
    "down_num_warps": (4, 4),
    "num_stages": (1, 2),
}


def rows_bucket(rows: int) -> int:
    """The next power of two from 16. Rules see M through this alone, so few kernels serve every M."""
    return max(16, 1 << (rows - 1).bit_length())


def row_weight(problem: Problem) -> int:
    """How many rows the MFMA sees for each row of x: an unquantised fp16 row goes in as two of bf16."""
    return 2 if (problem.precision, problem.dtype) == ("a16w4", torch.float16) else 1


def leanest_block_k(k: int, block_m: int, problem: Problem) -> int:
    """The longest step that the registers hold beside block_m rows, and that pads K no more than 256 does."""
    short_tile = block_m * row_weight(problem) <= 32
    if problem.precision == "a16w4":
        return 256 if short_tile else 128
    return 512 if short_tile and ceil_div(k, 256) % 2 == 0 else 256


def tile_fault(tile: tuple[int, int, int], config: Config, problem: Problem, *, packed: bool) -> str | None:
    """Why a tile of M x N x K cannot run on gfx950, or None. `packed` activations are already MXFP4."""
    m, n, k = tile
    name, lanes = f"a {m}x{n}x{k} tile", 64 * config["num_warps"]
    if problem.precision == "a16w4" and n * k // 32 < lanes:
        # It leaves the weights' upcast in a layout that its lowering misreads, and says nothing.
        return (
            f"{name} has fewer scales than its {lanes} lanes, which Triton 3.6 miscompiles; use fewer warps"
        )
    m *= row_weight(problem)
    step_bytes = m * k * 17 // 32 if packed else m * k * 2
    step_bytes += n * k * 17 // 32
    if (lds := step_bytes * max(1, config["num_stages"] - 1)) > _GFX950_LDS_BYTES:
        return f"{name} with num_stages {config['num_stages']} needs {lds} bytes of LDS; there is 160 KB"
    # A SIMD has 512 registers for each lane, shared by its waves.
    available = 512 // max(config["waves_per_eu"], ceil_div(config["num_warps"], 4))
    if (registers := (m * n + step_bytes // 4) // lanes) > available * 3 // 4:
        return (
            f"{name} on {config['num_warps']} warps keeps {registers} of a lane's {available} registers "
            "for its operands and sums, so it would spill"
        )
    return None


def layout_fault(problem: Problem) -> str | None:
    if problem.layout not in ("plain", "aiter"):
        return f"the weight's layout is {problem.layout!r}; the Triton kernels read 'plain' and 'aiter'"
    return None


def portable_route(native: Route) -> Route:
    """The same route on any GPU. It takes gfx950's configs, and shrinks their tiles to fit."""

    def complete(given: Config, problem: Problem, target: Target) -> Config:
        config = dict(native.complete(given, problem, target))
        for option, (low, high) in _PORTABLE_BOUNDS.items():
            if option in config:
                config[option] = min(max(config[option], low), high)
        return {option: value for option, value in config.items() if option not in _GFX950_ONLY_OPTIONS}

    def candidates(problem: Problem, target: Target) -> list[Config]:
        configs = (complete(config, problem, target) for config in native.candidates(problem, target))
        return list({frozenset(config.items()): config for config in configs}.values())

    return replace(
        native,
        backend="portable",
        complete=complete,
        rejects=lambda config, problem, target: None,
        candidates=candidates,
    )
