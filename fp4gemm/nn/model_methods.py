"""The methods of a transformers model that must know of MXFP4 layers. They are set on that model alone."""

import importlib
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from fp4gemm.format.tensor import quantize
from fp4gemm.nn.float_layers import counterpart
from fp4gemm.nn.modules import MXFP4Linear
from fp4gemm.nn.packed import PackedModule


def give_mxfp4_methods(model: nn.Module) -> None:
    for module in model.modules():
        if hasattr(type(module), "resize_token_embeddings") and any(
            isinstance(each, PackedModule) for each in module.modules()
        ):
            for function in (save_pretrained, num_parameters, resize_token_embeddings):
                vars(module)[function.__name__] = _Method(function, module)


class _Method:
    """A bound method in the model's own attributes would keep its memory, once deleted, until a collection.

    This one holds the attributes and not the model, and takes itself out of them when the model goes.
    """

    def __init__(self, function: Callable[..., Any], model: nn.Module) -> None:
        self.function, self.kind, self.attributes = function, type(model), vars(model)
        self.reference = weakref.ref(model, partial(self.attributes.pop, function.__name__))

    def model(self) -> nn.Module:
        # In `convert(...).save_pretrained(...)` the model has gone by the time of the call.
        if (model := self.reference()) is None:
            model = object.__new__(self.kind)
            object.__setattr__(model, "__dict__", self.attributes)
        return model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.model(), *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Method, (self.function, self.model())


def save_pretrained(model: Any, *args: Any, **options: Any) -> None:
    saving = importlib.import_module("fp4gemm.integrations.transformers.checkpoints.saving")
    saving.save_pretrained(model, *args, **options)


def num_parameters(model: Any, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
    layers = [] if only_trainable else [each for each in model.modules() if isinstance(each, PackedModule)]
    packed = sum(weight.shape.numel() for layer in layers for weight in layer.weights().values())
    return packed + type(model).num_parameters(model, only_trainable, exclude_embeddings)


def resize_token_embeddings(model: Any, *args: Any, **options: Any) -> nn.Module:
    """A converted head is resized as floats. Quantising it again gives its old rows the values they had."""
    head = model.get_output_embeddings()
    if not isinstance(head, MXFP4Linear):
        return type(model).resize_token_embeddings(model, *args, **options)
    floats: Any = nn.Linear(head.in_features, head.out_features, bias=False, device="meta")
    floats.weight, floats.bias = nn.Parameter(head.weight.dequantize(head.weight_dtype)), head.bias
    model.set_output_embeddings(floats)
    try:
        embeddings = type(model).resize_token_embeddings(model, *args, **options)
        floats = model.get_output_embeddings()
        packed = quantize(floats.weight, rotation=head.rotation)
        head = counterpart(floats, [packed], head.precision, head.rounding)
    finally:
        model.set_output_embeddings(head)
    return embeddings
