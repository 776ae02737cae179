"""The threads, registers and shared memory that a config needs. Plain arithmetic, shared with the router."""

from dataclasses import dataclass, replace

from fp4gemm.format.hopper_layout import PIECE_BYTES, STEP
from fp4gemm.format.layouts import ceil_div, round_up

SM_SHARED_BYTES = 228 * 1024
RESERVED_SHARED_BYTES = 1024  # by the system, for each block
REGISTERS_PER_LANE = 512  # shared by the warps on one of an SM's four schedulers
WIDEST_WGMMA = 160
EXCHANGE_BYTES = 32 * 68 * 4  # for each warpgroup of the gate/up kernel
MOST_STAGES = 32
MOST_FP8_STEPS = 4  # summed by the FP8 tensor cores alone; more would lose over 1e-3 on outliers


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
    ahead: bool
    resident: int = 1
    stages: int = 0
    groups_k: int = 1
    batch: int = 1
    splits: int = 1
    multicast: int = 1
    gather: bool = False

    @property
    def groups_n(self) -> int:
        return self.block_n // 64

    @property
    def groups(self) -> int:
        return self.groups_n * self.groups_k

    @property
    def tile_stages(self) -> int:
        return round_up(ceil_div(self.k, STEP * self.steps * self.groups_k * self.splits), self.batch)

    @property
    def is_split(self) -> bool:
        return self.splits * self.groups_k > 1

    @property
    def stage_bytes(self) -> int:
        step_bytes = self.block_m * STEP * (1 if self.fp8 else 2) + 2 * self.groups_n * PIECE_BYTES
        return self.steps * self.groups_k * step_bytes + 16

    @property
    def epilogue_bytes(self) -> int:
        if self.gather:
            return self.groups_n * EXCHANGE_BYTES
        return inbox_bytes(self.block_m // 8 * self.block_n // 16, self.groups_k, self.splits)

    @property
    def shared_bytes(self) -> int:
        return self.stages * self.stage_bytes + self.epilogue_bytes

    @property
    def fewest_stages(self) -> int:
        """With fewer, the multiplying warps would wait for a slot that they hold themselves."""
        return min(self.batch * (1 + self.ahead), self.tile_stages)

    def with_deepest_ring(self) -> "Pipeline":
        fitting = (shared_limit(self.resident) - self.epilogue_bytes) // self.stage_bytes
        useful = min(self.tile_stages, MOST_STAGES) if self.is_split else MOST_STAGES
        return replace(self, stages=max(min(fitting, useful), self.fewest_stages))

    @property
    def registers_needed(self) -> int:
        fp8_sums = self.block_m // (4 if self.block_m > WIDEST_WGMMA else 2) if self.fp8 else 0
        fragments = self.steps * self.batch * (1 + self.ahead) * (16 if self.fp8 else 32)
        return self.block_m // 2 + fp8_sums + fragments + 16

    @property
    def _even_registers(self) -> int:
        warps = (4 * self.groups + 2 + self.gather) * self.resident
        return min(REGISTERS_PER_LANE // ceil_div(warps, 4) // 8 * 8, 255)

    @property
    def loader_registers(self) -> int:
        return 56 if self.gather else 24 if self.block_m > WIDEST_WGMMA else 40

    @property
    def multiplier_registers(self) -> int:
        """What the multiplying warps take from the loading ones, or 0 if an even share will do."""
        at_launch = REGISTERS_PER_LANE // ((self.groups + 1) * self.resident) // 8 * 8
        taken = min(((self.groups + 1) * at_launch - self.loader_registers) // self.groups // 8 * 8, 240)
        return taken if self.registers_needed + 36 > self._even_registers < taken else 0

    @property
    def threads(self) -> int:
        return 128 * self.groups + (128 if self.multiplier_registers else 96 if self.gather else 64)

    def fault(self) -> str | None:
        """Why no kernel can have this shape, or None."""
        registers = self.multiplier_registers or self._even_registers
        if self.groups > 4:
            return f"it has {self.groups} multiplying warpgroups, and the most is 4"
        if self.fp8 and self.steps * self.batch > MOST_FP8_STEPS:
            return f"steps x batch is {self.steps * self.batch}, and FP8 sums stay accurate up to {MOST_FP8_STEPS}"
        if self.registers_needed > registers:
            return f"it needs about {self.registers_needed} registers a thread, and has {registers}"
        if self.stages < self.fewest_stages:
            return f"it has {self.stages} stages, and its batches hold {self.fewest_stages} at once"
        if self.shared_bytes > shared_limit(self.resident):
            return (
                f"it needs {self.shared_bytes} bytes of shared memory, and has {shared_limit(self.resident)}"
            )
        if self.multicast > 1 and (self.is_split or self.block_m % 16):
            return "multicast needs K whole and block_m a multiple of 16"
        return None
