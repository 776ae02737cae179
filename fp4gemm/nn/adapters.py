"""Makes MXFP4 layers known to PEFT, which adapts only an `nn.Linear`."""

from typing import TypeVar

from torch import nn

from fp4gemm.format.tensor import describe
from fp4gemm.nn.modules import MXFP4Linear

Model = TypeVar("Model", bound=nn.Module)


class AdaptableMXFP4Linear(MXFP4Linear, nn.Linear):  # type: ignore[misc, override]
    """A class of its own, since programs tell float layers from ours by `isinstance(layer, nn.Linear)`."""


def prepare_for_peft(model: Model) -> Model:
    """Makes each `MXFP4Linear` an `nn.Linear` too, in place, so that PEFT gives it an adapter."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is {describe(model)}; it must be a torch.nn.Module")
    for layer in model.modules():
        if type(layer) is MXFP4Linear:
            layer.__class__ = AdaptableMXFP4Linear
    return model
