"""Estimating a call: it goes through the real router and launchers, on operands that hold only a routing."""

import functools
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

import fp4gemm
from fp4gemm.backends.registry import NATIVE_BACKENDS
from fp4gemm.backends.route import Choice
from fp4gemm.format.rounding import BLOCK
from fp4gemm.format.tensor import MXFP4Tensor, describe
from fp4gemm.ops.checks import check_options
from fp4gemm.ops.public import linear, moe
from fp4gemm.ops.resolving import resolve
from fp4gemm.problem import LinearProblem, MoeProblem, Problem, chunk_tokens
from fp4gemm.routing.table.format import sizes_of
from fp4gemm.tools.estimate.simulator import require_tools, simulator
from fp4gemm.tools.harness.cases import draw_routing
from fp4gemm.tools.harness.shapes import checked_problem

if TYPE_CHECKING:
    from fp4gemm.sim import Estimate, Run
    from fp4gemm.sim.clock.memo import LaunchMemo

ARCH = "gfx950"
_LARGEST_OPERAND = 1 << 33
_LONGEST_SUM = 1 << 20
_MOST_SLOTS = 1 << 18


def estimate(
    problem: Problem, route: str | Choice | None = None, *, topk_ids: torch.Tensor | None = None
) -> "Estimate":
    """An estimate of a call's kernel time on an MI355X with aiter, for prepared weights. It needs no GPU.

    `route` is as in `linear`. `topk_ids` is a MoE problem's routing, by default a seeded and even one. The
    result has `us`, the clock's `error`, and `kernels`, each with its `name`, `us` and `bound`.
    """
    if not isinstance(problem, LinearProblem | MoeProblem):
        raise TypeError(f"problem is {describe(problem)}; it must be a LinearProblem or a MoeProblem")
    for name, size in sizes_of(problem).items():
        if type(size) is not int:
            raise TypeError(f"{name} is {size!r}; it must be an int")
    mapped = {"expert_map": problem.expert_map} if isinstance(problem, MoeProblem) else {}
    checked_problem(sizes_of(problem), problem.precision, **mapped)
    check_options(problem.precision, problem.rounding, route)
    if problem.layout == "plain":
        problem = replace(problem, layout=NATIVE_BACKENDS[ARCH].layout.name)
    return estimate_of(dry_run(problem, route, topk_ids), problem.op)


def estimate_of(run: "Run", op: str) -> "Estimate":
    """A run's estimate, with the clock's error on that kind of call."""
    return replace(run.estimate, error=fp4gemm.sim.CLOCK_ERRORS[op])


def why_no_estimate(problem: Problem, route: str | None = None) -> str | None:
    m, n, k = problem.m * getattr(problem, "top_k", 1), problem.n, problem.k
    if route == "torch":
        return "route torch has no kernels of its own"
    if route == "blas":
        return "route blas multiplies with the vendor's library, which the simulator lacks"
    if route == "aiter_ck":
        return "aiter compiles the kernels of aiter_ck, on the GPU's machine"
    if max(m * n, m * k, n * k * getattr(problem, "experts", 1)) > _LARGEST_OPERAND:
        return f"an operand has more than {_LARGEST_OPERAND:,} values, which is too large to set aside here"
    if max(k, n if isinstance(problem, MoeProblem) else 0) > _LONGEST_SUM:
        return f"the clock follows sums of at most {_LONGEST_SUM:,} terms"
    if isinstance(problem, MoeProblem) and m > _MOST_SLOTS:
        return f"the clock follows at most {_MOST_SLOTS:,} slots (tokens x top_k)"
    return None


def dry_run(problem: Problem, route: str | Choice | None, topk_ids: torch.Tensor | None = None) -> "Run":
    """The call's launches, compiled and estimated but not executed."""
    routed = problem
    if isinstance(problem, MoeProblem):
        routed = replace(problem, m=min(problem.m, chunk_tokens(problem.top_k)))
    elif topk_ids is not None:
        raise ValueError("topk_ids is given, but the problem is not a MoeProblem")
    name = resolve(routed, ARCH, route=route).route
    if reason := why_no_estimate(problem, name):
        raise ValueError(f"this call has no estimate: {reason}")

    x = torch.empty(problem.m, problem.k, dtype=problem.dtype)
    options: dict[str, Any] = {"precision": problem.precision, "rounding": problem.rounding, "route": route}
    with simulator(execute=False, clock=True, fetch_aiter=name == "hip_asm") as run:
        run.memo = _memo()
        require_tools(hip=name in ("hip_asm", "two_pass"))
        if isinstance(problem, MoeProblem):
            moe(x, **_moe_operands(problem, topk_ids), **options)
        else:
            linear(
                x, _blank_weight(problem, problem.n, problem.k), _blank(problem.bias, problem.n), **options
            )
    return run


@functools.cache
def _memo() -> "LaunchMemo":
    from fp4gemm.sim.clock.memo import LaunchMemo

    return LaunchMemo()


def seeded_routing(problem: Problem, load: str) -> torch.Tensor | None:
    """The `topk_ids` of an "even" or a "skewed" load, or None for a linear layer."""
    if not isinstance(problem, MoeProblem):
        return None
    return draw_routing(problem, load, torch.Generator().manual_seed(0))[1].to(problem.topk_ids)


def _moe_operands(problem: MoeProblem, topk_ids: torch.Tensor | None) -> dict[str, Any]:
    experts, n, k = problem.experts, problem.n, problem.k
    gate_up_rows = problem.activation.projections * n
    topk_ids = seeded_routing(problem, "even") if topk_ids is None else topk_ids
    if not isinstance(topk_ids, torch.Tensor) or topk_ids.shape != (problem.m, problem.top_k):
        found = (
            f"has shape {list(topk_ids.shape)}" if torch.is_tensor(topk_ids) else f"is {describe(topk_ids)}"
        )
        raise ValueError(f"topk_ids {found}; it must be a tensor of shape {[problem.m, problem.top_k]}")
    return {
        "gate_up": _blank_weight(problem, experts, gate_up_rows, k),
        "down": _blank_weight(problem, experts, k, n),
        "topk_weights": torch.ones(problem.m, problem.top_k, dtype=problem.topk_weights),
        "topk_ids": topk_ids.cpu(),
        "activation": problem.activation,
        "gate_up_bias": _blank(problem.gate_up_bias, experts, gate_up_rows),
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
