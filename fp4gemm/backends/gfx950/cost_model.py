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
_SIMDS, _SIMD_REGISTERS, _SIMD_WAVES = 4, 512, 8
_PEAK_PRODUCTS = 5e9  # of FP4 values in a microsecond, by the data sheet


class Costs(NamedTuple):
    """Microseconds for one of each thing. They are fitted together, so none is a measurement."""

    launch: float
    second_launch: float
    latency: float  # of a step that waits for its loads: each in Triton's loop, and the ring's first
    awaited_byte: float  # and on top of that, for each byte of those loads
    ring_latency: float  # of a load in the ring, which its stages share
    detour: float  # of weights through LDS, in a lone step of Triton's loop with under 32 columns a wave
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
    second_wave: float  # how much a workgroup's second wave on a SIMD slows its first
    drain: float  # the share of the last round's writes that nothing overlaps
    unhidden: float  # the share of a wave's other work that holds up its SIMD's MFMAs
    throttle: float  # lost to the power limit, in a microsecond with every matrix core busy
    asm: float  # aiter's loop over the ring
    overlap: float  # the power of the norm that joins the bounds; at infinity only the largest counts


COSTS = Costs(
    launch=2.41,
    second_launch=3.3,
    latency=0.543,
    awaited_byte=6.9e-06,
    ring_latency=0.95,
    detour=1.14,
    setup=0.274,
    rounded_in_loop=3.95e-05,
    rounded_in_ring=9.98e-05,
    rotated=0.000184,
    upcast=3.26e-05,
    product=7.21e-08,
    lds_byte_in_loop=5.93e-06,
    lds_byte_in_ring=1.06e-05,
    loaded_byte=1.34e-05,
    stored_byte=2.35e-05,
    weight_byte=1.62e-07,
    x_byte=1.31e-07,
    output_byte=2.62e-07,
    quantizer_byte=2.53e-07,
    partial_byte=1.19e-07,
    first_step=2.12,
    second_wave=0.219,
    drain=0.825,
    unhidden=0.162,
    throttle=0.682,
    asm=0.924,
    overlap=2.43,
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
    mfmas = depth * c.product * rows * columns * row_weight(problem) * bits / 4
    operand_bytes = depth * (rows * x_bits + columns * 4) / 8
    wave = (
        mfmas
        + depth * (not prepass) * rounding * (rows if stages else height / warps)
        + depth * (bits == 16) * c.upcast * columns
        + operand_bytes * (c.lds_byte_in_ring if stages else c.lds_byte_in_loop)
    )

    # The busiest compute unit's workgroups, and how many of them fit it at once.
    groups = ceil_div(ceil_div(m, height) * ceil_div(n, width) * splits, target.compute_units)
    tile_bytes = depth * (height * x_bits / 8 + width * _WEIGHT_BYTES)
    # Beside the sums, a wave holds its operands in the ring, and its share of three steps in Triton's loop.
    held = operand_bytes if stages else min(steps + 1, 3) * tile_bytes / warps
    resident = _resident(warps, 22 + (4 * rows * columns + held) / 256, tile_bytes * min(stages, steps))
    rounds = ceil_div(groups, resident)

    out_bytes, real_rows = 4 if route == "split_k" else 2, min(height, m)
    step_bytes = depth * (real_rows * x_bits / 8 + width * _WEIGHT_BYTES)
    issue = wave * (1 + c.second_wave * (warps > _SIMDS))
    stores, writes = real_rows * width * out_bytes * c.stored_byte, m * n * splits * out_bytes * c.output_byte
    drain = c.drain * writes / rounds
    wait = c.latency + step_bytes * c.awaited_byte
    if stages > 1:
        loop = wait + steps * _soft_max(c.overlap, issue, c.ring_latency / stages)
    else:
        loop = steps * (wait + issue) + c.detour * (steps == 1 and not stages and width < 32 * warps)
    body = _soft_max(
        c.overlap,
        rounds * (loop + stores),
        groups * (c.setup + steps * (mfmas + c.unhidden * (wave - mfmas))) * warps / _SIMDS,
        groups * (steps * step_bytes * c.loaded_byte + stores),
        n * k * _WEIGHT_BYTES * c.weight_byte + m * k * x_bits / 8 * c.x_byte + writes - drain,
    )
    total = c.launch + c.first_step * wave + body * (c.asm if route == "hip_asm" else 1) + drain
    total += c.throttle * (m * n * k * bits / 4 / _PEAK_PRODUCTS) ** 2 / total
    if prepass:
        total += c.second_launch + m * k * (2 + bits / 8) * c.quantizer_byte
    if route == "split_k":
        total += c.second_launch + m * n * (4 * splits + 2) * c.partial_byte
    return total


def _resident(warps: int, registers: float, lds_bytes: float) -> int:
    """Every tile is compiled so that two waves fit a SIMD."""
    waves = _SIMDS * min(max(_SIMD_REGISTERS // registers, 2), _SIMD_WAVES)
    return max(1, int(min(waves // warps, GFX950_LDS_BYTES // max(lds_bytes, 1))))


def _soft_max(power: float, *times: float) -> float:
    return sum(time**power for time in times) ** (1 / power)
