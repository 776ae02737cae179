"""vLLM's linear layers on `fp4gemm.linear`. vLLM cuts them among the ranks, and sums their results."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import LinearMethodBase, RowParallelLinear
from vllm.model_executor.layers.quantization.input_hadamard import InputHadamardFusable

import fp4gemm
from fp4gemm.format.rounding import BLOCK
from fp4gemm.integrations.vllm.method import Method, refusal
from fp4gemm.nn.modules import bias_for


class Fp4gemmLinearMethod(Method, LinearMethodBase, InputHadamardFusable):
    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        k = input_size_per_partition
        if k % BLOCK:
            raise refusal(
                self.name,
                f"each rank has {k} of its {input_size} inputs, which is not whole blocks of {BLOCK}; "
                "choose another tensor-parallel size",
            )
        shape = sum(output_partition_sizes), k
        self.create_bank(
            layer, "", shape, output_dim=0, input_dim=1, weight_loader=attributes["weight_loader"]
        )

    def process_weights_after_loading(self, layer: Any) -> None:
        self.prepare_bank(layer, "")
        adds_bias = not getattr(layer, "skip_bias_add", False) and not (
            isinstance(layer, RowParallelLinear) and layer.tp_rank > 0
        )
        bias = layer.bias if adds_bias else None
        x = layer.weight_scale.new_zeros(1, self.specs[""].shape[1], dtype=self.dtype)
        bias_dtype = None if bias is None else bias.dtype
        self.warm_up(lambda: self.apply(layer, x, bias), bias_dtype, max_tokens=self.max_tokens)

    def fuse_input_hadamard(self, layer: Any, size: int) -> bool:
        """Whether our kernels do a Quark checkpoint's rotation. vLLM does any other size, beforehand."""
        return size == self.settings.rotation

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return fp4gemm.linear(x, self.weight(layer, ""), bias_for(x, bias), **self.options)
