"""Backward passes in plain torch. Weights are constants, and every rounding is passed straight through."""

import torch

from fp4gemm.activation import Activation
from fp4gemm.format.layouts import row_chunks
from fp4gemm.format.rotation import rotate_blocks
from fp4gemm.format.rounding import decode_blocks
from fp4gemm.format.tensor import MXFP4Tensor
from fp4gemm.problem import MoeGradients, MoeOperands, MoeProblem
from fp4gemm.reference import apply_activation, local_expert_ids, multiply_into, seen_activations
from fp4gemm.target import Target


def linear_gradient(grad: torch.Tensor, w: MXFP4Tensor) -> torch.Tensor:
    return rotate_blocks(input_gradient(grad, w, 0), w.rotation).to(grad.dtype)


def input_gradient(grad: torch.Tensor, w: MXFP4Tensor, matrix: int) -> torch.Tensor:
    """`grad @ w[matrix]` in fp32, dequantising a few rows of w at a time. It stays rotated if w is."""
    total = grad.new_zeros(len(grad), w.shape[-1], dtype=torch.float32)
    for rows in row_chunks(w.shape[-2], w.shape[-1], 1 << 24):
        total.addmm_(grad[:, rows].float(), decode_blocks(*w.read_rows(matrix, rows), torch.float32))
    return total


def activation_gradient(grad: torch.Tensor, gate_up: torch.Tensor, activation: Activation) -> torch.Tensor:
    derivatives = activation.derivatives(*gate_up.chunk(activation.projections, -1))
    return torch.cat([grad * each for each in derivatives], -1)


def moe_gradients(
    grad: torch.Tensor, operands: MoeOperands, problem: MoeProblem, target: Target
) -> MoeGradients:
    """The intermediate is recomputed."""
    x, gate_up, down, topk_weights, topk_ids, gate_up_bias, down_bias, expert_map = operands
    grad = grad.float()
    activation, rotation = problem.activation, problem.rotation
    seen = seen_activations(x, problem)
    ids = local_expert_ids(topk_ids, expert_map)
    weights = topk_weights.float()
    by_x, by_weights = grad.new_zeros(grad.shape), grad.new_zeros(ids.shape)
    by_gate_up_bias, by_down_bias = grad.new_zeros(gate_up.shape[:2]), grad.new_zeros(down.shape[:2])

    for expert in ids[(ids >= 0) & (ids < down.shape[0])].unique().tolist():
        tokens, slots = torch.where(ids == expert)
        incoming, weight = grad[tokens], weights[tokens, slots, None]
        projected = grad.new_empty(len(tokens), gate_up.shape[1])
        bias = None if gate_up_bias is None else gate_up_bias[expert]
        multiply_into(projected, seen[tokens], gate_up, expert, bias)
        hidden = seen_activations(apply_activation(projected, activation).to(x.dtype), problem)

        by_hidden = input_gradient(incoming, down, expert)
        by_weights[tokens, slots] = (by_hidden * hidden).sum(1)
        if down_bias is not None:
            by_weights[tokens, slots] += (incoming * down_bias[expert]).sum(1)
        by_projected = activation_gradient(weight * rotate_blocks(by_hidden, rotation), projected, activation)
        by_x.index_add_(0, tokens, input_gradient(by_projected, gate_up, expert))
        by_gate_up_bias[expert], by_down_bias[expert] = by_projected.sum(0), (weight * incoming).sum(0)
    return MoeGradients(rotate_blocks(by_x, rotation), by_weights, by_gate_up_bias, by_down_bias)
