"""The blocks of `per_slot`'s two launches, which are `split_k`'s with other tokens."""

import itertools
from collections.abc import Mapping
from typing import Any, Self

from fp4gemm.backends.sm90.geometry.chip import FRAGMENT_TOKENS, WGMMA_ROWS
from fp4gemm.backends.sm90.geometry.dense import FusedPipeline
from fp4gemm.backends.sm90.geometry.moe import GateUpPipeline, options_of
from fp4gemm.backends.sm90.geometry.pipeline import MOST_CONSUMER_GROUPS, MOST_STAGES, USEFUL_WEIGHT_BYTES
from fp4gemm.format.layouts import ceil_div
from fp4gemm.problem import MoeProblem


class SlotPipeline(FusedPipeline):
    @classmethod
    def fitted(cls, problem: MoeProblem, k: int, options: Mapping[str, Any], resident: int) -> Self:
        """With the longest batch that lets that many blocks share an SM, or else as many as can."""
        loops = itertools.product(range(resident, 0, -1), (2, 1))
        pipelines = [
            cls.of(problem, k, {**options, "resident": count, "steps": steps}) for count, steps in loops
        ]
        sound = (pipeline for pipeline in pipelines if not pipeline.fault())
        return min(sound, key=lambda pipeline: pipeline.is_cramped, default=pipelines[-1])


class SlotGateUpPipeline(SlotPipeline):
    """slot_gate_up.cu."""

    most_fp8_steps = GateUpPipeline.most_fp8_steps

    @property
    def most_useful_stages(self) -> int:
        return min(self.tile_stages, max(ceil_div(USEFUL_WEIGHT_BYTES, self.stage_weight_bytes), 3))


class SlotDownPipeline(SlotPipeline):
    """slot_down.cu. Its cluster divides a token's slots, and a block's tokens are its `block_m` slots."""

    k_splits = 1

    def fault(self) -> str | None:
        if self.block_m > FRAGMENT_TOKENS:
            return f"a block has {self.block_m} slots, and the most is {FRAGMENT_TOKENS}"
        return super().fault()

    @property
    def most_useful_stages(self) -> int:
        return min(self.block_m * self.tile_stages, MOST_STAGES)


def slot_gate_up_pipeline(problem: MoeProblem, config: Mapping[str, Any]) -> SlotGateUpPipeline:
    """It leaves half of each SM to the second launch, which loads its weights meanwhile."""
    return SlotGateUpPipeline.fitted(problem, problem.k, {**options_of("up_", config), "block_m": 1}, 2)


def slot_down_pipeline(problem: MoeProblem, config: Mapping[str, Any]) -> SlotDownPipeline:
    options = {**options_of("down_", config), "block_m": ceil_div(problem.top_k, config["down_splits"])}
    groups = options["block_n"] // WGMMA_ROWS * options["groups_k"]
    return SlotDownPipeline.fitted(problem, problem.n, options, max(MOST_CONSUMER_GROUPS // groups, 1))


def per_slot_fault(problem: MoeProblem, config: Mapping[str, Any]) -> str | None:
    for name, pipeline in ("gate/up", slot_gate_up_pipeline), ("down", slot_down_pipeline):
        if fault := pipeline(problem, config).fault():
            return f"in the {name} kernel, {fault}"
    return None
