"""The eager `linear`. A repeated call costs one cache lookup, one allocation and its launches."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fp4gemm.backends.route import Choice
from fp4gemm.format.rounding import DEFAULT_ROUNDING, Rounding
from fp4gemm.format.tensor import MXFP4Tensor, dense_aligned
from fp4gemm.ops.checks import (
    Signature,
    SignatureKey,
    WeightKey,
    WeightSignature,
    check_options,
    check_x,
    checked_bias,
    signature_of,
    weight_signature_of,
    write_out,
)
from fp4gemm.ops.planning import PLANS_KEPT, build_launcher, routing_state
from fp4gemm.problem import LinearLauncher, LinearOperands, LinearProblem


class LinearPlan(NamedTuple):
    out_shape: tuple[int, ...]
    launch: LinearLauncher | None  # None when there are no rows


def check_linear(
    x: Signature, w: WeightSignature, bias: SignatureKey | None, precision: str, rounding: Rounding
) -> LinearProblem:
    if len(w.shape) != 2:
        raise ValueError(f"w has shape {list(w.shape)}; linear needs one matrix, [N, K]")
    m, (n, k) = check_x(x, "w", w), w.shape
    bias_dtype = checked_bias("bias", bias, (n,), x)
    return LinearProblem(m, n, k, precision, x.dtype, w.layout, rounding, bias_dtype, w.rotation)


@functools.lru_cache(PLANS_KEPT)
def plan_linear(
    x_key: SignatureKey,
    w_key: WeightKey,
    bias: SignatureKey | None,
    precision: str,
    rounding: Rounding,
    batch_invariant: bool,
    route: str | Choice | None,
    state: Any,
) -> LinearPlan:
    x = Signature(*x_key)
    problem = check_linear(x, WeightSignature(*w_key), bias, precision, rounding)
    problem = replace(problem, batch_invariant=batch_invariant)
    launch = build_launcher(problem, x.device, route) if problem.m else None
    return LinearPlan((*x.shape[:-1], problem.n), launch)


def eager_linear(
    x: torch.Tensor,
    w: MXFP4Tensor,
    bias: torch.Tensor | None = None,
    *,
    precision: str = "a4w4",
    rounding: Rounding = DEFAULT_ROUNDING,
    batch_invariant: bool = False,
    route: str | Choice | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    check_options(precision, rounding, route, batch_invariant)
    _, _, device = x_key = signature_of("x", x)
    shape, launch = plan_linear(
        x_key,
        weight_signature_of("w", w),
        None if bias is None else signature_of("bias", bias),
        precision,
        rounding,
        batch_invariant,
        route,
        routing_state(device),
    )
    operands = LinearOperands(x, w, bias)
    if out is None:
        return _run_linear(launch, operands, x.new_empty(shape))
    inputs = {"x": x, "w": w.data, "w's scales": w.scales, "bias": bias}
    return write_out(out, shape, inputs, functools.partial(_run_linear, launch, operands))


def _run_linear(launch: LinearLauncher | None, operands: LinearOperands, out: torch.Tensor) -> torch.Tensor:
    if launch is None:
        return out
    x, w, bias = operands
    if x.is_cuda and x.get_device() != torch.cuda.current_device():
        with torch.cuda.device(x.device):
            return _run_linear(launch, operands, out)
    x, bias, result = dense_aligned(x), None if bias is None else bias.contiguous(), out
    if x.dim() != 2:
        x, result = x.view(-1, w.shape[1]), out.view(-1, w.shape[0])
    launch(operands if x is operands.x and bias is operands.bias else LinearOperands(x, w, bias), result)
    return out
