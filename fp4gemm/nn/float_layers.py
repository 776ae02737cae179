"""The float layers that have an MXFP4 counterpart: their weights, and putting the counterpart in place."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fp4gemm.format.rounding import Rounding
from fp4gemm.format.tensor import MXFP4Tensor
from fp4gemm.format.weight_store import Order
from fp4gemm.nn.float_forms import Conv1DAsLinear, FloatForm
from fp4gemm.nn.fused_experts import (
    activation_of,
    bank_names,
    deinterleave,
    is_fused_experts,
    is_interleaved,
    is_transposed,
    weighs_input,
)
from fp4gemm.nn.modules import MXFP4Experts, MXFP4Linear
from fp4gemm.nn.packed import PackedModule


def is_plain_linear(module: nn.Module) -> bool:
    """Whether it computes what `nn.Linear` does, and nothing else. A subclass may do anything."""
    kind = type(module)
    ours = kind.__module__.startswith("transformers.") and kind.__name__ in ("Conv1D", "FalconLinear")
    return kind in (nn.Linear, Conv1DAsLinear) or ours


def weight_names(layer: nn.Module) -> tuple[str, ...]:
    return bank_names(layer) if is_fused_experts(layer) else ("weight",)


def k_last(layer: nn.Module, weight: Tensor) -> Tensor:
    """A view of one of the layer's weights as [..., N, K], or such a tensor as the layer would hold it."""
    return weight.mT if is_transposed(layer) or type(layer).__name__ == "Conv1D" else weight


def weights_of(layer: nn.Module) -> list[Tensor]:
    """[N, K], or the experts' two banks with gate and up rows in the module's own order."""
    return [k_last(layer, getattr(layer, name).detach()) for name in weight_names(layer)]


def counterpart(
    layer: Any, packed: Sequence[MXFP4Tensor], precision: str, rounding: Rounding
) -> PackedModule:
    """The MXFP4 module with these in place of `weights_of(layer)`. It shares the layer's biases."""
    result: PackedModule
    if is_fused_experts(layer):
        gate_up, down = packed
        bias, down_bias = (getattr(layer, f"{name}_bias", None) for name in bank_names(layer))
        if is_interleaved(layer):
            data, scales = map(deinterleave, gate_up.to_packed())
            gate_up = MXFP4Tensor.from_packed(data, scales, rotation=gate_up.rotation)
            bias = None if bias is None else nn.Parameter(deinterleave(bias.detach()), bias.requires_grad)
        activation = activation_of(layer)
        assert activation is not None
        result = MXFP4Experts(
            gate_up,
            down,
            gate_up_bias=bias,
            down_bias=down_bias,
            activation=activation,
            weigh_input=weighs_input(layer),
            precision=precision,
            rounding=rounding,
        )
    else:
        result = MXFP4Linear(packed[0], layer.bias, precision=precision, rounding=rounding)
    remember_form(result, layer, weights_of(layer)[0].dtype)
    result.train(layer.training)
    if hook := getattr(layer, "_hf_hook", None):
        # With a device_map, accelerate's hook brings the layer's input to its GPU.
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(result, hook)
    return result


def remember_form(packed: Any, layer: nn.Module, dtype: torch.dtype | None = None) -> None:
    """Tells an MXFP4 module which float one it stands for."""
    if isinstance(packed, MXFP4Experts):
        packed.float_form = FloatForm.of(layer)
        packed.float_order = Order(is_interleaved(layer), is_transposed(layer))
    else:
        is_conv1d = type(layer).__name__ == "Conv1D"
        packed.float_form = FloatForm(Conv1DAsLinear if is_conv1d else type(layer), {}, {})
    for name, weight in packed.weights().items():
        packed.hold(name, weight, dtype)


def put_in_place(model: nn.Module, names: Sequence[str], layer: PackedModule) -> nn.Module:
    """Returns the model, or the layer if the model was only that."""
    for name in names:
        if not name:
            return layer
        model.set_submodule(name, layer)
        if isinstance(layer, MXFP4Experts) and layer.weigh_input:
            from fp4gemm.nn.llama4 import route_sparsely

            route_sparsely(model.get_submodule(name.rpartition(".")[0]))
    return model
