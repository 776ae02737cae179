"""The way from each route to its launcher. The imports are late because they bring in Triton."""

from typing import Any

import torch

from fp4gemm.format.tensor import MXFP4Tensor
from fp4gemm.problem import LinearLauncher, LinearProblem, MoeGradients, MoeLauncher, MoeOperands, MoeProblem
from fp4gemm.target import Target


def build_fused(problem: LinearProblem, target: Target, **config: Any) -> LinearLauncher:
    from fp4gemm.backends.portable.kernels.dense import build_dense

    return build_dense(problem, target, prepares=False, **config)


def build_two_pass(problem: LinearProblem, target: Target, **config: Any) -> LinearLauncher:
    from fp4gemm.backends.portable.kernels.dense import build_dense

    return build_dense(problem, target, prepares=True, **config)


def build_blas(problem: LinearProblem, target: Target, **config: Any) -> LinearLauncher:
    from fp4gemm.backends.portable.kernels.blas import build_slabs

    return build_slabs(problem, target, **config)


def build_two_stage(problem: MoeProblem, target: Target, **config: Any) -> MoeLauncher:
    from fp4gemm.backends.portable.kernels.moe import build_moe

    return build_moe(problem, target, **config)


def linear_backward(grad: torch.Tensor, w: MXFP4Tensor) -> torch.Tensor:
    from fp4gemm.backends.portable.kernels.blas import slab_input_gradient

    return slab_input_gradient(grad, w)


def moe_backward(
    grad: torch.Tensor, operands: MoeOperands, problem: MoeProblem, target: Target
) -> MoeGradients:
    from fp4gemm.backends.portable.kernels.moe_backward import moe_gradients

    return moe_gradients(grad, operands, problem, target)
