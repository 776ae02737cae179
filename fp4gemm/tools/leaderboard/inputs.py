"""Draws each board's input tuple as its harness does, with the result that the torch definition gives."""

import math
from typing import NamedTuple

import torch

from fp4gemm.format.layouts import Packed, shuffle_scales
from fp4gemm.format.rounding import BLOCK, NAN_SCALE, Rounding
from fp4gemm.format.tensor import MXFP4Tensor, quantize
from fp4gemm.problem import LinearOperands, LinearProblem, MoeOperands, MoeProblem, Problem
from fp4gemm.reference import build_torch_linear, build_torch_moe
from fp4gemm.target import target_of
from fp4gemm.tools.harness.cases import draw_routing
from fp4gemm.tools.leaderboard.entries import BoardInput

# The board's MoE weights step their scale up from a mantissa of 1.5, and these from just above it.
MOE_WEIGHT_ROUNDING = Rounding(scale="rceil")


class Trial(NamedTuple):
    data: BoardInput
    expected: torch.Tensor


def draw_trial(problem: Problem, device: torch.device, seed: int) -> Trial:
    generator = torch.Generator(device).manual_seed(seed)
    if isinstance(problem, LinearProblem):
        return _draw_gemm(problem, generator)
    return _draw_moe(problem, generator)


def _draw_gemm(problem: LinearProblem, generator: torch.Generator) -> Trial:
    a, b = _normal(generator, problem.m, problem.k), _normal(generator, problem.n, problem.k)
    weight = quantize(b, rounding=problem.rounding)
    expected = a.new_empty(problem.m, problem.n)
    build_torch_linear(problem, target_of(a.device))(LinearOperands(a, weight), expected)
    return Trial((a, b, _plain(weight)[0], *_shuffled(weight)), expected)


def _draw_moe(problem: MoeProblem, generator: torch.Generator) -> Trial:
    """One expert is shared: it has the last id, the last slot of every token, and a weight of 1."""
    tokens, hidden, inter, routed = problem.m, problem.k, problem.n, problem.experts - 1
    x = _normal(generator, tokens, hidden)
    router = _normal(generator, routed, hidden) / math.sqrt(hidden)
    scores, ids = (x @ router.T).softmax(-1).topk(problem.top_k - 1, sorted=False)
    topk_weights = torch.nn.functional.pad(scores.float(), (0, 1), value=1)
    topk_ids = torch.nn.functional.pad(ids.int(), (0, 1), value=routed)
    banks = gate_up, down = [
        quantize(_normal(generator, problem.experts, n, k).div_(math.sqrt(k)), rounding=MOE_WEIGHT_ROUNDING)
        for n, k in ((2 * inter, hidden), (hidden, inter))
    ]
    expected = torch.empty_like(x)
    operands = MoeOperands(x, gate_up, down, topk_weights, topk_ids)
    build_torch_moe(problem, target_of(x.device))(operands, expected)
    # Both banks' codes, then both banks' scales: first plain, then shuffled.
    weights = [
        part for form in (_plain, _shuffled) for pair in zip(*map(form, banks), strict=True) for part in pair
    ]
    return Trial((x, *weights, topk_weights, topk_ids, _moe_config(problem)), expected)


def blank_input(problem: Problem) -> BoardInput:
    """A tuple of the same shapes and types that holds only a routing, and so costs no memory."""
    x = torch.empty(problem.m, problem.k, dtype=torch.bfloat16)
    if isinstance(problem, LinearProblem):
        (codes, _), shuffled = _blank_forms(problem.n, problem.k)
        return x, x.new_empty(problem.n, problem.k), codes, *shuffled
    banks = [
        _blank_forms(problem.experts, *shape)
        for shape in ((2 * problem.n, problem.k), (problem.k, problem.n))
    ]
    weights = [bank[form][part] for form in (0, 1) for part in (0, 1) for bank in banks]
    return x, *weights, *draw_routing(problem, "even", torch.Generator().manual_seed(0)), _moe_config(problem)


def _blank_forms(*shape: int) -> list[list[torch.Tensor]]:
    """A weight's codes and scales, plain and shuffled."""
    parts = (
        torch.empty(*shape[:-1], shape[-1] // per, dtype=torch.uint8, device="meta") for per in (2, BLOCK)
    )
    weight = MXFP4Tensor.from_packed(*parts)
    return [[torch.empty_like(part, device="cpu") for part in form(weight)] for form in (_plain, _shuffled)]


def _moe_config(problem: MoeProblem) -> dict[str, int]:
    return {
        "d_hidden": problem.k,
        "d_expert": problem.n,
        "d_hidden_pad": problem.k,
        "d_expert_pad": problem.n,
        "n_routed_experts": problem.experts - 1,
        "n_shared_experts": 1,
        "n_experts_per_token": problem.top_k - 1,
        "total_top_k": problem.top_k,
        "bs": problem.m,
    }


def _normal(generator: torch.Generator, *shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=generator.device, generator=generator)


def _plain(weight: MXFP4Tensor) -> Packed:
    return weight.data.view(torch.float4_e2m1fn_x2), weight.scales.flatten(0, -2).view(torch.float8_e8m0fnu)


def _shuffled(weight: MXFP4Tensor) -> Packed:
    data, scales = weight.to_aiter()
    # The board leaves the scales' padding uninitialised. NaN is the worst that it can hold.
    padding = shuffle_scales(torch.ones_like(weight.scales).flatten(0, -2)) == 0
    data, scales = data.view(torch.float4_e2m1fn_x2), scales.masked_fill(padding, NAN_SCALE)
    data.is_shuffled = True  # type: ignore[attr-defined]  # aiter's MoE picks its kernel by this mark
    return data, scales.view(torch.float8_e8m0fnu)
