"""The blocks of `direct`, `split_k`, `one_pass` and `two_pass`."""

from collections.abc import Mapping
from typing import Any, ClassVar

from fp4gemm.backends.sm90.geometry.chip import (
    FRAGMENT_BYTES,
    FRAGMENT_ROWS,
    FRAGMENT_TOKENS,
    MBARRIER_BYTES,
    MOST_WARPS,
    WARPGROUP_WARPS,
    shared_limit,
)
from fp4gemm.backends.sm90.geometry.pipeline import MOST_STAGES, WGMMA_WIDTHS, Pipeline
from fp4gemm.backends.sm90.layout import STEP
from fp4gemm.format.layouts import ceil_div
from fp4gemm.format.rounding import BLOCK

# split_k.cu: a warp loads two steps of a token at a time, and holds each such run in 6 registers a lane.
_RUN_STEPS, _RUN_REGISTERS = 2, 6
_TOKEN_METADATA_BYTES = 12  # a range of scales and a factor, before the lifts
_LARGE_BUFFER_BYTES, _REDUCTION_BARRIER_BYTES = 65 * 1024, 2 * MBARRIER_BYTES


def direct_warps(config: Mapping[str, Any]) -> int:
    return config["block_n"] // FRAGMENT_ROWS * config["warps_k"]


def direct_shared_bytes(config: Mapping[str, Any]) -> int:
    slices_of_x = config["warps_k"] * config["steps"] * config["block_m"] * STEP * 2
    return slices_of_x + _split_k_buffer_bytes(config["block_m"], config["block_n"], config["warps_k"], 1)


def direct_fault(config: Mapping[str, Any]) -> str | None:
    if (warps := direct_warps(config)) > MOST_WARPS:
        return f"it has {warps} warps, and the most is {MOST_WARPS}"
    if (needed := direct_shared_bytes(config)) > shared_limit(1):
        return f"it needs {needed} bytes of shared memory, and has {shared_limit(1)}"
    return None


class DensePipeline(Pipeline):
    """`two_pass`'s GEMM. With K whole a block works through many tiles, and with K split it has one."""

    widths: ClassVar[tuple[int, ...]] = (*WGMMA_WIDTHS, *range(176, 257, 16))

    @property
    def is_split(self) -> bool:
        return self.splits * self.groups_k > 1

    @property
    def sums_in_ring(self) -> bool:
        """A large split-K buffer would crowd out the ring, so it takes the ring's place after the K loop."""
        return self.splits > 1 and _LARGE_BUFFER_BYTES < self._buffer_bytes <= self.ring_bytes

    @property
    def epilogue_bytes(self) -> int:
        return _REDUCTION_BARRIER_BYTES if self.sums_in_ring else self._buffer_bytes

    @property
    def _buffer_bytes(self) -> int:
        return _split_k_buffer_bytes(self.width, self.block_n, self.groups_k, self.splits)

    @property
    def comfortable_stages(self) -> int:
        return min(self.tile_stages, super().comfortable_stages)

    @property
    def most_useful_stages(self) -> int:
        return min(self.tile_stages, MOST_STAGES) if self.is_split else MOST_STAGES


class InPlacePipeline(DensePipeline):
    """`one_pass`: the same blocks, reading x where it lies."""

    # Its accumulators are its only ones, and it scales nothing afterwards.
    widths = (*WGMMA_WIDTHS, *range(168, 353, 8))

    @property
    def comfortable_stages(self) -> int:
        """Decoding ahead holds one more."""
        return min(self.tile_stages, 3) if self.ahead else super().comfortable_stages


class FusedPipeline(DensePipeline):
    """`split_k`: one tile, whose consumers first prepare their whole slice of x in shared memory."""

    producer_warps = 1
    sums_in_ring = False

    @property
    def token_stages(self) -> int:
        return self.tile_stages

    @property
    def token_steps(self) -> int:
        return self.tile_stages * self.steps * self.groups_k

    @property
    def warp_runs(self) -> int:
        """The loads of x that each consumer warp holds."""
        return ceil_div(self.block_m * ceil_div(self.token_steps, _RUN_STEPS), WARPGROUP_WARPS * self.groups)

    @property
    def epilogue_bytes(self) -> int:
        lifts = self.token_steps * STEP // BLOCK
        return super().epilogue_bytes + self.width * (_TOKEN_METADATA_BYTES + lifts)

    @property
    def most_useful_stages(self) -> int:
        return min(self.tile_stages, MOST_STAGES)

    @property
    def live_registers(self) -> int:
        return max(super().live_registers, _RUN_REGISTERS * self.warp_runs)

    @property
    def consumer_registers(self) -> int:
        return 0


def _split_k_buffer_bytes(tokens: int, rows: int, local_parts: int, splits: int) -> int:
    """The shared memory of output.cuh's SplitKReduction, with its barriers."""
    parts, fragments = local_parts * splits, tokens // FRAGMENT_TOKENS * rows // FRAGMENT_ROWS
    return parts * ceil_div(fragments, splits) * FRAGMENT_BYTES + _REDUCTION_BARRIER_BYTES if parts > 1 else 0
