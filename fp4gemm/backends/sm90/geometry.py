"""The threads, registers and shared memory that a config needs. Plain arithmetic, shared with the router."""

import functools
from dataclasses import dataclass, replace

from fp4gemm.backends.sm90.layout import PIECE_BYTES, STEP
from fp4gemm.format.layouts import ceil_div, round_up

SM_SHARED_BYTES = 228 * 1024
RESERVED_SHARED_BYTES = 1024  # by the system, for each block
REGISTERS_PER_LANE = 512  # shared by the warps on one of an SM's four schedulers
WIDEST_WGMMA = 160
EXCHANGE_BYTES = 32 * 68 * 4  # for each warpgroup of the gate/up kernel
MOST_STAGES = 32
# Steps that the FP8 tensor cores may sum alone. More would lose over 1e-3 on outliers, and in the gate/up
# GEMM, whose result is rounded again, would stop being exact on ordinary data.
MOST_FP8_STEPS, MOST_GATE_UP_FP8_STEPS = 4, 2


def inbox_bytes(fragments: int, local_parts: int, splits: int) -> int:
    """The shared memory of output.cuh's SplitSum."""
    parts = local_parts * splits
    return parts * ceil_div(fragments, splits) * 512 + 16 if parts > 1 else 0


def shared_limit(resident: int) -> int:
    return SM_SHARED_BYTES // resident - RESERVED_SHARED_BYTES


