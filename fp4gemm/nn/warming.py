"""Compiles every kernel that a model can need, before the first request or graph capture does."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fp4gemm.backends.route import Choice
from fp4gemm.format.tensor import describe
from fp4gemm.nn.modules import MXFP4Experts, MXFP4Linear, bias_for
from fp4gemm.ops.checks import signature_of, weight_signature_of
from fp4gemm.ops.linear import check_linear
from fp4gemm.ops.moe import check_moe, moe_signatures
from fp4gemm.ops.planning import decide_here
from fp4gemm.problem import MoeOperands, MoeProblem, Problem, chunk_tokens
from fp4gemm.target import target_of

Layer = MXFP4Linear | MXFP4Experts
# Up to here every M is routed. Beyond, where choices change slowly, sizes 1/256 apart are.
_EVERY_SIZE_UP_TO = 16384


@torch.no_grad()
def warm_up(model: torch.nn.Module, *example: Any, max_tokens: int = 8192, **example_kwargs: Any) -> None:
    """Runs each of the model's MXFP4 layers once on every kernel that up to `max_tokens` tokens can reach.

    The model is first called on the example inputs, of any length, to learn the dtypes and top-k that its
    layers see. A transformers model needs no example, and nor does one with only linear layers.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is {describe(model)}; it must be a torch.nn.Module")
    if type(max_tokens) is not int or max_tokens < 1:
        raise ValueError(f"max_tokens is {max_tokens!r}; it must be a positive integer")
    layers = {name: module for name, module in model.named_modules() if isinstance(module, Layer)}
    if not example and not example_kwargs:
        dummies = getattr(model, "dummy_inputs", {})
        example_kwargs = {name: value.to(model.device) for name, value in dummies.items()}
    seen = _watch(model, list(layers.values()), example, example_kwargs) if example or example_kwargs else {}
    half = any(parameter.dtype == torch.float16 for parameter in model.parameters())

    warmed = set()
    for name, layer in layers.items():
        if layer not in seen and isinstance(layer, MXFP4Experts):
            raise ValueError(
                f"warm_up needs example inputs that reach {name or 'the experts'}, to learn top-k"
            )
        inputs = seen.get(layer) or [torch.empty(0, dtype=torch.float16 if half else torch.bfloat16)]
        one_token = _zero_inputs(layer, inputs, 1)
        problem, device = _problem_of(layer, *one_token), one_token[0].device
        if (problem, device) not in warmed:
            warmed.add((problem, device))
            for tokens in _first_sizes(problem, device, max_tokens):
                layer.compute(*_zero_inputs(layer, inputs, tokens))


def _watch(
    model: torch.nn.Module, layers: list[Layer], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[Layer, list[Tensor]]:
    """For each layer that the call reaches, empty tensors with its inputs' dtypes and widths."""
    seen = {}

    def record(layer: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        # The experts' keywords sort into the order of their signature.
        inputs = [*args, *(kwargs[name] for name in sorted(kwargs))]
        seen[layer] = [tensor.new_empty(0, tensor.shape[-1]) for tensor in inputs]

    hooks = [layer.register_forward_pre_hook(record, with_kwargs=True) for layer in layers]
    try:
        model(*args, **kwargs)
    finally:
        for hook in hooks:
            hook.remove()
    return seen


def _zero_inputs(layer: Layer, like: list[Tensor], tokens: int) -> list[Tensor]:
    weight = layer.weight if isinstance(layer, MXFP4Linear) else layer.gate_up
    dtype = torch.bfloat16 if like[0].dtype == torch.float32 else like[0].dtype
    x = torch.zeros(tokens, weight.shape[-1], dtype=dtype, device=weight.device)
    return [x, *(x.new_zeros(tokens, slots.shape[-1], dtype=slots.dtype) for slots in like[1:])]


def _problem_of(layer: Layer, x: Tensor, *routing: Tensor) -> Problem:
    if isinstance(layer, MXFP4Linear):
        added = bias_for(x, layer.bias)
        bias = None if added is None else signature_of("bias", added)
        weight = weight_signature_of("weight", layer.weight)
        return check_linear(signature_of("x", x), weight, bias, layer.precision, layer.rounding)
    ids, weights = routing
    if layer.weigh_input:
        x, ids, weights = x.expand(ids.numel(), -1), ids.T, weights.T
    optional = bias_for(x, layer.gate_up_bias), bias_for(x, layer.down_bias), layer.expert_map
    signatures = moe_signatures(MoeOperands(x, layer.gate_up, layer.down, weights, ids, *optional))
    return check_moe(signatures, layer.precision, layer.rounding, layer.activation)


def _first_sizes(one_token: Problem, device: torch.device, max_tokens: int) -> list[int]:
    """The fewest tokens that reach each route and config that the router picks."""
    if isinstance(one_token, MoeProblem):
        max_tokens = min(max_tokens, chunk_tokens(one_token.top_k) // one_token.m)
    sizes = list(range(1, min(max_tokens, _EVERY_SIZE_UP_TO) + 1))
    while sizes[-1] < max_tokens:
        sizes.append(min(sizes[-1] * 257 // 256, max_tokens))
    target, first = target_of(device), dict[Choice, int]()
    for tokens in sizes:
        first.setdefault(decide_here(replace(one_token, m=tokens * one_token.m), target).choice, tokens)
    return list(first.values())
