"""Draws each board's input tuple as its harness does, with the result that the torch definition gives."""

import math
from typing import NamedTuple

import torch

from fp4gemm.format.layouts import AITER, round_up, shuffle_scales
from fp4gemm.format.rounding import BLOCK, NAN_SCALE, Rounding
from fp4gemm.format.tensor import MXFP4Tensor, quantize
from fp4gemm.problem import LinearOperands, LinearProblem, MoeOperands, MoeProblem, Problem
from fp4gemm.reference import build_torch_linear, build_torch_moe
from fp4gemm.target import target_of
from fp4gemm.tools.harness.cases import draw_routing
from fp4gemm.tools.harness.random_weights import fill_normal
from fp4gemm.tools.leaderboard.entries import BoardInput

# The board's MoE weights step their scale up from a mantissa of 1.5, and these from just above it.
MOE_WEIGHT_ROUNDING = Rounding(scale="rceil")


class Trial(NamedTuple):
    data: BoardInput
    expected: torch.Tensor


def draw_trial(problem: Problem, device: torch.device, seed: int) -> Trial:
    data = blank_input(problem, device)
    return Trial(data, draw_into(data, problem, seed))


def draw_into(data: BoardInput, problem: Problem, seed: int) -> torch.Tensor:
    """Writes new inputs into the tuple's tensors, and returns the result that they should give."""
    generator = torch.Generator(data[0].device).manual_seed(seed)
    data[0].normal_(generator=generator)
    if isinstance(problem, LinearProblem):
        return _draw_gemm(data, problem, generator)
    return _draw_moe(data, problem, generator)


def _draw_gemm(data: BoardInput, problem: LinearProblem, generator: torch.Generator) -> torch.Tensor:
    a, b, codes, *shuffled = data
    weight = quantize(b.normal_(generator=generator), rounding=problem.rounding)
    codes.view(torch.uint8).copy_(weight.data)
    _shuffle_into(weight, *shuffled)
    expected = a.new_empty(problem.m, problem.n)
    build_torch_linear(problem, target_of(a.device))(LinearOperands(a, weight), expected)
    return expected


def _draw_moe(data: BoardInput, problem: MoeProblem, generator: torch.Generator) -> torch.Tensor:
    """One expert is shared: it has the last id, the last slot of every token, and a weight of 1."""
    x, (topk_weights, topk_ids), routed = data[0], data[9:11], problem.experts - 1
    router = x.new_empty(routed, problem.k).normal_(generator=generator) / math.sqrt(problem.k)
    scores, ids = (x @ router.T).softmax(-1).topk(problem.top_k - 1, sorted=False)
    topk_weights.copy_(torch.nn.functional.pad(scores, (0, 1), value=1))
    topk_ids.copy_(torch.nn.functional.pad(ids, (0, 1), value=routed))
    banks = []
    for codes, scales, *shuffled in data[1:9:2], data[2:9:2]:
        fill_normal(codes, scales, (2 * codes.shape[-1]) ** -0.5, generator, MOE_WEIGHT_ROUNDING)
        banks.append(MXFP4Tensor.from_packed(codes, scales.view(*codes.shape[:2], -1)))
        _shuffle_into(banks[-1], *shuffled)
    expected = torch.empty_like(x)
    build_torch_moe(problem, target_of(x.device))(MoeOperands(x, banks[0], banks[1], *data[9:11]), expected)
    return expected


def _shuffle_into(weight: MXFP4Tensor, codes: torch.Tensor, scales: torch.Tensor) -> None:
    # A matrix at a time, as a bank is up to a gigabyte.
    parts = codes.view(torch.uint8), weight.data, weight.scales
    for target, *matrix in zip(*(part.view(-1, *part.shape[-2:]) for part in parts), strict=True):
        target.copy_(AITER.pack(*matrix)[0])
    # The board leaves the scales' padding uninitialised. NaN is the worst that it can hold.
    plain, padded = weight.scales.flatten(0, -2), torch.full_like(scales.view(torch.uint8), NAN_SCALE)
    padded[: plain.shape[0], : plain.shape[1]] = plain
    scales.view(torch.uint8).copy_(shuffle_scales(padded))


def blank_input(problem: Problem, device: torch.device | str = "cpu") -> BoardInput:
    """The board's tuple, holding only a routing. On the CPU it costs no memory until it is written."""
    x = torch.empty(problem.m, problem.k, dtype=torch.bfloat16, device=device)
    if isinstance(problem, LinearProblem):
        codes, _, *shuffled = _blank_weight(x, problem.n, problem.k)
        return x, x.new_empty(problem.n, problem.k), codes, *shuffled
    gate_up = _blank_weight(x, problem.experts, 2 * problem.n, problem.k)
    down = _blank_weight(x, problem.experts, problem.k, problem.n)
    routing = (part.to(device) for part in draw_routing(problem, "even", torch.Generator().manual_seed(0)))
    return (
        x,
        *(part for pair in zip(gate_up, down, strict=True) for part in pair),
        *routing,
        _moe_config(problem),
    )


def _blank_weight(like: torch.Tensor, *shape: int) -> tuple[torch.Tensor, ...]:
    """Plain codes and scales, then shuffled ones. The scales of a whole bank are one matrix."""
    rows, blocks = math.prod(shape[:-1]), shape[-1] // BLOCK
    codes, shuffled = (
        like.new_empty(*shape[:-1], shape[-1] // 2, dtype=torch.float4_e2m1fn_x2) for _ in range(2)
    )
    shuffled.is_shuffled = True  # type: ignore[attr-defined]  # aiter's MoE picks its kernel by this mark
    scales = like.new_empty(rows, blocks, dtype=torch.float8_e8m0fnu)
    return codes, scales, shuffled, scales.new_empty(round_up(rows, 256), round_up(blocks, 8))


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