@dataclass(frozen=True)
class Pipeline:
    """One wgmma kernel's block, as ring.cuh and k_loop.cuh describe it."""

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
    role: str = "gemm"  # or "fused" for split_k, or "up", "down" or "down_rows" in a MoE layer
    pace: int = 0
    teams: int = 1

    @property
    def gather(self) -> bool:
        return self.role == "up"

    @property
    def groups_n(self) -> int:
        return self.block_n // 64

    @property
    def groups(self) -> int:
        return self.groups_n * self.groups_k * self.teams

    @property
    def tile_stages(self) -> int:
        return round_up(ceil_div(self.k, STEP * self.steps * self.groups_k * self.splits), self.batch)

    @property
    def is_split(self) -> bool:
        return self.splits * self.groups_k > 1

    @property
    def fused(self) -> bool:
        return self.role == "fused"

    @property
    def width(self) -> int:
        """Of the wgmma, which takes at least eight tokens."""
        return max(self.block_m, 8)

    @property
    def staged_steps(self) -> int:
        return self.tile_stages * self.steps * self.groups_k if self.fused else ceil_div(self.k, STEP)

    @property
    def warp_runs(self) -> int:
        """The 16-byte loads of x that each thread of a fused block holds."""
        return ceil_div(self.block_m * ceil_div(self.staged_steps, 2), 4 * self.groups) if self.fused else 0

    @property
    def ring_bytes(self) -> int:
        tokens = (
            (self.tile_stages if self.fused else self.stages) * self.width * STEP * (1 if self.fp8 else 2)
        )
        weights = self.stages * 2 * self.groups_n * PIECE_BYTES
        return self.steps * self.groups_k * (tokens + weights) + 16 * self.stages

    @property
    def epilogue_bytes(self) -> int:
        if self.gather:
            return self.groups * EXCHANGE_BYTES
        if self.role in ("down", "down_rows"):
            notes = 12 * self.block_m + 2 * self.block_n + 16
            batons = 32 * self.groups if self.role == "down" else 0
            return (ceil_div(self.stages, self.tile_stages) + self.teams) * notes + batons
        notes = self.width * (12 + 4 * self.staged_steps) if self.fused else 0
        return inbox_bytes(self.width // 8 * self.block_n // 16, self.groups_k, self.splits) + notes

    @property
    def shared_bytes(self) -> int:
        return self.ring_bytes + self.epilogue_bytes

    @property
    def fewest_stages(self) -> int:
        """With fewer, the multiplying warps would wait for a slot that they hold themselves."""
        if self.teams > 1:
            return self.teams * self.tile_stages
        return min(self.batch * (1 + self.ahead), self.tile_stages)

    @functools.cache  # noqa: B019  (there are few distinct pipelines)
    def with_deepest_ring(self) -> "Pipeline":
        one_tile = self.fused or (self.is_split and not self.gather)
        useful = min(self.tile_stages, MOST_STAGES) if one_tile else MOST_STAGES
        rings = (replace(self, stages=stages) for stages in range(useful, self.fewest_stages, -1))
        fitting = (ring for ring in rings if ring.shared_bytes <= shared_limit(self.resident))
        return next(fitting, replace(self, stages=self.fewest_stages))

    @property
    def _wgmma_sums(self) -> int:
        return self.block_m // (4 if self.block_m > WIDEST_WGMMA else 2)

    @property
    def registers_needed(self) -> int:
        fp8_sums = self._wgmma_sums if self.fp8 else 0
        fragments = self.steps * self.batch * (1 + self.ahead) * (16 if self.fp8 else 32)
        return max(self.block_m // 2 + fp8_sums + fragments, 6 * self.warp_runs) + 16

    @property
    def _even_registers(self) -> int:
        warps = (4 * self.groups + (4 if self.gather else 2)) * self.resident
        return min(REGISTERS_PER_LANE // ceil_div(warps, 4) // 8 * 8, 255)

    @property
    def loader_registers(self) -> int:
        return 56 if self.gather else 24 if self.block_m > WIDEST_WGMMA else 32 if self.groups == 4 else 40

    @property
    def _launch_registers(self) -> int:
        return REGISTERS_PER_LANE // ((self.groups + 1) * self.resident) // 8 * 8

    @property
    def multiplier_registers(self) -> int:
        """What the multiplying warps take from the loading ones, or 0 if an even share will do."""
        pool = (self.groups + 1) * self._launch_registers - self.loader_registers
        taken = min(pool // self.groups // 8 * 8, 240)
        # ptxas fits each single wgmma into the registers that a thread starts with.
        can_trade = not self.fused and self._launch_registers >= self._wgmma_sums + 30
        return taken if can_trade and self.registers_needed + 36 > self._even_registers < taken else 0

    @property
    def threads(self) -> int:
        return 128 * self.groups + (
            128 if self.multiplier_registers or self.gather else 32 if self.fused else 64
        )

    @property
    def is_cramped(self) -> bool:
        """It fits, but has too few stages to load while it multiplies, or so few registers that it spills."""
        tight = self.registers_needed + 12 > (self.multiplier_registers or self._even_registers) < 240
        one_tile_loaded = self.role in ("gemm", "fused") and self.stages >= self.tile_stages
        return tight or not (one_tile_loaded or self.stages >= (2 if self.width > 64 else 3))

    def fault(self) -> str | None:
        """Why no kernel can have this shape, or None."""
        registers = self.multiplier_registers or self._even_registers
        if self.groups > 4:
            return f"it has {self.groups} multiplying warpgroups, and the most is 4"
        if self.role == "down_rows" and self.teams > 1:
            return "teams take turns at the sums, and with down_turns 0 there are none"
        most_steps = MOST_GATE_UP_FP8_STEPS if self.gather else MOST_FP8_STEPS
        if self.fp8 and self.steps * self.batch > most_steps:
            return (
                f"it sums {self.steps * self.batch} steps at once, and FP8 sums are accurate to {most_steps}"
            )
        if self.ahead and self.tile_stages == self.batch:
            return "ahead needs a second batch to decode, and K has only one"
        if self.registers_needed > registers:
            return f"it needs about {self.registers_needed} registers a thread, and has {registers}"
        if self.stages < self.fewest_stages:
            return f"it has {self.stages} stages, and its batches hold {self.fewest_stages} at once"
        if self.shared_bytes > shared_limit(self.resident):
            return (
                f"it needs {self.shared_bytes} bytes of shared memory, and has {shared_limit(self.resident)}"
            )
        return None
