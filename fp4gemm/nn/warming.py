"""`fp4gemm.warm_up` for a model, whose layers it finds for itself."""

import functools
from typing import Any

import torch
from torch import Tensor

from fp4gemm.format.tensor import describe
from fp4gemm.nn.modules import MXFP4Experts, MXFP4Linear
from fp4gemm.ops.rehearsal import rehearse
from fp4gemm.ops.warming import check_max_tokens, warm_up_to

Layer = MXFP4Linear | MXFP4Experts


@torch.no_grad()
def warm_up(model: torch.nn.Module, *example: Any, max_tokens: int = 8192, **example_kwargs: Any) -> None:
    """Runs each of the model's MXFP4 layers once on every kernel that up to `max_tokens` tokens can reach.

    The model is first called on the example inputs, of any length, to learn the dtypes and top-k that its
    layers see. A transformers model needs no example, and nor does one with only linear layers.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is {describe(model)}; it must be a torch.nn.Module")
    check_max_tokens(max_tokens)
    layers = {name: module for name, module in model.named_modules() if isinstance(module, Layer)}
    if not example and not example_kwargs:
        dummies = getattr(model, "dummy_inputs", {})
        example_kwargs = {name: value.to(model.device) for name, value in dummies.items()}
    seen = _watch(model, list(layers.values()), example, example_kwargs) if example or example_kwargs else {}
    half = any(parameter.dtype == torch.float16 for parameter in model.parameters())

    largest = []
    for name, layer in layers.items():
        if layer not in seen and isinstance(layer, MXFP4Experts):
            raise ValueError(
                f"warm_up needs example inputs that reach {name or 'the experts'}, to learn top-k"
            )
        inputs = seen.get(layer) or [torch.empty(0, dtype=torch.float16 if half else torch.bfloat16)]
        # A token is several rows where each of its slots becomes a token.
        one_token = rehearse(functools.partial(layer.compute, *_one_token(layer, inputs)))
        largest += [(call.with_tokens(call.problem.m * max_tokens), each) for call, each in one_token.items()]
    warm_up_to(largest)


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


def _one_token(layer: Layer, like: list[Tensor]) -> list[Tensor]:
    weight = next(iter(layer.weights().values()))
    dtype = torch.bfloat16 if like[0].dtype == torch.float32 else like[0].dtype
    x = torch.zeros(1, weight.shape[-1], dtype=dtype, device=weight.device)
    return [x, *(x.new_zeros(1, slots.shape[-1], dtype=slots.dtype) for slots in like[1:])]
