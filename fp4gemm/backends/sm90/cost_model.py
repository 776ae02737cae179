"""Estimates how long a dense tiling takes on sm_90, so that the rule can pick among tilings.

The constants are microseconds, fitted to 1,200 cold timings of 52 shapes on an H100. They rank tilings well,
and are no prediction of a time.
"""

from fp4gemm.backends.sm90.geometry import Pipeline
from fp4gemm.backends.sm90.layout import PIECE_BYTES
from fp4gemm.format.layouts import ceil_div
from fp4gemm.problem import LinearProblem
from fp4gemm.target import Target

# The share of the SMs that clusters of each size can fill, since a cluster stays within one group of SMs.
_CLUSTER_FILL = {1: 1.0, 2: 1.0, 3: 0.85, 4: 0.91, 5: 0.84, 6: 0.78, 7: 0.8, 8: 0.91}


def blocks_at_once(target: Target, resident: int, cluster: int) -> int:
    return int(target.compute_units * resident * _CLUSTER_FILL[cluster])


def estimated_us(problem: LinearProblem, pipeline: Pipeline, target: Target) -> float:
    blocks = ceil_div(problem.m, pipeline.block_m) * ceil_div(problem.n, pipeline.block_n) * pipeline.splits
    waves = ceil_div(blocks, max(blocks_at_once(target, pipeline.resident, pipeline.splits), 1))
    neighbours = min(ceil_div(blocks, target.compute_units), pipeline.resident)
    groups_on_sm = pipeline.groups * neighbours
    # In 16 bits, decoding takes longer and the tensor cores run at half the rate.
    decode, tokens = (1.0, pipeline.width) if pipeline.fp8 else (1.7, 2 * pipeline.width)

    step_alone = 0.035 * decode + 0.0013 * tokens + 0.16 / pipeline.steps
    step_shared = groups_on_sm * (0.07 * decode + 0.0011 * tokens)
    token_bytes = 0 if pipeline.fused else 128 * tokens
    step_bytes = neighbours * pipeline.groups_k * (token_bytes + 2 * PIECE_BYTES * pipeline.groups_n)
    step_from_l2 = step_bytes / max(60_000, 90_000 * (1 - blocks / target.compute_units / 3))
    k_loop = pipeline.tile_stages * pipeline.steps * max(step_alone, step_shared, step_from_l2)
    if pipeline.fused:
        compute = 1.25 + waves * (k_loop + 0.097 * pipeline.warp_runs * groups_on_sm)
    else:
        compute = 3.5 + 1.3e-6 * problem.m * problem.k + waves * k_loop

    megabytes_per_us = min(2.7, 0.052 * blocks)
    memory = (3.1 if pipeline.fused else 3.7) + 0.53e-6 * problem.n * problem.k / megabytes_per_us
    summing = 1 + 1.1 * pipeline.groups_k if pipeline.is_split else 1
    epilogue = 0.0051 * pipeline.width * pipeline.groups_n * neighbours * summing + 0.44 * (
        pipeline.splits > 1
    )
    # The two overlap, but not perfectly.
    return (compute**4 + memory**4) ** 0.25 + waves * epilogue
