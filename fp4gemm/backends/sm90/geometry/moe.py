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
from fp4gemm.format.layouts import ceil_div, round_up
from fp4gemm.precision import A4W4
from fp4gemm.problem import MoeProblem, precision_of

# moe_gate_up.cu's Exchange: a token of a warpgroup's rows in fp32, padded against bank conflicts.
_EXCHANGE_TOKEN_BYTES = (WGMMA_ROWS + 4) * 4
# sums.cuh's SharedSums has four columns in fp32 to pad each eight.
_SUM_PADDING_BYTES = 2
# down_tile.cuh's EpilogueMetadata: for each token, for each weight row, and for the tile.
_TOKEN_BYTES, _ROW_BYTES, _TILE_BYTES = 12, 2, 16
_MOST_SCATTERED_TOKENS = 48
SORT_THREADS = 512
_SORTING_BLOCKS = 16  # at least, if there are experts enough: each scatters its own rows
# moe_down_rows.cu's Staging, which starts on a line: a row's scales in a plane, and what it says of the job.
_LINE_BYTES, _ROW_SCALE_BYTES, _STAGED_JOB_BYTES = 128, 4, 32
# One warp prepares a row up to the first size, and needs only 32 registers a thread up to the second.
_WARP_ROW_BYTES, _SHORT_ROW_BYTES = 4096, 1024
# The options that only moe_down.cu has, with the values that moe_down_rows.cu takes.
SUMS_OPTIONS = {"down_turns": 1, "down_teams": 1, "shared_sums": False, "joint_sums": False, "overlap": False}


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


@dataclass(frozen=True)
class DownRowsPipeline(DownPipeline):
    """moe_down_rows.cu."""

    fp32_partials: bool = False

    @property
    def epilogue_bytes(self) -> int:
        ring = self.ring_bytes + 2 * self.stages * MBARRIER_BYTES
        row_bytes = (4 if self.fp32_partials else 2) * WGMMA_ROWS + _ROW_SCALE_BYTES
        staging = self.groups * self.block_m * row_bytes + _STAGED_JOB_BYTES
        return round_up(ring + self.metadata_bytes, _LINE_BYTES) - ring + staging


@dataclass(frozen=True)
class SortBlock:
    """moe_sort.cu. A sorting block has a warp for each of its own experts, and any other prepares tokens."""

    own_experts: int
    row_threads: int

    @classmethod
    def of(cls, problem: MoeProblem, config: Mapping[str, Any]) -> Self:
        """Many tokens need more sorting blocks, and more loads in flight from each thread of the rest."""
        many = config["down"] == "rows"
        own_experts = ceil_div(problem.experts, _SORTING_BLOCKS)
        row_threads = SORT_THREADS
        if many:
            own_experts = max(min(own_experts, 4), ceil_div(problem.experts, 4 * _SORTING_BLOCKS))
            row_threads = min(
                max(1 << (ceil_div(problem.k, 32) - 1).bit_length(), WARP_THREADS), SORT_THREADS
            )
        return cls(min(own_experts, SORT_THREADS // WARP_THREADS), row_threads)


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
    if config["down"] == "rows":
        for option, neutral in SUMS_OPTIONS.items():
            if config[option] != neutral:
                return f"{option} is an option of the down kernel 'sums', and down is 'rows'"
    if config["overlap"] and config["up_resident"] > 1:
        return "overlap hands over an SM when its gate/up block ends, so up_resident must be 1"
    return None


def gate_up_pipeline(problem: MoeProblem, config: Mapping[str, Any]) -> GateUpPipeline:
    return GateUpPipeline.of(problem, problem.k, options_of("up_", config))


def down_pipeline(problem: MoeProblem, config: Mapping[str, Any]) -> DownPipeline:
    kind = DownRowsPipeline if config["down"] == "rows" else DownSumsPipeline
    return kind.of(problem, problem.n, options_of("down_", config))


def options_of(prefix: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """One GEMM's own options, without their prefix, beside the rest."""
    return {name.removeprefix(prefix): value for name, value in config.items()}
