"""The definition of `linear` and `moe`, in plain torch."""

import torch

from fp4gemm.activation import Activation
from fp4gemm.format.layouts import row_chunks
from fp4gemm.format.rotation import rotate_blocks
from fp4gemm.format.rounding import decode_blocks
from fp4gemm.format.tensor import MXFP4Tensor
from fp4gemm.problem import (
    LinearLauncher,
    LinearOperands,
    LinearProblem,
    MoeLauncher,
    MoeOperands,
    MoeProblem,
    Problem,
    precision_of,
)
from fp4gemm.target import Target


def seen_activations(x: torch.Tensor, problem: Problem) -> torch.Tensor:
    """The fp32 values by which the GEMM multiplies the weight's stored ones."""
    return precision_of(problem).round_activations(rotate_blocks(x, problem.rotation), problem.rounding)


def multiply_into(
    out: torch.Tensor, x: torch.Tensor, w: MXFP4Tensor, matrix: int, bias: torch.Tensor | None
) -> torch.Tensor:
    """`out = x @ w[matrix].T + bias` in x's dtype, dequantising a few rows of w at a time."""
    with torch.autocast(x.device.type, enabled=False):
        for rows in row_chunks(w.shape[-2], w.shape[-1], 1 << 19 if x.is_cpu else 1 << 25):
            product = x @ decode_blocks(*w.read_rows(matrix, rows), x.dtype).T
            out[:, rows] = product if bias is None else product + bias[rows]
    return out


def apply_activation(gate_up: torch.Tensor, activation: Activation) -> torch.Tensor:
    return activation.values(*gate_up.chunk(activation.projections, -1))


def local_expert_ids(topk_ids: torch.Tensor, expert_map: torch.Tensor | None) -> torch.Tensor:
    """Each slot's index in this rank's bank. An index outside the bank adds nothing."""
    if expert_map is None:
        return topk_ids
    known = (topk_ids >= 0) & (topk_ids < len(expert_map))
    return torch.where(known, expert_map[topk_ids * known], -1)


def build_torch_linear(problem: LinearProblem, target: Target) -> LinearLauncher:
    def launch(operands: LinearOperands, out: torch.Tensor) -> None:
        x, w, bias = operands
        for rows in row_chunks(problem.m, problem.k, 1 << 24):
            multiply_into(out[rows], seen_activations(x[rows], problem), w, 0, bias)

    return launch


def build_torch_moe(problem: MoeProblem, target: Target) -> MoeLauncher:
    def project(x: torch.Tensor, bank: MXFP4Tensor, expert: int, bias: torch.Tensor | None) -> torch.Tensor:
        product = x.new_empty(len(x), bank.shape[1])
        return multiply_into(product, x, bank, expert, None if bias is None else bias[expert])

    def launch(operands: MoeOperands, out: torch.Tensor) -> None:
        x = seen_activations(operands.x, problem)
        ids = local_expert_ids(operands.topk_ids, operands.expert_map)
        total = torch.zeros_like(x)
        for expert in range(problem.experts):
            slots = ids == expert
            routed = slots.any(1, keepdim=True)
            # Picking tokens would make a GPU wait for the host, so there every expert sees them all.
            tokens = routed[:, 0] if x.is_cpu else slice(None)
            if x.is_cpu and not routed.any():
                continue
            gate_up = project(x[tokens], operands.gate_up, expert, operands.gate_up_bias)
            hidden = apply_activation(gate_up, problem.activation).to(problem.dtype)
            hidden = seen_activations(hidden, problem)
            weight = torch.where(slots, operands.topk_weights.float(), 0).sum(1, keepdim=True)
            result = weight[tokens] * project(hidden, operands.down, expert, operands.down_bias)
            total[tokens] += torch.where(routed[tokens], result, 0)
        out.copy_(total)

    return launch
