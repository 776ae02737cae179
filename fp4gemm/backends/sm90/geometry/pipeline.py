"""What every wgmma kernel's block has: producers, a ring of stages, and consumer warpgroups (ring.cuh)."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

from fp4gemm.backends.sm90.geometry.chip import (
    FRAGMENT_TOKENS,
    MBARRIER_BYTES,
    REGISTERS_PER_LANE,
    WARP_THREADS,
    WARPGROUP_THREADS,
    WARPGROUP_WARPS,
    WGMMA_ROWS,
    register_share,
    shared_limit,
    thread_registers,
)
from fp4gemm.backends.sm90.layout import PIECE_BYTES, STEP, STRIP_ROWS
from fp4gemm.format.layouts import ceil_div, round_up
from fp4gemm.problem import Problem, precision_of

MOST_STAGES = 32
MOST_CONSUMER_GROUPS = 4
# Weights in flight beyond this much for each SM only lengthen the memory's queues.
USEFUL_WEIGHT_BYTES = 72 * 1024
# A tile of more tokens is multiplied in two slices (k_loop.cuh).
MOST_WGMMA_TOKENS = 160
WGMMA_WIDTHS = (8, *range(16, MOST_WGMMA_TOKENS + 1, 16))
# A consumer's registers for addresses and counters; the room that it needs beyond all that so as not to
# spill; the room under which it takes the producers' registers; and the most that setmaxnreg then gives it.
_BOOKKEEPING_REGISTERS, _SPILL_MARGIN, _SETMAXNREG_MARGIN, _MOST_CONSUMER_REGISTERS = 16, 12, 36, 240
# ptxas fits each wgmma, with this many besides its accumulators, into what a thread starts with.
_WGMMA_REGISTERS = 30
_NARROWEST_WGMMA_REGISTERS = _WGMMA_REGISTERS + WGMMA_ROWS * FRAGMENT_TOKENS // WARPGROUP_THREADS


@dataclass(frozen=True)
class Pipeline:
    """Each kernel has a subclass. The fields after `fp8` are the options of docs/hopper.md."""

    # Steps that the FP8 tensor cores may sum alone. More would lose over 1e-3 on outliers.
    most_fp8_steps: ClassVar[int] = 4

    k: int
    fp8: bool
    block_m: int
    block_n: int
    steps: int
    ahead: bool = False
    resident: int = 1
    stages: int = 0
    groups_k: int = 1
    batch: int = 1
    splits: int = 1
    pace: int = 0
    teams: int = 1

    @classmethod
    def of(cls, problem: Problem, k: int, config: Mapping[str, Any]) -> Self:
        """Without `stages` in the config, the ring is the deepest that fits."""
        options = {field.name: config[field.name] for field in fields(cls) if field.name in config}
        pipeline = cls(k, **options | {"fp8": precision_of(problem).quantizes and config.get("fp8", False)})
        return pipeline if pipeline.stages else pipeline._with_deepest_ring()

    def fault(self) -> str | None:
        """Why no kernel can have this shape, or None."""
        if self.groups > MOST_CONSUMER_GROUPS:
            return f"it has {self.groups} consumer warpgroups, and the most is {MOST_CONSUMER_GROUPS}"
        if self.fp8 and (summed := self.steps * self.batch) > self.most_fp8_steps:
            return f"it sums {summed} steps at once, and FP8 sums are accurate to {self.most_fp8_steps}"
        if self.ahead and self.tile_stages == self.batch:
            return "ahead needs a second batch to decode, and K has only one"
        if (needed := max(self.registers_needed, _NARROWEST_WGMMA_REGISTERS)) > self._registers:
            return f"it needs about {needed} registers a thread, and has {self._registers}"
        if self.stages < self.fewest_stages:
            return f"it has {self.stages} stages, and its batches hold {self.fewest_stages} at once"
        if self.shared_bytes > (limit := shared_limit(self.resident)):
            return f"it needs {self.shared_bytes} bytes of shared memory, and has {limit}"
        return None

    @property
    def is_cramped(self) -> bool:
        """It fits, but has too few stages to load while it multiplies, or so few registers that it spills."""
        spills = self.registers_needed + _SPILL_MARGIN > self._registers < _MOST_CONSUMER_REGISTERS
        return spills or self.stages < self.comfortable_stages

    # The tile

    @property
    def groups_n(self) -> int:
        return self.block_n // WGMMA_ROWS

    @property
    def groups(self) -> int:
        """Consumer warpgroups."""
        return self.groups_n * self.groups_k * self.teams

    @property
    def producer_warps(self) -> int:
        return 2

    @property
    def threads(self) -> int:
        # setmaxnreg acts on whole warpgroups.
        producers = WARPGROUP_THREADS if self.consumer_registers else WARP_THREADS * self.producer_warps
        return WARPGROUP_THREADS * self.groups + producers

    @property
    def width(self) -> int:
        """The tokens of a wgmma."""
        return max(self.block_m, FRAGMENT_TOKENS)

    @property
    def tile_stages(self) -> int:
        return round_up(ceil_div(self.k, STEP * self.steps * self.groups_k * self.k_splits), self.batch)

    @property
    def k_splits(self) -> int:
        """The blocks of a cluster that divide K."""
        return self.splits

    @property
    def promotes(self) -> bool:
        """Whether each batch's FP8 sum is added to an fp32 one. A short K needs no second sum."""
        return self.fp8 and self.tile_stages * self.steps > self.most_fp8_steps

    @property
    def token_steps(self) -> int:
        """The length of a prepared token."""
        return ceil_div(self.k, STEP)

    # Shared memory

    @property
    def shared_bytes(self) -> int:
        return self.ring_bytes + 2 * self.stages * MBARRIER_BYTES + self.epilogue_bytes

    @property
    def ring_bytes(self) -> int:
        tokens = self.token_stages * self.steps * self.groups_k * self.width * STEP * self.operand_bytes
        return tokens + self.stages * self.stage_weight_bytes

    @property
    def operand_bytes(self) -> int:
        return 1 if self.fp8 else 2

    @property
    def stage_weight_bytes(self) -> int:
        return self.steps * self.groups_k * self.block_n // STRIP_ROWS * PIECE_BYTES

    @property
    def token_stages(self) -> int:
        return self.stages

    @property
    def epilogue_bytes(self) -> int:
        raise NotImplementedError

    @property
    def fewest_stages(self) -> int:
        """With fewer, a team would wait for a slot that it holds itself, or two laps early."""
        held, skipped = self.batch * (1 + self.ahead), (self.teams - 1) * self.tile_stages
        return max(min(held, self.tile_stages), skipped // 2 + 1)

    @property
    def comfortable_stages(self) -> int:
        """Enough to hide a load. A stage of over 64 tokens takes long enough for two to do."""
        return max(2 if self.width > 64 else 3, self.teams * self.tile_stages if self.teams > 1 else 0)

    @property
    def most_useful_stages(self) -> int:
        return MOST_STAGES

    @functools.cache  # noqa: B019  (there are few distinct pipelines)
    def _with_deepest_ring(self) -> Self:
        depths = range(self.most_useful_stages, self.fewest_stages, -1)
        rings = (replace(self, stages=stages) for stages in depths)
        fitting = (ring for ring in rings if ring.shared_bytes <= shared_limit(self.resident))
        return next(fitting, replace(self, stages=self.fewest_stages))

    # Registers, for each thread

    @property
    def registers_needed(self) -> int:
        return self.live_registers + _BOOKKEEPING_REGISTERS

    @property
    def live_registers(self) -> int:
        """The fp32 accumulators, those of the FP8 wgmma, and the decoded weights."""
        accumulators = WGMMA_ROWS * self.block_m // WARPGROUP_THREADS
        step_of_weights = WGMMA_ROWS * STEP * self.operand_bytes // 4 // WARPGROUP_THREADS
        decoded = self.steps * self.batch * (1 + self.ahead) * step_of_weights
        return accumulators + self._wgmma_accumulators * self.promotes + decoded

    @property
    def producer_registers(self) -> int:
        """What producers keep when consumers take the rest. The largest tiles and blocks need every one."""
        return 24 if self.block_m > MOST_WGMMA_TOKENS else 32 if self.groups == MOST_CONSUMER_GROUPS else 40

    @property
    def consumer_registers(self) -> int:
        """What setmaxnreg gives the consumers, or 0 if an even share will do."""
        at_launch = register_share(REGISTERS_PER_LANE, (self.groups + 1) * self.resident)
        pool = (self.groups + 1) * at_launch - self.producer_registers
        taken = min(register_share(pool, self.groups), _MOST_CONSUMER_REGISTERS)
        pays = self.registers_needed + _SETMAXNREG_MARGIN > self._even_registers < taken
        return taken if pays and at_launch >= self._wgmma_accumulators + _WGMMA_REGISTERS else 0

    @property
    def _wgmma_accumulators(self) -> int:
        sliced = self.block_m > MOST_WGMMA_TOKENS
        tokens = round_up(self.block_m // 2, FRAGMENT_TOKENS) if sliced else self.block_m
        return WGMMA_ROWS * tokens // WARPGROUP_THREADS

    @property
    def _even_registers(self) -> int:
        return thread_registers((WARPGROUP_WARPS * self.groups + self.producer_warps) * self.resident)

    @property
    def _registers(self) -> int:
        return self.consumer_registers or self._even_registers


def token_threads(k: int, most: int) -> int:
    """The fewest threads that prepare a token in as few rounds as `most`, and in eight if they can."""
    octets = round_up(k, STEP) // 8
    rounds = ceil_div(octets, min(max(most, round_up(ceil_div(octets, 8), 32)), 1024))
    return round_up(ceil_div(octets, rounds), 32)
