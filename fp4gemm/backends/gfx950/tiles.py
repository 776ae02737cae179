"""What the Triton routes share: what they support, and the limits of their tiles."""

from collections.abc import Callable

import torch

from fp4gemm.backends.gfx950.kernels.specs import waves_down
from fp4gemm.backends.route import Config
from fp4gemm.format.layouts import ceil_div
from fp4gemm.format.rotation import ROTATIONS
from fp4gemm.problem import ANY_DTYPE_AND_ROUNDING, CHUNK_TOKENS, Problem, precision_of
from fp4gemm.target import triton_version

TRITON_SUPPORTS = {
    "precision": ("a4w4", "a8w4", "a16w4"),
    "layout": ("plain", "aiter"),
    "rotation": ROTATIONS,
    **ANY_DTYPE_AND_ROUNDING,
}
GFX950_COMPUTE_UNITS = 256
GFX950_LDS_BYTES = 160 * 1024


def rows_bucket(rows: int) -> int:
    """The next power of two from 16. A rule that sees M through this alone needs few kernels."""
    return max(16, 1 << (rows - 1).bit_length())


def row_weight(problem: Problem) -> int:
    """How many rows the MFMA sees for each row of x: an unquantised fp16 row goes in as two of bf16."""
    return 2 if problem.dtype == torch.float16 and not precision_of(problem).quantizes else 1


def leanest_block_k(k: int, block_m: int, problem: Problem) -> int:
    """The longest step that the registers hold beside block_m rows, and that pads K no more than 256 does."""
    short_tile = block_m * row_weight(problem) <= 32
    if not precision_of(problem).quantizes:
        return 256 if short_tile else 128
    return 512 if short_tile and ceil_div(k, 256) % 2 == 0 else 256


def tile_fault(tile: tuple[int, int, int], config: Config, problem: Problem, *, packed: bool) -> str | None:
    """Why a tile of M x N x K cannot run on gfx950, or None. `packed` activations are already quantised."""
    if config["lds_stages"]:
        return _ring_fault(tile, config, problem, precision_of(problem).activation_bits if packed else 16)
    m, n, k = tile
    name, lanes = f"a {m}x{n}x{k} tile", 64 * config["num_warps"]
    if not precision_of(problem).quantizes and n * k // 32 < lanes:
        # It leaves the weights' upcast in a layout that its lowering misreads, and says nothing.
        return (
            f"{name} has fewer scales than its {lanes} lanes, which Triton 3.6 miscompiles; use fewer warps"
        )
    if problem.precision == "a8w4" and config["num_warps"] == 1:
        return "on one warp Triton does not use the scaled MFMA, which a8w4 needs; use more warps"
    m *= row_weight(problem)
    step_bytes = m * k * (4 * precision_of(problem).activation_bits + 1) // 32 if packed else m * k * 2
    step_bytes += n * k * 17 // 32
    if (lds := step_bytes * _triton_buffers(config["num_stages"])) > GFX950_LDS_BYTES:
        return f"{name} with num_stages {config['num_stages']} needs {lds} bytes of LDS; there is 160 KB"
    available = _registers_of_a_lane(config)
    if (registers := (m * n + step_bytes // 4) // lanes) > available * 3 // 4:
        return (
            f"{name} on {config['num_warps']} warps keeps {registers} of a lane's {available} registers "
            "for its operands and sums, so it would spill"
        )
    return None


def _triton_buffers(num_stages: int) -> int:
    """The steps that Triton's own pipeline keeps in LDS: one fewer than its stages in 3.6, and later all."""
    return max(1, num_stages - 1) if is_triton_3_6() else num_stages


def is_triton_3_6() -> bool:
    return (triton_version() or "3.6.").startswith("3.6.")


def _registers_of_a_lane(config: Config) -> int:
    """A SIMD has 512 for each lane, shared by its waves."""
    return 512 // max(config["waves_per_eu"], ceil_div(config["num_warps"], 4))


def _ring_fault(tile: tuple[int, int, int], config: Config, problem: Problem, x_bits: int) -> str | None:
    (m, n, k), warps, stages = tile, config["num_warps"], config["lds_stages"]
    name = f"a {m}x{n}x{k} tile on {warps} warps"
    if problem.layout != "aiter":
        return f"lds_stages is {stages}; the ring reads only prepared weights"
    if m < 16 or min(m * x_bits, n * 4) * k < 2048 * warps:
        return f"{name} is too small for the ring, which needs 16 rows, and 256 bytes a wave of each operand"
    if problem.k * x_bits // 8 * (CHUNK_TOKENS if problem.op == "moe" else m + 32) >= 2**31:
        return f"K is {problem.k}; the ring's offsets into x have 31 bits"
    scales = sum(max(rows * max(k, 256) // 32, 256 * warps) for rows in ((n, m) if x_bits < 16 else (n,)))
    if (lds := stages * (m * k * x_bits // 8 + n * k // 2 + scales)) > GFX950_LDS_BYTES:
        return f"{name} with lds_stages {stages} needs {lds} bytes of LDS; there is 160 KB"
    down = waves_down(m, n, warps, x_bits, problem.precision == "a16w4")
    rows, columns = m // down, max(n * down // warps, 16)
    # Values that a wave quantises or splits are held twice over.
    x_weight = x_bits if x_bits < 16 else 24 if problem.precision == "a16w4" and not problem.rotation else 32
    held = rows
    if x_weight == 24 and row_weight(problem) == 1 and rows > 32:
        # Triton 3.6 reads these from LDS a few at a time, between the MFMAs. Later ones read them all.
        held = 32 if is_triton_3_6() else rows * 2 // 3
    registers = rows * columns // 64 + (held * x_weight * row_weight(problem) + columns * 4) * k // 2048 + 24
    if registers > (available := _registers_of_a_lane(config)):
        return f"{name} keeps {registers} of a lane's {available} registers in the ring, so it would spill"
    return None


def deepest_ring(config: Config, fault: Callable[[Config], str | None]) -> int:
    """The `lds_stages` for a config. Three keep in flight all that a compute unit can, and one is too few."""
    return next((stages for stages in (3, 2) if not fault({**config, "lds_stages": stages})), 0)
