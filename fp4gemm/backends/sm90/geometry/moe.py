"""The blocks of `two_stage`'s launches."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from fp4gemm.backends.sm90.geometry.chip import (
    MBARRIER_BYTES,
    WARP_THREADS,
    WARPGROUP_WARPS,
    WGMMA_ROWS,
    shared_limit,
)
from fp4gemm.backends.sm90.geometry.pipeline import Pipeline, token_threads
from fp4gemm.format.layouts import ceil_div
from fp4gemm.precision import A4W4
from fp4gemm.problem import MoeProblem, precision_of

# moe_gate_up.cu's Exchange: a token of a warpgroup's rows in fp32, padded against bank conflicts.
_EXCHANGE_TOKEN_BYTES = (WGMMA_ROWS + 4) * 4
# sums.cuh's SharedSums has four columns in fp32 to pad each eight.
_SUM_PADDING_BYTES = 2
# down_tile.cuh's EpilogueMetadata: for each token, for each weight row, and for the tile.
_TOKEN_BYTES, _ROW_BYTES, _TILE_BYTES = 12, 2, 16
_MOST_SCATTERED_TOKENS = 48
# One warp prepares a row up to the first size, and needs only 32 registers a thread up to the second.
_WARP_ROW_BYTES, _SHORT_ROW_BYTES = 4096, 1024


class GateUpPipeline(Pipeline):
    """A whole producer warpgroup gathers each tile's tokens."""

    # Its result is rounded again, and with more it would stop being exact on ordinary data.
    most_fp8_steps = 2

    @property
    def producer_warps(self) -> int:
        return WARPGROUP_WARPS

    @property
    def exchange_tokens(self) -> int:
        """Twice as many halve the epilogue's barriers, where the ring has left the room."""
        room = shared_limit(self.resident) - self.ring_bytes - 2 * self.stages * MBARRIER_BYTES
        return 64 if self.block_m > 64 and self.groups * 64 * _EXCHANGE_TOKEN_BYTES <= room else 32

    @property
    def epilogue_bytes(self) -> int:
        return self.groups * self.exchange_tokens * _EXCHANGE_TOKEN_BYTES

    @property
    def producer_registers(self) -> int:
        return 56  # they hold the offsets of the gathered rows


@dataclass(frozen=True)
class DownPipeline(Pipeline):
    shared_sums: bool = False
    joint_sums: bool = False
    chunk: int = 0

    @property
    def metadata_bytes(self) -> int:
        slots = ceil_div(self.stages, self.tile_stages) + self.teams
        return slots * (_TOKEN_BYTES * self.block_m + _ROW_BYTES * self.block_n + _TILE_BYTES)


class DownSumsPipeline(DownPipeline):
    """moe_down.cu, whose consumer warps have an ordered barrier each."""

    @property
    def epilogue_bytes(self) -> int:
        sums = (4 * self.chunk + _SUM_PADDING_BYTES) * self.block_n if self.shared_sums else 0
        return self.metadata_bytes + MBARRIER_BYTES * WARPGROUP_WARPS * self.groups + sums

    @property
    def producer_warps(self) -> int:
        return 3 if self.joint_sums else 2  # the third is add_order.cuh's relay


class DownRowsPipeline(DownPipeline):
    """moe_down_rows.cu."""

    @property
    def epilogue_bytes(self) -> int:
        return self.metadata_bytes

    def fault(self) -> str | None:
        if self.teams > 1:
            return "teams take turns at the sums, and with down_turns 0 there are none"
        if self.shared_sums:
            return "shared_sums says where the sums are, and with down_turns 0 there are none"
        return super().fault()


@dataclass(frozen=True)
class PrepareBlock:
    """moe_prepare.cu. With `overlap` it has SMs of its own, which `resident` blocks fill. Else that is 0."""

    threads: int
    row_threads: int
    resident: int

    @classmethod
    def of(cls, problem: MoeProblem, down: Pipeline, overlap: bool) -> Self:
        # Each thread takes 16 values at a time from codes, and otherwise 8.
        nbytes = down.k * (1 if keeps_codes(problem, down) else 2)
        if nbytes > _WARP_ROW_BYTES:
            threads = row_threads = token_threads(nbytes // 2, 256)
        else:
            threads, row_threads = 1024 if overlap else 256, WARP_THREADS
        sm_threads = 2048 if nbytes <= _SHORT_ROW_BYTES else 1024
        return cls(threads, row_threads, sm_threads // threads if overlap else 0)


def keeps_codes(problem: MoeProblem, down: Pipeline) -> bool:
    """Whether the intermediate is MXFP4 between the launches, and not 16-bit values."""
    return down.fp8 and precision_of(problem) is A4W4


def gate_up_prepares(up: Pipeline) -> bool:
    """Whether gate/up writes the down GEMM's tokens itself, as intermediate.cuh's `store_prepared`."""
    return not up.fp8 and up.block_m <= _MOST_SCATTERED_TOKENS


def two_stage_fault(problem: MoeProblem, config: Mapping[str, Any]) -> str | None:
    for name, pipeline in ("gate/up", gate_up_pipeline), ("down", down_pipeline):
        if fault := pipeline(problem, config).fault():
            return f"in the {name} kernel, {fault}"
    if config["joint_sums"] and (
        config["down_turns"] < 2 or config["down_teams"] > 1 or config["shared_sums"]
    ):
        return "joint_sums needs at least two down_turns, one team, and no shared_sums"
    if config["overlap"] and config["down_turns"] == 0:
        return "overlap starts the down kernel on some SMs, and with down_turns 0 it needs them all"
    if config["overlap"] and config["up_resident"] > 1:
        return "overlap hands over an SM when its gate/up block ends, so up_resident must be 1"
    return None


def gate_up_pipeline(problem: MoeProblem, config: Mapping[str, Any]) -> GateUpPipeline:
    return GateUpPipeline.of(problem, problem.k, _options_of("up_", config))


def down_pipeline(problem: MoeProblem, config: Mapping[str, Any]) -> Pipeline:
    kind = DownRowsPipeline if config.get("down_turns") == 0 else DownSumsPipeline
    return kind.of(problem, problem.n, _options_of("down_", config))


def _options_of(prefix: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """One GEMM's own options, without their prefix, beside the rest."""
    return {name.removeprefix(prefix): value for name, value in config.items()}
