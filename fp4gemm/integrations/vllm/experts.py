"""vLLM's routed experts on `fp4gemm.moe`. vLLM routes, runs the shared experts and sums over the ranks."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase

import fp4gemm
from fp4gemm.activation import Activation, GeGLU, ReLU2, SwiGLU
from fp4gemm.format.layouts import round_up
from fp4gemm.format.rounding import BLOCK
from fp4gemm.integrations.vllm.method import Method, Settings, Startup, add_parameter, refusal
from fp4gemm.nn.fused_experts import deinterleave

GATE_UP, DOWN = "w13_", "w2_"
_GPT_OSS = "swigluoai"  # whose gate and up rows alternate


class Fp4gemmExpertsMethod(Method, FusedMoEMethodBase):
    weight_dtype = "mxfp4"  # which has GPT-OSS's loader cut on whole blocks
    topk_indices_dtype = torch.int32

    def __init__(self, name: str, settings: Settings, startup: Startup, layer: Any) -> None:
        Method.__init__(self, name, settings, startup)
        FusedMoEMethodBase.__init__(self, layer.moe_config)
        if cause := _why_not(layer):
            raise refusal(name, cause)
        self.activation = _activation_of(name, layer)
        self.interleaved = layer.activation.value == _GPT_OSS
        self.max_tokens *= self.moe.dp_size * self.moe.pcp_size  # whose tokens are gathered

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *args: Any, **kwargs: Any
    ) -> tuple[int, int]:
        """Each rank takes the same number of whole blocks, and the last are padded with zeros."""
        if intermediate_size_per_partition % BLOCK:
            if self.moe.has_bias and not self.interleaved:
                raise refusal(
                    self.name,
                    f"vLLM would cut its biases every {intermediate_size_per_partition} rows, which is not "
                    f"whole blocks of {BLOCK}; pass --enable-expert-parallel, or use fewer ranks",
                )
            self.moe.tp_shard_with_padding = True
        return hidden_size, round_up(intermediate_size_per_partition, BLOCK)

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        width, loader = intermediate_size_per_partition, attributes["weight_loader"]
        shapes = {
            GATE_UP: (num_experts, self.activation.projections * width, hidden_size),
            DOWN: (num_experts, hidden_size, width),
        }
        gate_up_scales, down_scales = (
            self.create_bank(layer, bank, shape, weight_loader=loader, quant_method="group")
            for bank, shape in shapes.items()
        )
        if self.interleaved:  # GPT-OSS's loader leaves the padding as it finds it
            loaded = max(self.moe.intermediate_size - self.moe.tp_rank * width, 0)
            gate_up_scales[:, 2 * loaded :] = down_scales[..., loaded // BLOCK :] = 0
        if self.moe.has_bias:
            for bank, shape in shapes.items():
                zeros = torch.zeros(shape[:2], dtype=params_dtype)
                add_parameter(layer, bank + "bias", zeros, weight_loader=loader)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """It configures vLLM's own kernels."""

    def process_weights_after_loading(self, layer: Any) -> None:
        self.prepare_bank(layer, GATE_UP, deinterleave if self.interleaved else None)
        self.prepare_bank(layer, DOWN)
        if self.interleaved and self.moe.has_bias:
            layer.w13_bias.data.copy_(deinterleave(layer.w13_bias.data))
        x = layer.w2_weight_scale.new_zeros(1, layer.hidden_size, dtype=self.dtype)
        ids = x.new_zeros(1, layer.top_k, dtype=self.topk_indices_dtype)
        options = self.activation, layer.top_k, self.moe.has_bias, layer.use_ep
        self.warm_up(lambda: self.apply(layer, x, ids.float(), ids), *options)

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *shared: Any, **named: Any
    ) -> Tensor:
        if layer.apply_router_weight_on_input:
            x, topk_weights = (x * topk_weights).to(x.dtype), torch.ones_like(topk_weights)
        return fp4gemm.moe(
            x,
            self.weight(layer, GATE_UP),
            self.weight(layer, DOWN),
            topk_weights.float(),
            topk_ids,
            precision=self.settings.precision,
            rounding=self.settings.rounding,
            activation=self.activation,
            gate_up_bias=layer.w13_bias if self.moe.has_bias else None,
            down_bias=layer.w2_bias if self.moe.has_bias else None,
            expert_map=layer.expert_map,
        )


def _why_not(layer: Any) -> str | None:
    moe = layer.moe_config
    parallel = moe.moe_parallel_config
    if moe.is_lora_enabled:
        return "it has no LoRA on experts"
    if parallel.enable_eplb:
        return "it cannot move experts among the ranks, as --enable-eplb does"
    if parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels:
        return f"the all-to-all back end is {parallel.all2all_backend}, and it needs allgather_reducescatter"
    if layer.expert_map_manager.num_fused_shared_experts:
        return "the shared experts are fused with them; set VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS=0"
    if layer.apply_router_weight_on_input and layer.top_k > 1:
        return f"routing weights multiply the input, and top-k is {layer.top_k}, not 1"
    return None


def _activation_of(name: str, layer: Any) -> Activation:
    match layer.activation.value:
        case "silu":
            return SwiGLU(limit=layer.swiglu_limit)
        case "swigluoai":
            return SwiGLU(alpha=1.702, limit=7.0, up_offset=1.0)
        case "swigluoai_uninterleave":
            alpha, up_offset = layer.swiglu_alpha or 1.0, layer.swiglu_beta or 0.0
            return SwiGLU(alpha=alpha, limit=layer.swiglu_limit, up_offset=up_offset)
        case "gelu_tanh":
            return GeGLU()
        case "relu2_no_mul":
            return ReLU2()
    raise refusal(name, f"its activation is {layer.activation.value}, and not SwiGLU, tanh GeGLU or ReLU²")
