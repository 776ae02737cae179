"""Kernel constants and scratch memory that the dense and MoE launchers have in common."""

from dataclasses import fields
from typing import Any

import torch

from fp4gemm.activation import ACTIVATIONS, GELU_CUBIC, GELU_LINEAR, Activation
from fp4gemm.backends.sm90.compiler import config_header
from fp4gemm.backends.sm90.geometry.dense import DensePipeline, FusedPipeline, InPlacePipeline
from fp4gemm.backends.sm90.geometry.moe import GateUpPipeline
from fp4gemm.backends.sm90.geometry.pipeline import Pipeline
from fp4gemm.backends.sm90.layout import STEP
from fp4gemm.backends.sm90.runtime import KernelSpec
from fp4gemm.format.layouts import round_up
from fp4gemm.format.mxfp8 import MXFP8_SCALE_CARRY, MXFP8_SCALE_OFFSET
from fp4gemm.format.rounding import BLOCK, DEFAULT_ROUNDING, SCALE_CARRY
from fp4gemm.precision import A4W4, A8W4
from fp4gemm.problem import MoeProblem, Problem, precision_of

_MXFP4_SCALE_OFFSET = -2  # e2m1's largest values lie in the binade of 4
_FP8_OPERANDS = {A4W4: torch.float8_e5m2, A8W4: torch.float8_e4m3fn}


def rounding_constants(problem: Problem) -> dict[str, Any]:
    precision = precision_of(problem)
    rounding = problem.rounding if precision is A4W4 else DEFAULT_ROUNDING
    return {
        "DTYPE": problem.dtype,
        "ROTATE": problem.rotation is not None,
        "ACTIVATION_BITS": precision.activation_bits,
        "SCALE_CARRY": (MXFP8_SCALE_CARRY if precision is A8W4 else SCALE_CARRY[rounding.scale]) >> 16,
        "SCALE_OFFSET": MXFP8_SCALE_OFFSET if precision is A8W4 else _MXFP4_SCALE_OFFSET,
        "TIES_AWAY": rounding.ties == "away",
    }


def activation_constants(activation: Activation) -> dict[str, Any]:
    """Every activation's parameters are defined. Those that are None, or another's, are 0."""
    parameters = [each.name for kind in ACTIVATIONS for each in fields(kind)]
    return {
        "GATED": activation.projections == 2,
        "GELU_LINEAR": GELU_LINEAR,
        "GELU_CUBIC": GELU_CUBIC,
        **{kind.__name__.upper(): isinstance(activation, kind) for kind in ACTIVATIONS},
        **{name.upper(): getattr(activation, name, None) or 0.0 for name in parameters},
    }


def routing_constants(problem: MoeProblem) -> dict[str, Any]:
    return {
        "IDS": problem.topk_ids,
        "EXPERT_MAP": problem.expert_map,
        "WEIGHTS": problem.topk_weights,
    }


def token_constants(problem: Problem, pipeline: Pipeline) -> dict[str, Any]:
    """For a kernel that prepares tokens for that pipeline. It reads no weights, so N is of no account."""
    sixteen_bits = torch.bfloat16 if precision_of(problem).quantizes else problem.dtype
    operand = _FP8_OPERANDS[precision_of(problem)] if pipeline.fp8 else sixteen_bits
    return {
        **rounding_constants(problem),
        "OPERAND": operand,
        "N": 1,
        "K": pipeline.k,
        "TOKEN_STEPS": pipeline.token_steps,
    }


def pipeline_spec(
    name: str, problem: Problem, pipeline: Pipeline, cluster: int, **constants: Any
) -> KernelSpec:
    fused, in_place = isinstance(pipeline, FusedPipeline), isinstance(pipeline, InPlacePipeline)
    shape = {
        "BLOCK_M": pipeline.width,
        "TILE_TOKENS": pipeline.block_m,
        "FUSED": fused,
        "X_IN_PLACE": in_place,
        "PACE": pipeline.pace,
        "GROUPS_N": pipeline.groups_n,
        "GROUPS_K": pipeline.groups_k,
        "GROUP_STEPS": pipeline.steps,
        "TEAMS": pipeline.teams,
        "BATCH": pipeline.batch,
        "STAGES": pipeline.stages,
        "SPLITS": pipeline.splits,
        "K_SPLITS": pipeline.k_splits,
        "AHEAD": pipeline.ahead,
        "PROMOTES": pipeline.promotes,
        "GATHER": isinstance(pipeline, GateUpPipeline),
        "THREADS": pipeline.threads,
        "SHARED_BYTES": pipeline.shared_bytes,
        "RESIDENT_BLOCKS": pipeline.resident,
        "PRODUCER_REGISTERS": pipeline.producer_registers,
        "CONSUMER_REGISTERS": pipeline.consumer_registers,
    }
    config = config_header({**token_constants(problem, pipeline), **shape, **constants}, cluster)
    return KernelSpec(name, config, pipeline.threads, pipeline.shared_bytes)


def dense_tile_spec(name: str, problem: Problem, pipeline: DensePipeline, **constants: Any) -> KernelSpec:
    """For a kernel that is built on dense_tile.cuh."""
    constants |= {"NARROW_M": pipeline.narrow_m, "SUMS_IN_RING": pipeline.sums_in_ring}
    return pipeline_spec(name, problem, pipeline, pipeline.splits, **constants)


class Scratch:
    """Lays out a call's temporary buffers in one allocation."""

    def __init__(self) -> None:
        self.nbytes = 0

    def reserve(self, nbytes: int) -> int:
        offset, self.nbytes = self.nbytes, self.nbytes + round_up(nbytes, 256)
        return offset

    def reserve_tokens(self, rows: int, pipeline: Pipeline) -> tuple[int, int, int]:
        """The offsets of the three buffers of tokens.cuh's PreparedTokens."""
        k = round_up(pipeline.k, STEP)
        panels = self.reserve(rows * k * pipeline.operand_bytes)
        return panels, self.reserve(4 * rows), self.reserve(rows * k // BLOCK if pipeline.fp8 else 0)
