"""What models that release 0.1 pickled refer to. `fp4gemm.nn` gives this module their modules' names too."""

import functools
from collections.abc import Callable
from typing import Any

import torch

import fp4gemm
from fp4gemm.format.tensor import MXFP4Tensor
from fp4gemm.nn.modules import MXFP4Linear

OLD_MODULES = ("fp4gemm.nn.adapters", "fp4gemm.nn.model_methods")
AdaptableMXFP4Linear = MXFP4Linear


def upgraded_layer(state: dict[str, Any]) -> dict[str, Any]:
    """It held plain weights in its buffers, and rotated ones apart."""
    buffers, dtype = state["_buffers"], state.pop("weight_dtype", torch.bfloat16)
    plain = {
        name: (buffers[data], buffers[scales]) for name, (data, scales, *_) in state.pop("_forms").items()
    }
    weights = {name: MXFP4Tensor.from_packed(*parts) for name, parts in plain.items()}
    weights |= state.pop("_rotated", {})
    return state | {
        "_slots": {},
        "_stores": {},
        "_weights": {name: (w, dtype) for name, w in weights.items()},
    }


def _Method(function: Callable[..., Any], model: Any) -> Callable[..., Any]:
    """It stood in a model's own attributes, over one of the three methods below."""
    return functools.partial(function, model)


def num_parameters(model: Any, *args: Any, **options: Any) -> int:
    return type(model).num_parameters(model, *args, **options)


def resize_token_embeddings(model: Any, *args: Any, **options: Any) -> Any:
    return type(model).resize_token_embeddings(model, *args, **options)


def save_pretrained(model: Any, *args: Any, **options: Any) -> None:
    # Converting nothing gives the model its quantiser, through which transformers saves it.
    type(model).save_pretrained(fp4gemm.nn.convert(model, exclude="*"), *args, **options)


def _refuse_save_pretrained(*arguments: object, **options: object) -> None:
    raise TypeError(
        "save_pretrained cannot write this model's MXFP4 layers; use fp4gemm.nn.save(model, folder)"
    )
