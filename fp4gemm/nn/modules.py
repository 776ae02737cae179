"""The MXFP4 counterparts of `nn.Linear` and of transformers' expert modules."""

from typing import Self

import torch
from torch import Tensor

from fp4gemm.format.rounding import DEFAULT_ROUNDING, Rounding
from fp4gemm.format.tensor import MXFP4Tensor, describe, quantize
from fp4gemm.nn.packed import PackedModule
from fp4gemm.ops.public import linear, moe
from fp4gemm.problem import PLAIN_SWIGLU, SwiGLU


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

    @classmethod
    def from_linear(
        cls, layer: torch.nn.Linear, *, precision: str = "a16w4", rounding: Rounding = DEFAULT_ROUNDING
    ) -> Self:
        """Quantises the layer's weight and shares its bias."""
        if not isinstance(layer, torch.nn.Linear):
            raise TypeError(f"layer is {describe(layer)}; it must be a torch.nn.Linear")
        weight = quantize(layer.weight, rounding=rounding)
        return cls(weight, layer.bias, precision=precision, rounding=rounding)

    @property
    def weight(self) -> MXFP4Tensor:
        return self.held("weight")

    @property
    def in_features(self) -> int:
        return self.weight.shape[1]

    @property
    def out_features(self) -> int:
        return self.weight.shape[0]

    def forward(self, input: Tensor) -> Tensor:
        return self.compute(input) if self.collective is None else self.collective(self.compute, input)

    def compute(self, x: Tensor) -> Tensor:  # type: ignore[override]
        if x.dtype == torch.float32:
            return self.compute(x.bfloat16()).float()
        return linear(x, self.held("weight"), self.bias, precision=self.precision, rounding=self.rounding)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, precision={self.precision!r}"


class MXFP4Experts(PackedModule):
    """`fp4gemm.moe` as a module, called as transformers calls its experts: ids first, then weights.

    `gate_up` is [E, 2 * I, H] with the gate rows first, and `down` is [E, H, I]. Its state dict holds
    `gate_up_blocks`, `gate_up_scales`, `gate_up_bias` and the same three for `down`.
    """

    gate_up_bias: torch.nn.Parameter | None
    down_bias: torch.nn.Parameter | None
    expert_map: Tensor | None

    def __init__(
        self,
        gate_up: MXFP4Tensor,
        down: MXFP4Tensor,
        *,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        activation: SwiGLU = PLAIN_SWIGLU,
        precision: str = "a16w4",
        rounding: Rounding = DEFAULT_ROUNDING,
    ) -> None:
        super().__init__(precision, rounding, gate_up=gate_up, down=down)
        if len(down.shape) != 3 or gate_up.shape != (down.shape[0], 2 * down.shape[2], down.shape[1]):
            raise ValueError(
                f"gate_up has shape {list(gate_up.shape)} and down {list(down.shape)}; "
                "they must be [E, 2 * I, H] and [E, H, I]"
            )
        if not isinstance(activation, SwiGLU):
            raise TypeError(f"activation is {describe(activation)}; it must be an fp4gemm.SwiGLU")
        self.activation = activation
        self._adopt_bias("gate_up_bias", gate_up_bias, gate_up)
        self._adopt_bias("down_bias", down_bias, down)
        self.register_buffer("expert_map", None, persistent=False)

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
            return self.compute(x.bfloat16(), ids, weights).float()
        return moe(
            x,
            self.held("gate_up"),
            self.held("down"),
            weights,
            ids,
            precision=self.precision,
            rounding=self.rounding,
            activation=self.activation,
            gate_up_bias=self.gate_up_bias,
            down_bias=self.down_bias,
            expert_map=self.expert_map,
        )

    def extra_repr(self) -> str:
        experts, hidden, inter = self.down.shape
        return f"experts={experts}, hidden={hidden}, intermediate={inter}, precision={self.precision!r}"
