"""The blocks of `direct`, `split_k`, `one_pass` and `two_pass`."""

from collections.abc import Mapping
from dataclasses import dataclass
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
from fp4gemm.backends.sm90.geometry.pipeline import MOST_STAGES, MOST_WGMMA_TOKENS, WGMMA_WIDTHS, Pipeline
from fp4gemm.backends.sm90.layout import STEP
from fp4gemm.format.layouts import ceil_div, round_up
from fp4gemm.format.rounding import BLOCK

# split_k.cu: a warp loads two steps of a token at a time, and holds each such run in 6 registers a lane.
_RUN_STEPS, _RUN_REGISTERS = 2, 6
_TOKEN_METADATA_BYTES = 12  # a range of scales and a factor, before the lifts
_REDUCTION_BARRIER_BYTES = 2 * MBARRIER_BYTES
# A smaller tile is bound by its decoding, however few its tokens. A larger one has no registers left.
_NARROWED_WIDTHS = range(MOST_WGMMA_TOKENS + 8, 265, 8)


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
    def narrow_m(self) -> int:
        """The tokens of tile_walk.cuh's narrow tiles, if it has any."""
        return self.width

    @property
    def sums_in_ring(self) -> bool:
        """A split-K buffer that does not fit beside the ring takes the ring's place after the K loop."""
        room = shared_limit(self.resident) - self.ring_bytes - 2 * self.stages * MBARRIER_BYTES
        return self.splits > 1 and room < self._buffer_bytes <= self.ring_bytes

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


@dataclass(frozen=True)
class InPlacePipeline(DensePipeline):
    """`one_pass`: the same blocks, reading x where it lies."""

    # Its accumulators are its only ones, and it scales nothing afterwards.
    widths = (*WGMMA_WIDTHS, *range(168, 353, 8))

    narrow: bool = False

    def fault(self) -> str | None:
        if self.narrow and (self.is_split or self.block_m not in _NARROWED_WIDTHS):
            first, last = _NARROWED_WIDTHS[0], _NARROWED_WIDTHS[-1]
            return f"narrow needs K whole, and a block_m from {first} to {last}"
        return super().fault()

    @property
    def narrow_m(self) -> int:
        return round_up(self.block_m * 7 // 8, FRAGMENT_TOKENS) if self.narrow else self.width

    def narrow_columns(self, m: int, n: int, blocks: int) -> int:
        """The fewest column tiles to narrow that leave the fewest waves of wide tiles, and add no wave."""
        if not self.narrow:
            return 0
        columns, wide, narrow = ceil_div(n, self.block_n), ceil_div(m, self.width), ceil_div(m, self.narrow_m)
        spare_tiles = -columns * wide % blocks
        most = min(spare_tiles // (narrow - wide), columns) if narrow > wide else columns
        wide_waves = ceil_div((columns - most) * wide, blocks)
        return max(columns - wide_waves * blocks // wide, 0)

    def busiest_tokens(self, m: int, n: int, blocks: int) -> int:
        """The tokens of all the tiles of the block with the most."""
        columns, narrow_columns = ceil_div(n, self.block_n), self.narrow_columns(m, n, blocks)
        wide_tiles = ceil_div(m, self.width) * (columns - narrow_columns)
        wide_waves = ceil_div(wide_tiles, blocks)
        waves = ceil_div(wide_tiles + ceil_div(m, self.narrow_m) * narrow_columns, blocks)
        return wide_waves * self.width + (waves - wide_waves) * self.narrow_m

    @property
    def comfortable_stages(self) -> int:
        """Decoding ahead holds one more."""
        return min(self.tile_stages, 3) if self.ahead else super().comfortable_stages


class FusedPipeline(DensePipeline):
    """`split_k`: one tile, whose consumers first prepare their whole slice of x in shared memory."""

    @property
    def producer_warps(self) -> int:
        return 1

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
    return (parts - 1) * ceil_div(fragments, splits) * FRAGMENT_BYTES + _REDUCTION_BARRIER_BYTES * (parts > 1)
