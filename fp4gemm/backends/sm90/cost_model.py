"""Estimates how long a dense tiling takes on an H100, so that the rule can pick among tilings.

It ranks tilings well, and is no prediction of a time. `scripts/hopper_costs/` fits its constants.
"""

from typing import NamedTuple

from fp4gemm.backends.sm90.geometry.dense import DensePipeline, FusedPipeline, InPlacePipeline
from fp4gemm.backends.sm90.layout import STEP
from fp4gemm.format.layouts import ceil_div
from fp4gemm.problem import LinearProblem
from fp4gemm.target import Target

# The share of the SMs that clusters of each size can fill, since a cluster stays within one group of SMs.
_CLUSTER_FILL = {1: 1.0, 2: 1.0, 3: 0.85, 4: 0.91, 5: 0.84, 6: 0.78, 7: 0.8, 8: 0.91}
_MEGABYTES_PER_WEIGHT = 0.53e-6
# Computing and reading weights overlap, but not perfectly: they add as a norm of this order.
_OVERLAP_NORM = 4


class Costs(NamedTuple):
    """In microseconds, unless a comment says otherwise. Being fitted together, none is a measurement."""

    # A step of K for a warpgroup alone: decoding, multiplying one token, and its share of a stage's wait.
    decode_alone: float = 0.0725
    token_alone: float = 0.000908
    stage_wait: float = 0.0976
    # The first two, for each of the warpgroups that share an SM.
    decode_shared: float = 0.0745
    token_shared: float = 0.000786
    decode_16_bit_ratio: float = 1.63
    # one_pass: decoding in k's own order over decoding to FP8, and a step without `ahead` over one with.
    decode_in_order_ratio: float = 2.6
    not_ahead_ratio: float = 1.03
    # A token's step in FP8 when the tensor cores never idle.
    token_peak: float = 0.0012
    # Bytes a microsecond from L2 to one SM, with the rest idle and with all busy.
    l2_rate_idle: float = 98_300
    l2_rate_busy: float = 89_800
    # split_k: until its first load of x, each run of x that a warp prepares, and until its first weights.
    fused_start: float = 4.61
    fused_run: float = 0.0486
    fused_memory_start: float = 5.66
    # two_pass: until its first tokens, each value of x that it prepares, and until its first weights.
    two_pass_start: float = 6.04
    two_pass_value: float = 1.53e-6
    two_pass_memory_start: float = 6.27
    # one_pass: until its first tokens.
    one_pass_start: float = 5.0
    # Megabytes a microsecond from memory: in all, and to one block.
    memory_rate: float = 2.66
    block_memory_rate: float = 0.0735
    # The epilogue: a token of a warpgroup, the ratio added by each part of a split K, and a cluster's sum.
    store_token: float = 0.0061
    part_ratio: float = 1.11
    cluster_sum: float = 0.173


H100_COSTS = Costs()


def blocks_at_once(target: Target, resident: int, cluster: int) -> int:
    return int(target.compute_units * resident * _CLUSTER_FILL[cluster])


def estimated_us(
    problem: LinearProblem, pipeline: DensePipeline, target: Target, costs: Costs = H100_COSTS
) -> float:
    blocks = ceil_div(problem.m, pipeline.block_m) * ceil_div(problem.n, pipeline.block_n) * pipeline.splits
    waves = ceil_div(blocks, max(blocks_at_once(target, pipeline.resident, pipeline.splits), 1))
    neighbours = min(ceil_div(blocks, target.compute_units), pipeline.resident)
    step = _step_us(pipeline, neighbours, min(blocks / target.compute_units, 1), costs)
    k_loop = pipeline.tile_stages * pipeline.steps * step

    memory_rate = min(costs.memory_rate, costs.block_memory_rate * blocks)
    memory = _MEGABYTES_PER_WEIGHT * problem.n * problem.k / memory_rate
    if isinstance(pipeline, FusedPipeline):
        preparing = costs.fused_run * pipeline.warp_runs * pipeline.groups * neighbours
        compute = costs.fused_start + waves * (k_loop + preparing)
        memory += costs.fused_memory_start
    elif isinstance(pipeline, InPlacePipeline):
        compute = costs.one_pass_start + waves * k_loop * (1 if pipeline.ahead else costs.not_ahead_ratio)
        memory += costs.fused_memory_start
    else:
        compute = costs.two_pass_start + costs.two_pass_value * problem.m * problem.k + waves * k_loop
        memory += costs.two_pass_memory_start

    summing = 1 + costs.part_ratio * pipeline.groups_k * pipeline.is_split
    epilogue = costs.store_token * pipeline.width * pipeline.groups_n * neighbours * summing
    epilogue += costs.cluster_sum * (pipeline.splits > 1)
    return (compute**_OVERLAP_NORM + memory**_OVERLAP_NORM) ** (1 / _OVERLAP_NORM) + waves * epilogue


def _step_us(pipeline: DensePipeline, neighbours: int, busy_share: float, costs: Costs) -> float:
    """A step is bound by one warpgroup's latency, by the SM's throughput, or by L2."""
    # In 16 bits, decoding takes longer and the tensor cores run at half the rate.
    decode, tokens = 1 if pipeline.fp8 else costs.decode_16_bit_ratio, pipeline.width * pipeline.operand_bytes
    if isinstance(pipeline, InPlacePipeline):
        decode = costs.decode_in_order_ratio
    wait = costs.stage_wait / pipeline.steps / (2 if pipeline.ahead and pipeline.fp8 else 1)
    alone = costs.decode_alone * decode + costs.token_alone * tokens + wait
    shared = (
        pipeline.groups
        * neighbours
        * max(costs.decode_shared * decode + costs.token_shared * tokens, costs.token_peak * tokens)
    )
    token_bytes = 0 if isinstance(pipeline, FusedPipeline) else pipeline.groups_k * STEP * tokens
    l2_rate = costs.l2_rate_idle + (costs.l2_rate_busy - costs.l2_rate_idle) * busy_share
    return max(
        alone, shared, neighbours * (token_bytes + pipeline.stage_weight_bytes / pipeline.steps) / l2_rate
    )
