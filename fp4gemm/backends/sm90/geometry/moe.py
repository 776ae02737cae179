"""The blocks of `two_stage`'s two GEMMs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fp4gemm.backends.sm90.geometry.chip import MBARRIER_BYTES, WARPGROUP_WARPS, WGMMA_ROWS
from fp4gemm.backends.sm90.geometry.pipeline import Pipeline
from fp4gemm.format.layouts import ceil_div
from fp4gemm.problem import MoeProblem

# moe_gate_up.cu's Exchange: 32 tokens of a warpgroup's rows in fp32, padded against bank conflicts.
_EXCHANGE_BYTES = 32 * (WGMMA_ROWS + 4) * 4
# down_tile.cuh's EpilogueMetadata: for each token, for each weight row, and for the tile.
_TOKEN_BYTES, _ROW_BYTES, _TILE_BYTES = 12, 2, 16


class GateUpPipeline(Pipeline):
    """A whole producer warpgroup gathers each tile's tokens."""

    producer_warps = WARPGROUP_WARPS
    # Its result is rounded again, and with more it would stop being exact on ordinary data.
    most_fp8_steps = 2

    @property
    def epilogue_bytes(self) -> int:
        return self.groups * _EXCHANGE_BYTES

    @property
    def producer_registers(self) -> int:
        return 56  # they hold the offsets of the gathered rows


@dataclass(frozen=True)
class DownPipeline(Pipeline):
    shared_sums: bool = False
    chunk: int = 0

    @property
    def metadata_bytes(self) -> int:
        slots = ceil_div(self.stages, self.tile_stages) + self.teams
        return slots * (_TOKEN_BYTES * self.block_m + _ROW_BYTES * self.block_n + _TILE_BYTES)


class DownSumsPipeline(DownPipeline):
    """moe_down.cu, whose consumer warps have an ordered barrier each."""

    @property
    def epilogue_bytes(self) -> int:
        sums = 4 * self.chunk * self.block_n if self.shared_sums else 0
        return self.metadata_bytes + MBARRIER_BYTES * WARPGROUP_WARPS * self.groups + sums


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


def gate_up_pipeline(problem: MoeProblem, config: Mapping[str, Any]) -> Pipeline:
    return GateUpPipeline.of(problem, problem.k, _options_of("up_", config))


def down_pipeline(problem: MoeProblem, config: Mapping[str, Any]) -> Pipeline:
    kind = DownRowsPipeline if config.get("down_turns") == 0 else DownSumsPipeline
    return kind.of(problem, problem.n, _options_of("down_", config))


def _options_of(prefix: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """One GEMM's own options, without their prefix, beside the rest."""
    return {name.removeprefix(prefix): value for name, value in config.items()}
