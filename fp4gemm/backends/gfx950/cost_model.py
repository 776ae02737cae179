"""A dense call's time on gfx950 in a few lines, for ranking configs where no simulator can run.

Its constants are fitted to the simulator's estimates by scripts/gfx950_costs, and never to a measurement.
"""

from typing import NamedTuple

from fp4gemm.backends.gfx950.aiter.asm_gemm import ASM_TILES
from fp4gemm.backends.gfx950.kernels.specs import waves_down
from fp4gemm.backends.gfx950.tiles import GFX950_LDS_BYTES, row_weight
from fp4gemm.backends.route import Config
from fp4gemm.format.layouts import ceil_div
from fp4gemm.problem import LinearProblem, precision_of
from fp4gemm.target import Target

_WEIGHT_BYTES = 17 / 32  # for each value, with its share of a scale
_SIMDS = 4


class Costs(NamedTuple):
    """Microseconds for one of each thing. They are fitted together, so none is a measurement."""

    launch: float
    second_launch: float
    prologue: float  # of a workgroup
    latency: float  # of a step that waits for its loads: each in Triton's loop, and the ring's first
    awaited_byte: float  # and on top of that, for each byte of those loads
    ring_latency: float  # of a load in the ring, which its stages share
    # For one wave:
    setup: float
    rounded_in_loop: float  # a value of x
    rounded_in_ring: float
    rotated: float
    upcast: float  # a weight
    product: float  # of FP4 values; wider ones take longer in proportion
    lds_byte_in_loop: float
    lds_byte_in_ring: float
    # For one compute unit:
    loaded_byte: float
    stored_byte: float
    # For the chip:
    weight_byte: float
    x_byte: float
    output_byte: float
    quantizer_byte: float
    partial_byte: float
    # Plain numbers:
    first_step: float  # how many steps' work it costs to fetch the loop's code
    asm: float  # aiter's loop over the ring
    overlap: float  # the power of the norm that joins the bounds; at infinity only the largest counts


COSTS = Costs(
    launch=3.3,
    second_launch=2.97,
    prologue=0.246,
    latency=0.389,
    awaited_byte=9.08e-06,
    ring_latency=0.664,
    setup=0.0943,
    rounded_in_loop=2.84e-06,
    rounded_in_ring=4.86e-05,
    rotated=8.88e-05,
    upcast=1.13e-05,
    product=1.46e-07,
    lds_byte_in_loop=1.27e-06,
    lds_byte_in_ring=3.38e-06,
    loaded_byte=1.3e-05,
    stored_byte=8.68e-07,
    weight_byte=1.15e-07,
    x_byte=1.12e-07,
    output_byte=3.28e-07,
    quantizer_byte=2.52e-07,
    partial_byte=1.18e-07,
    first_step=4.11,
    asm=0.956,
    overlap=1.83,
)


def modelled_us(
    route: str, config: Config, problem: LinearProblem, target: Target, c: Costs = COSTS
) -> float:
    """The launches, and a soft maximum of four bounds: latency, issue, a unit's loads and the chip's HBM."""
    if route == "hip_asm":
        (height, width), depth, warps, stages = ASM_TILES[config["tile"]], 256, 4, 3
    else:
        height, width, depth = config["block_m"], config["block_n"], config["block_k"]
        warps, stages = config["num_warps"], config["lds_stages"]
    m, n, k, bits = problem.m, problem.n, problem.k, precision_of(problem).activation_bits
    prepass = route in ("two_pass", "hip_asm") and (bits < 16 or bool(problem.rotation))
    x_bits = bits if prepass else 16
    steps = ceil_div(ceil_div(k, depth), config.get("splits", 1))
    splits = ceil_div(k, steps * depth)

    # One wave's work in one step. In the ring each wave rounds its rows; in Triton's loop they share that.
    down = waves_down(height, width, warps, x_bits, bits == 16)
    rows, columns = max(height // down, 16), max(width * down // warps, 16)
    rounding = (bits < 16) * (c.rounded_in_ring if stages else c.rounded_in_loop)
    rounding += c.rotated if problem.rotation else 0
    wave = depth * (
        (not prepass) * rounding * (rows if stages else height / warps)
        + (bits == 16) * c.upcast * columns
        + c.product * rows * columns * row_weight(problem) * bits / 4
        + (c.lds_byte_in_ring if stages else c.lds_byte_in_loop) * (rows * x_bits + columns * 4) / 8
    )

    # The busiest compute unit's workgroups, and how many of them fit it at once.
    groups = ceil_div(ceil_div(m, height) * ceil_div(n, width) * splits, target.compute_units)
    lds = depth * (height * x_bits / 8 + width * _WEIGHT_BYTES) * max(1, min(stages, steps))
    resident = max(1, min(GFX950_LDS_BYTES // lds, (8 if rows * columns > 2048 else 12) // warps))
    out_bytes, real_rows = 4 if route == "split_k" else 2, min(height, m)
    step_bytes = depth * (real_rows * x_bits / 8 + width * _WEIGHT_BYTES)
    issue, stores = wave * ceil_div(warps, _SIMDS), real_rows * width * out_bytes * c.stored_byte
    wait = c.latency + step_bytes * c.awaited_byte
    if stages:
        loop = wait + steps * _soft_max(c.overlap, issue, c.ring_latency / stages)
    else:
        loop = steps * (wait + issue)
    body = _soft_max(
        c.overlap,
        -(-groups // resident) * (c.prologue + loop + stores),
        groups * (c.setup + steps * wave) * warps / _SIMDS,
        groups * (steps * step_bytes * c.loaded_byte + stores),
        n * k * _WEIGHT_BYTES * c.weight_byte
        + m * k * x_bits / 8 * c.x_byte
        + m * n * splits * out_bytes * c.output_byte,
    )
    total = c.launch + c.first_step * wave + body * (c.asm if route == "hip_asm" else 1)
    if prepass:
        total += c.second_launch + m * k * (2 + bits / 8) * c.quantizer_byte
    if route == "split_k":
        total += c.second_launch + m * n * (4 * splits + 2) * c.partial_byte
    return total


def _soft_max(power: float, *times: float) -> float:
    return sum(time**power for time in times) ** (1 / power)
