"""The backward passes: the first back end that has them is given dense operands on the current device."""

import torch

from fp4gemm.backends.registry import backends_for
from fp4gemm.backends.route import Gradients
from fp4gemm.format.tensor import MXFP4Tensor, dense_aligned
from fp4gemm.ops.moe import flat_operands
from fp4gemm.problem import MoeGradients, MoeOperands, MoeProblem
from fp4gemm.target import has_triton, target_of


def linear_backward(grad: torch.Tensor, w: MXFP4Tensor) -> torch.Tensor:
    with torch.autocast(grad.device.type, enabled=False):
        by_x = _gradients_for(grad).linear(grad.reshape(-1, w.shape[0]), w)
    return by_x.view(*grad.shape[:-1], w.shape[1])


def moe_backward(grad: torch.Tensor, operands: MoeOperands, problem: MoeProblem) -> MoeGradients:
    flat = dense_aligned(grad).view(-1, problem.k), flat_operands(operands)
    with torch.cuda.device(grad.get_device()), torch.autocast(grad.device.type, enabled=False):
        by_x, by_weights, *biases = _gradients_for(grad).moe(*flat, problem, target_of(grad.device))
    return MoeGradients(by_x.view(grad.shape), by_weights.view(operands.topk_weights.shape), *biases)


def _gradients_for(grad: torch.Tensor) -> Gradients:
    arch = target_of(grad.device).arch if has_triton() else "cpu"
    return next(backend.gradients for backend in backends_for(arch) if backend.gradients)
