"""The `torch` route, which runs the definition. It is the CPU's default, and every GPU's last resort."""

from dataclasses import replace

import torch

from fp4gemm.activation import ACTIVATIONS
from fp4gemm.backends.plain_torch.gradients import linear_gradient, moe_gradients
from fp4gemm.backends.route import Backend, Gradients, Route
from fp4gemm.format.rotation import ROTATIONS
from fp4gemm.problem import (
    ANY_BIAS,
    ANY_DTYPE_AND_ROUNDING,
    ANY_MOE_OPERANDS,
    LinearLauncher,
    LinearOperands,
    LinearProblem,
    MoeLauncher,
    MoeProblem,
    build_in_chunks,
)
from fp4gemm.reference import build_torch_linear, build_torch_moe
from fp4gemm.target import Target

_SUPPORTS = {
    "precision": ("a4w4", "a8w4", "a16w4"),
    "layout": (str,),
    "rotation": ROTATIONS,
    **ANY_DTYPE_AND_ROUNDING,
}


def _build_linear(problem: LinearProblem, target: Target) -> LinearLauncher:
    """torch's GEMMs pick their order of sums by M, so batch-invariant rows go one at a time."""
    if not problem.batch_invariant:
        return build_torch_linear(problem, target)
    launch_row = build_torch_linear(replace(problem, m=1), target)

    def launch(operands: LinearOperands, out: torch.Tensor) -> None:
        for x, y in zip(operands.x.split(1), out.split(1), strict=True):
            launch_row(operands._replace(x=x), y)

    return launch


def _build_moe(problem: MoeProblem, target: Target) -> MoeLauncher:
    tokens = 1 if problem.batch_invariant else max(problem.m, 1)
    return build_in_chunks(problem, tokens, lambda chunk: build_torch_moe(chunk, target))


PLAIN_TORCH = Backend(
    routes=tuple(
        Route(
            op=op,
            name="torch",
            build=build,
            supports=_SUPPORTS | operands,
            sum_order=lambda *_: {},
            precompile=lambda *_: None,
        )
        for op, build, operands in (
            ("linear", _build_linear, ANY_BIAS),
            ("moe", _build_moe, {**ANY_MOE_OPERANDS, "activation": ACTIVATIONS}),
        )
    ),
    rules=dict.fromkeys(("linear", "moe"), lambda problem, target: ("torch",)),
    gradients=Gradients(linear_gradient, moe_gradients),
)
