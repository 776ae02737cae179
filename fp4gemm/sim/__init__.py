"""A simulator of gfx950 (MI355X) machine code, and a clock that estimates its time. See docs/simulator.md."""

from fp4gemm.sim.aiter_kernels import fetch_aiter_kernels
from fp4gemm.sim.clock.chip import CLOCK_ERRORS, ClockError
from fp4gemm.sim.clock.estimate import Estimate, KernelEstimate
from fp4gemm.sim.context import gfx950
from fp4gemm.sim.errors import (
    MissingBarrier,
    MissingTool,
    MissingWait,
    OutOfBounds,
    SimulationError,
    UnsupportedInstruction,
)
from fp4gemm.sim.report import Launch, Run
from fp4gemm.sim.resources import COMPUTE_UNITS, LDS_LIMIT, InstructionCounts, Resources

__all__ = [
    "CLOCK_ERRORS",
    "COMPUTE_UNITS",
    "LDS_LIMIT",
    "ClockError",
    "Estimate",
    "InstructionCounts",
    "KernelEstimate",
    "Launch",
    "MissingBarrier",
    "MissingTool",
    "MissingWait",
    "OutOfBounds",
    "Resources",
    "Run",
    "SimulationError",
    "UnsupportedInstruction",
    "fetch_aiter_kernels",
    "gfx950",
]
