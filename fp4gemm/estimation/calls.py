"""Estimating a call: it goes through the real router and launchers, on operands that hold only a routing."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from fp4gemm.backends.registry import NATIVE_BACKENDS
from fp4gemm.backends.route import Choice
from fp4gemm.estimation.simulator import simulator
from fp4gemm.format.rounding import BLOCK
from fp4gemm.format.tensor import MXFP4Tensor, describe
from fp4gemm.ops.public import linear, moe
from fp4gemm.ops.resolving import resolve
from fp4gemm.problem import LinearProblem, MoeProblem, Problem, chunk_tokens
from fp4gemm.testing.cases import draw_routing
from fp4gemm.testing.shapes import checked_problem

if TYPE_CHECKING:
    from fp4gemm.sim import Estimate, Run

ARCH = "gfx950"
_SIZES = ("m", "n", "k", "experts", "top_k")


def estimate(
    problem: Problem, route: str | Choice | None = None, *, topk_ids: torch.Tensor | None = None
) -> "Estimate":
    """An estimate of a call's kernel time on an MI355X with aiter, for prepared weights. It needs no GPU.

    `route` is as in `linear`. `topk_ids` is a MoE problem's routing, by default a seeded and even one. The
    result has `us`, the clock's `error`, and `kernels`, each with its `name`, `us` and `bound`.
    """
    return dry_run(problem, route, topk_ids).estimate


def dry_run(problem: Problem, route: str | Choice | None, topk_ids: torch.Tensor | None = None) -> "Run":
    """The call's launches, compiled and estimated but not executed."""
    if not isinstance(problem, LinearProblem | MoeProblem):
        raise TypeError(f"problem is {describe(problem)}; it must be a LinearProblem or a MoeProblem")
    checked_problem({name: size for name, size in vars(problem).items() if name in _SIZES}, problem.precision)
    if problem.layout == "plain":
        problem = replace(problem, layout=NATIVE_BACKENDS[ARCH].layout.name)
    routed = problem
    if isinstance(problem, MoeProblem):
        routed = replace(problem, m=min(problem.m, chunk_tokens(problem.top_k)))
    elif topk_ids is not None:
        raise ValueError("topk_ids is given, but the problem is not a MoeProblem")
    name = resolve(routed, ARCH, route=route).route
    if name in ("torch", "aiter_ck"):
        raise ValueError(f"route {name} has no estimate: the simulator does not have its kernels")

    x = torch.empty(problem.m, problem.k, dtype=problem.dtype)
    options: dict[str, Any] = {"precision": problem.precision, "rounding": problem.rounding, "route": route}
    with simulator(execute=False, clock=True, fetch_aiter=name == "hip_asm") as run:
        if isinstance(problem, MoeProblem):
            moe(x, **_moe_operands(problem, topk_ids), **options)
        else:
            linear(
                x, _blank_weight(problem, problem.n, problem.k), _blank(problem.bias, problem.n), **options
            )
    return run


def _moe_operands(problem: MoeProblem, topk_ids: torch.Tensor | None) -> dict[str, Any]:
    experts, n, k = problem.experts, problem.n, problem.k
    if topk_ids is None:
        topk_ids = draw_routing(problem, "even", torch.Generator().manual_seed(0))[1].to(problem.topk_ids)
    elif not isinstance(topk_ids, torch.Tensor) or topk_ids.shape != (problem.m, problem.top_k):
        found = (
            f"has shape {list(topk_ids.shape)}" if torch.is_tensor(topk_ids) else f"is {describe(topk_ids)}"
        )
        raise ValueError(f"topk_ids {found}; it must be a tensor of shape {[problem.m, problem.top_k]}")
    return {
        "gate_up": _blank_weight(problem, experts, 2 * n, k),
        "down": _blank_weight(problem, experts, k, n),
        "topk_weights": torch.ones(problem.m, problem.top_k, dtype=problem.topk_weights),
        "topk_ids": topk_ids.cpu(),
        "activation": problem.activation,
        "gate_up_bias": _blank(problem.gate_up_bias, experts, 2 * n),
        "down_bias": _blank(problem.down_bias, experts, k),
        "expert_map": problem.expert_map and torch.arange(experts, dtype=problem.expert_map),
    }


def _blank(dtype: torch.dtype | None, *shape: int) -> torch.Tensor | None:
    return None if dtype is None else torch.empty(shape, dtype=dtype)


def _blank_weight(problem: Problem, *shape: int) -> MXFP4Tensor:
    """Its pages are never touched, so it costs no memory."""
    parts = (
        torch.empty(*shape[:-1], shape[-1] // per, dtype=torch.uint8, device="meta") for per in (2, BLOCK)
    )
    laid_out = MXFP4Tensor.from_packed(*parts).with_layout(problem.layout)
    data, scales = (torch.empty(part.shape, dtype=torch.uint8) for part in (laid_out.data, laid_out.scales))
    return replace(laid_out, data=data, scales=scales, rotation=problem.rotation)
