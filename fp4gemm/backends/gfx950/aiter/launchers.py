"""Launchers for the routes that call aiter."""

import torch

from fp4gemm.backends.gfx950.aiter.bridge import (
    aiter_down_stage,
    aiter_gate_up_stage,
    aiter_quantize_sorted,
    aiter_sort,
    asm_kernel_name,
    run_asm_gemm,
)
from fp4gemm.backends.gfx950.aiter.slots import distinct_slots
from fp4gemm.backends.gfx950.kernels.hip_quantizer import build_hip_quantizer
from fp4gemm.problem import (
    LinearLauncher,
    LinearOperands,
    LinearProblem,
    MoeLauncher,
    MoeOperands,
    MoeProblem,
)
from fp4gemm.target import Target


def build_asm_gemm(problem: LinearProblem, target: Target, *, tile: str) -> LinearLauncher:
    quantize_x = build_hip_quantizer(problem.k, problem.dtype, problem.rounding, target, problem.rotation)
    kernel_name = asm_kernel_name(tile)

    def launch(operands: LinearOperands, out: torch.Tensor) -> None:
        run_asm_gemm(quantize_x(operands.x), operands.w, out, kernel_name)

    return launch


def build_ck_moe(
    problem: MoeProblem, target: Target, *, block_m: int, stage1: str, stage2: str, sorting: str
) -> MoeLauncher:
    def launch(operands: MoeOperands, out: torch.Tensor) -> None:
        x, gate_up, down = operands.x, operands.gate_up, operands.down
        ids, weights = distinct_slots(operands.topk_ids, operands.topk_weights, problem.experts)
        order = aiter_sort(ids, weights, out, problem.experts, block_m, sorting)
        hidden = x.new_empty(problem.m, problem.top_k, problem.n)
        aiter_gate_up_stage(aiter_quantize_sorted(x, order), gate_up, down, order, hidden, stage1)
        aiter_down_stage(aiter_quantize_sorted(hidden, order), gate_up, down, order, out, stage2)

    return launch
