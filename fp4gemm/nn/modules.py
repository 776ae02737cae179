"""The MXFP4 counterparts of `nn.Linear` and of transformers' expert modules."""

import functools
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from fp4gemm.activation import PLAIN_SWIGLU, Activation
from fp4gemm.format.layer_weight import LayerWeight
from fp4gemm.format.rounding import DEFAULT_ROUNDING, Rounding
from fp4gemm.format.tensor import MXFP4Tensor, describe, quantize
from fp4gemm.format.weight_store import Order
from fp4gemm.nn.float_forms import FloatForm
from fp4gemm.nn.fused_experts import interleave
from fp4gemm.nn.packed import PackedModule
from fp4gemm.ops.checks import check_activation
from fp4gemm.ops.public import linear, moe


class MXFP4Linear(PackedModule, nn.Linear):  # type: ignore[misc]
    """`fp4gemm.linear` as a module. A float32 input is computed in bfloat16 and returned as float32.

    Its state dict holds `weight_blocks` [N, K/2], `weight_scales` [N, K/32] and `bias`.
    """

    weight: LayerWeight  # type: ignore[assignment]
    float_form = FloatForm(nn.Linear, {}, {})

    def __init__(
        self,
        weight: MXFP4Tensor,
        bias: Tensor | None = None,
        *,
        precision: str = "a16w4",
        rounding: Rounding = DEFAULT_ROUNDING,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__(precision, rounding, batch_invariant)
        self.hold("weight", weight)
        if len(weight.shape) != 2:
            raise ValueError(f"weight has shape {list(weight.shape)}; it must be one matrix, [N, K]")
        self._adopt_bias("bias", bias, weight)

    @classmethod
    def from_linear(
        cls,
        layer: nn.Linear,
        *,
        precision: str = "a16w4",
        rounding: Rounding = DEFAULT_ROUNDING,
        rotation: int | None = None,
        batch_invariant: bool = False,
    ) -> Self:
        """Quantises the layer's weight and shares its bias."""
        if not isinstance(layer, nn.Linear) or isinstance(layer, MXFP4Linear):
            raise TypeError(f"layer is {describe(layer)}; it must be a torch.nn.Linear in floats")
        weight = quantize(layer.weight, rounding=rounding, rotation=rotation)
        result = cls(
            weight, layer.bias, precision=precision, rounding=rounding, batch_invariant=batch_invariant
        )
        result.hold("weight", result.held("weight"), layer.weight.dtype)
        return result

    def __setattr__(self, name: str, value: Any) -> None:
        # transformers and diffusers set a size to what it is.
        if name not in ("in_features", "out_features") or value != getattr(self, name):
            super().__setattr__(name, value)

    @property
    def in_features(self) -> int:  # type: ignore[override]
        return self._slots["weight"].shape[1]

    @property
    def out_features(self) -> int:  # type: ignore[override]
        return self._slots["weight"].shape[0]

    def float_parameters(
        self, given: Mapping[str, Tensor], for_good: bool = False
    ) -> dict[str, Tensor | None]:
        return {**self.float_weights(given), "bias": self.bias}

    def forward(self, input: Tensor) -> Tensor:
        compute = self.compute if self.runs_packed() else self._in_floats
        return compute(input) if self.collective is None else self.collective(compute, input)

    def _in_floats(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight, self.bias)

    def compute(self, x: Tensor) -> Tensor:
        if autocast := _autocast_dtype(x):
            x = x.to(autocast)
        elif x.dtype == torch.float32:
            return self.compute(x.bfloat16()).float()
        bias = bias_for(x, self.bias)
        return linear(
            x,
            self.held("weight"),
            bias,
            precision=self.precision,
            rounding=self.rounding,
            batch_invariant=self.batch_invariant,
        )

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, {super().extra_repr()}"


class MXFP4Experts(PackedModule):
    """`fp4gemm.moe` as a module, called as transformers calls its experts: ids first, then weights.

    `gate_up` is [E, 2 * I, H] with the gate rows first, or [E, I, H] for `ReLU2`, and `down` is [E, H, I].
    With `weigh_input` a routing weight multiplies its expert's input and not its result, as in Llama 4.
    Its state dict holds `gate_up_blocks`, `gate_up_scales`, `gate_up_bias` and the same three for `down`.
    """

    gate_up_bias: nn.Parameter | None
    down_bias: nn.Parameter | None
    expert_map: Tensor | None
    weigh_input = False
    float_order = Order()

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
        batch_invariant: bool = False,
    ) -> None:
        super().__init__(precision, rounding, batch_invariant)
        check_activation(activation)
        self.activation, self.weigh_input = activation, weigh_input
        self.hold("gate_up", gate_up)
        self.hold("down", down)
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
        self._adopt_bias("gate_up_bias", gate_up_bias, gate_up)
        self._adopt_bias("down_bias", down_bias, down)
        self.register_buffer("expert_map", None, persistent=False)

    @property
    def is_transposed(self) -> bool:
        """Whether `gate_up_proj` and `down_proj` are [E, K, N], as PEFT asks. Llama 4's do not say."""
        return self.float_order.transposed and not self.weigh_input

    def parameter_of(self, name: str) -> tuple[str, Order]:
        if name == "down":
            return "down_proj", self.float_order._replace(interleaved=False)
        return "gate_up_proj" if self.activation.projections == 2 else "up_proj", self.float_order

    def float_parameters(
        self, given: Mapping[str, Tensor], for_good: bool = False
    ) -> dict[str, Tensor | None]:
        parameters: dict[str, Any] = self.float_weights(given)
        for name, bias in ("gate_up", self.gate_up_bias), ("down", self.down_bias):
            parameter, order = self.parameter_of(name)
            if bias is not None and order.interleaved:
                if for_good:
                    bias.data = interleave(bias.data)
                parameters[f"{parameter}_bias"] = bias if for_good else interleave(bias)
            elif bias is not None:
                parameters[f"{parameter}_bias"] = bias
        return parameters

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

    def forward(self, hidden_states: Tensor, top_k_index: Any = None, top_k_weights: Any = None) -> Tensor:
        inputs = hidden_states, top_k_index, top_k_weights
        if top_k_index is None or not self.runs_packed():
            return self._in_floats(*(each for each in inputs if each is not None))
        return self.compute(*inputs) if self.collective is None else self.collective(self.compute, *inputs)

    def _in_floats(self, *inputs: Tensor) -> Tensor:
        """PEFT adds an adapter to a whole bank for one call. Llama 4 then calls with no ids, as in floats."""
        if self.float_form is None or self.collective is not None:
            raise TypeError(
                "these experts run only on their MXFP4 weights, with top_k_index and top_k_weights"
            )
        return self.float_form.build(self.float_parameters({})).forward(*inputs)

    def compute(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:  # type: ignore[override]
        if x.dtype == torch.float32:
            return self.compute(x.to(_autocast_dtype(x) or torch.bfloat16), ids, weights).float()
        if not self.weigh_input:
            return self._moe(x, ids, weights)
        # Each slot becomes a token of its own, with one expert.
        slots = (x.unsqueeze(-2) * weights.unsqueeze(-1)).to(x.dtype)
        results = self._moe(slots, ids.unsqueeze(-1), torch.ones_like(weights).unsqueeze(-1))
        if self.batch_invariant:  # torch orders a sum by the tensor's shape
            return functools.reduce(torch.add, results.float().unbind(-2)).to(x.dtype)
        return results.sum(-2, dtype=x.dtype)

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
            batch_invariant=self.batch_invariant,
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
