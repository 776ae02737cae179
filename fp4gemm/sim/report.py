"""The record of what was launched, and what it executed and moved."""

import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from fp4gemm.sim.clock.estimate import Estimate, KernelEstimate
from fp4gemm.sim.clock.records import Trace
from fp4gemm.sim.code_object import Kernel
from fp4gemm.sim.errors import SimulationError
from fp4gemm.sim.resources import InstructionCounts, Resources

if TYPE_CHECKING:
    from fp4gemm.sim.clock.memo import LaunchMemo


def extent(tensor: torch.Tensor) -> range:
    """The host addresses from a tensor's first byte to its last."""
    if tensor.numel() == 0:
        return range(0)
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())


class Traffic:
    """The bytes that one launch moved through one tensor argument, counted lane by lane."""

    def __init__(self, tensor: torch.Tensor) -> None:
        # Addresses are reused once a tensor is freed, so the storage's identity counts too.
        self._storage = weakref.ref(tensor.untyped_storage())
        self._extent = extent(tensor)
        self.read_by_width: Counter[int] = Counter()
        self.written = 0
        self.distinct_read = 0

    def concerns(self, tensor: torch.Tensor | None) -> bool:
        if tensor is None:
            return True
        own, other = self._extent, extent(tensor)
        return (
            self._storage() is tensor.untyped_storage() and own.start < other.stop and other.start < own.stop
        )


class _TrafficTotals:
    """Totals over the arguments that overlap `tensor`, or over all arguments."""

    def _traffic(self) -> list[Traffic]:
        raise NotImplementedError

    def load_widths(self, tensor: torch.Tensor | None = None) -> Counter[int]:
        """Bytes a lane -> the bytes read by loads of that width."""
        return sum((each.read_by_width for each in self._traffic() if each.concerns(tensor)), Counter())

    def bytes_read(self, tensor: torch.Tensor | None = None) -> int:
        return self.load_widths(tensor).total()

    def distinct_bytes_read(self, tensor: torch.Tensor | None = None) -> int:
        """What a perfect cache, emptied between launches, would fetch."""
        return sum(each.distinct_read for each in self._traffic() if each.concerns(tensor))

    def bytes_written(self, tensor: torch.Tensor | None = None) -> int:
        return sum(each.written for each in self._traffic() if each.concerns(tensor))


@dataclass
class Launch(_TrafficTotals):
    """One kernel launch. `instructions` counts an instruction once for each wave that executed it."""

    name: str
    grid: tuple[int, int, int]
    resources: Resources = field(repr=False)
    kernel: Kernel = field(repr=False)
    instructions: InstructionCounts = field(default_factory=InstructionCounts, repr=False)
    traffic: list[Traffic] = field(default_factory=list, repr=False)
    trace: Trace | None = field(default=None, repr=False)  # these two need `clock=True`
    estimate: KernelEstimate | None = field(default=None, repr=False)

    def _traffic(self) -> list[Traffic]:
        return self.traffic


@dataclass
class Run(_TrafficTotals):
    """Everything launched inside one `gfx950()` block."""

    execute: bool = True
    launches: list[Launch] = field(default_factory=list)
    clock: bool = False
    faults: list[SimulationError] = field(default_factory=list)  # what launches raised, even if it was caught
    autotuned: bool = False  # `triton.autotune` chose a config, by estimate
    memo: "LaunchMemo | None" = None  # earlier runs' estimates, for a run that does not execute

    @property
    def estimate(self) -> Estimate:
        if not self.clock:
            raise ValueError("this run has no estimate; open the block with gfx950(clock=True)")
        return Estimate(tuple(launch.estimate for launch in self.launches if launch.estimate))

    @property
    def instructions(self) -> InstructionCounts:
        total = InstructionCounts()
        for launch in self.launches:
            total.update(launch.instructions)
        return total

    def _traffic(self) -> list[Traffic]:
        return [each for launch in self.launches for each in launch.traffic]
