"""The MXFP4 counterparts of `nn.Linear` and of transformers' expert modules."""

import functools
import importlib
from typing import Any, Self

import torch
from torch import Tensor

from fp4gemm.activation import PLAIN_SWIGLU, Activation
from fp4gemm.format.rounding import DEFAULT_ROUNDING, Rounding
from fp4gemm.format.tensor import MXFP4Tensor, describe, quantize
from fp4gemm.nn.layer_weight import LayerWeight
from fp4gemm.nn.packed import PackedModule
from fp4gemm.ops.checks import check_activation, weight_signature_of
from fp4gemm.ops.public import linear, moe


class MXFP4Linear(PackedModule):
    """`fp4gemm.linear` as a module. A float32 input is computed in bfloat16 and returned as float32.

    Its state dict holds `weight_blocks` [N, K/2], `weight_scales` [N, K/32] and `bias`.
    """

    bias: torch.nn.Parameter | None

    def __init__(
        self,
        weight: MXFP4Tensor,
        bias: Tensor | None = None,
        *,
        precision: str = "a16w4",
        rounding: Rounding = DEFAULT_ROUNDING,
    ) -> None:
        super().__init__(precision, rounding, weight=weight)
        if len(weight.shape) != 2:
            raise ValueError(f"weight has shape {list(weight.shape)}; it must be one matrix, [N, K]")
        self._adopt_bias("bias", bias, weight)
        _watch_for_adapters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _watch_for_adapters()

    @classmethod
    def from_linear(
        cls,
        layer: torch.nn.Linear,
        *,
        precision: str = "a16w4",
        rounding: Rounding = DEFAULT_ROUNDING,
        rotation: int | None = None,
    ) -> Self:
        """Quantises the layer's weight and shares its bias."""
        if not isinstance(layer, torch.nn.Linear) or isinstance(layer, MXFP4Linear):
            raise TypeError(f"layer is {describe(layer)}; it must be a torch.nn.Linear in floats")
        weight = quantize(layer.weight, rounding=rounding, rotation=rotation)
        result = cls(weight, layer.bias, precision=precision, rounding=rounding)
        result.weight_dtype = layer.weight.dtype
        return result

    @property
    def weight(self) -> LayerWeight:
        w = self.held("weight")
        return LayerWeight(w.data, w.scales, w.shape, w.layout, True, w.rotation, self.weight_dtype)

    @weight.setter
    def weight(self, weight: MXFP4Tensor) -> None:
        if weight_signature_of("weight", weight)[0] != self.weight.shape:
            raise ValueError(f"weight has shape {list(weight.shape)}; it must be {list(self.weight.shape)}")
        self.hold("weight", weight)

    @property
    def in_features(self) -> int:
        return self.weight.shape[1]

    @property
    def out_features(self) -> int:
        return self.weight.shape[0]

    def forward(self, input: Tensor) -> Tensor:
        return self.compute(input) if self.collective is None else self.collective(self.compute, input)

    def compute(self, x: Tensor) -> Tensor:
        if autocast := _autocast_dtype(x):
            x = x.to(autocast)
        elif x.dtype == torch.float32:
            return self.compute(x.bfloat16()).float()
        bias = bias_for(x, self.bias)
        return linear(x, self.held("weight"), bias, precision=self.precision, rounding=self.rounding)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, {super().extra_repr()}"


class MXFP4Experts(PackedModule):
    """`fp4gemm.moe` as a module, called as transformers calls its experts: ids first, then weights.

    `gate_up` is [E, 2 * I, H] with the gate rows first, or [E, I, H] for `ReLU2`, and `down` is [E, H, I].
    With `weigh_input` a routing weight multiplies its expert's input and not its result, as in Llama 4.
    Its state dict holds `gate_up_blocks`, `gate_up_scales`, `gate_up_bias` and the same three for `down`.
    """

    gate_up_bias: torch.nn.Parameter | None
    down_bias: torch.nn.Parameter | None
    expert_map: Tensor | None
    weigh_input = False

    def __init__(
        self,
        gate_up: MXFP4Tensor,
        down: MXFP4Tensor,
        *,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        activation: Activation = PLAIN_SWIGLU,
        weigh_input: bool = False,
        precision: str = "a16w4",
        rounding: Rounding = DEFAULT_ROUNDING,
    ) -> None:
        super().__init__(precision, rounding, gate_up=gate_up, down=down)
        check_activation(activation)
        rows = activation.projections * down.shape[-1]
        if len(down.shape) != 3 or gate_up.shape != (down.shape[0], rows, down.shape[1]):
            raise ValueError(
                f"gate_up has shape {list(gate_up.shape)} and down {list(down.shape)}; "
                f"they must be [E, {'2 * I' if activation.projections == 2 else 'I'}, H] and [E, H, I]"
            )
        if gate_up.rotation != down.rotation:
            raise ValueError(
                f"gate_up has rotation={gate_up.rotation} and down rotation={down.rotation}; they must agree"
            )
        self.activation, self.weigh_input = activation, weigh_input
        self._adopt_bias("gate_up_bias", gate_up_bias, gate_up)
        self._adopt_bias("down_bias", down_bias, down)
        self.register_buffer("expert_map", None, persistent=False)
        _watch_for_adapters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _watch_for_adapters()

    @property
    def gate_up(self) -> MXFP4Tensor:
        return self.held("gate_up")

    @property
    def down(self) -> MXFP4Tensor:
        return self.held("down")

    @property
    def num_experts(self) -> int:
        """How many experts ids may name, those on other ranks included."""
        return self.down.shape[0] if self.expert_map is None else len(self.expert_map)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        inputs = hidden_states, top_k_index, top_k_weights
        return self.compute(*inputs) if self.collective is None else self.collective(self.compute, *inputs)

    def compute(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:  # type: ignore[override]
        if x.dtype == torch.float32:
            return self.compute(x.to(_autocast_dtype(x) or torch.bfloat16), ids, weights).float()
        if not self.weigh_input:
            return self._moe(x, ids, weights)
        # Each slot becomes a token of its own, with one expert.
        slots = (x.unsqueeze(-2) * weights.unsqueeze(-1)).to(x.dtype)
        return self._moe(slots, ids.unsqueeze(-1), torch.ones_like(weights).unsqueeze(-1)).sum(
            -2, dtype=x.dtype
        )

    def _moe(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return moe(
            x,
            self.held("gate_up"),
            self.held("down"),
            weights,
            ids,
            precision=self.precision,
            rounding=self.rounding,
            activation=self.activation,
            gate_up_bias=bias_for(x, self.gate_up_bias),
            down_bias=bias_for(x, self.down_bias),
            expert_map=self.expert_map,
        )

    def extra_repr(self) -> str:
        experts, hidden, inter = self.down.shape
        return f"experts={experts}, hidden={hidden}, intermediate={inter}, {super().extra_repr()}"


def bias_for(x: Tensor, bias: Tensor | None) -> Tensor | None:
    """The kernels add a bias in x's dtype or in float32, which holds any other exactly."""
    return bias if bias is None or bias.dtype == x.dtype else bias.float()


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    kind = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


@functools.cache
def _watch_for_adapters() -> None:
    """PEFT has no registry for another library's layers, so torch tells us when it wraps one of ours."""

    def on_new_child(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
        by_peft = type(parent).__module__.startswith("peft.")
        if (
            by_peft
            and child is not None
            and any(isinstance(module, PackedModule) for module in child.modules())
        ):
            importlib.import_module("fp4gemm.integrations.peft").adapt(parent, child)

    torch.nn.modules.module.register_module_module_registration_hook(on_new_child)
