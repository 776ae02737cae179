"""What an MXFP4 module remembers of the float one that it replaced, so that it can become that again."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_OF_ACCELERATE = frozenset({"forward", "_old_forward", "_hf_hook"})
_OF_MXFP4_MODULES = ("precision", "rounding", "collective", "activation", "weigh_input", "_slots", "_stores")


class FloatForm(NamedTuple):
    kind: type[nn.Module]
    attributes: dict[str, Any]
    children: dict[str, Any]

    @classmethod
    def of(cls, layer: nn.Module) -> "FloatForm":
        own = vars(layer).keys() - _OF_EVERY_MODULE - _OF_ACCELERATE - layer._parameters.keys()
        attributes = {name: value for name in own if not isinstance(value := vars(layer)[name], Tensor)}
        return cls(type(layer), attributes, dict(layer._modules))

    def build(self, parameters: Mapping[str, Tensor | None]) -> nn.Module:
        """A float module for one call, whose parameters may be any tensors."""
        layer = self.kind.__new__(self.kind)
        nn.Module.__init__(layer)
        vars(layer).update(self.attributes, _modules=dict(self.children), _parameters=dict(parameters))
        return layer


class Conv1DAsLinear(nn.Linear):
    """GPT-2's layer in floats again. An adapter took it for [N, K], so only its state dict has [K, N]."""

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight"] = destination[f"{prefix}weight"].T.contiguous()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        if (key := f"{prefix}weight") in state_dict:
            state_dict = state_dict | {key: state_dict[key].T}
        super()._load_from_state_dict(state_dict, prefix, *others)


def turn_into(layer: Any, form: FloatForm, parameters: Mapping[str, Tensor | None]) -> None:
    for name in (*_OF_MXFP4_MODULES, "batch_invariant", "float_form", "stops_float_loaders"):
        vars(layer).pop(name, None)
    object.__setattr__(layer, "__class__", form.kind)
    vars(layer).update(form.attributes)
    layer._modules.update(form.children)
    layer._buffers.pop("expert_map", None)
    layer._parameters = {
        name: each if each is None or isinstance(each, nn.Parameter) else nn.Parameter(each, False)
        for name, each in parameters.items()
    }
    if isinstance(layer, nn.Linear):
        layer.out_features, layer.in_features = layer.weight.shape
    if "_old_forward" in vars(layer):  # what accelerate's hook calls
        layer._old_forward = form.kind.forward.__get__(layer)
