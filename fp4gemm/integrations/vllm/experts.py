"""The method of vLLM's routed experts. vLLM routes, dispatches, moves experts and sums over the ranks."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.quantization.mxfp4 import Mxfp4MoEMethod

import fp4gemm
from fp4gemm.activation import Activation, GeGLU, ReLU2, SiTU, SwiGLU
from fp4gemm.format.layouts import round_up
from fp4gemm.format.rounding import BLOCK
from fp4gemm.integrations.vllm.method import Method, Settings, Startup, add_parameter, refusal
from fp4gemm.integrations.vllm.modular import dispatched_tokens, make_kernel
from fp4gemm.integrations.vllm.token_layouts import warm_up_batches
from fp4gemm.nn.fused_experts import deinterleave
from fp4gemm.ops.moe import eager_moe

GATE_UP, DOWN = "w13_", "w2_"
UNFUSE_ADVICE = "set VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS=0"
_GPT_OSS = "swigluoai"  # whose gate and up rows alternate


class Fp4gemmExpertsMethod(Method, FusedMoEMethodBase):
    weight_dtype = "mxfp4"  # which has GPT-OSS's loader cut on whole blocks
    supports_eplb = True
    moe_kernel: Any

    def __init__(self, name: str, settings: Settings, startup: Startup, layer: Any) -> None:
        Method.__init__(self, name, settings, startup)
        FusedMoEMethodBase.__init__(self, layer.moe_config)
        if cause := _why_not(layer):
            raise refusal(name, cause)
        self.activation = _activation_of(name, layer)
        self.interleaved = layer.activation.value == _GPT_OSS

    @property
    def topk_indices_dtype(self) -> torch.dtype:
        return super().topk_indices_dtype or torch.int32

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *args: Any, **kwargs: Any
    ) -> tuple[int, int]:
        """Each rank takes the same number of whole blocks, and the last are padded with zeros.

        A dispatcher may pad the hidden size too.
        """
        hidden_size, width = super().maybe_roundup_sizes(
            hidden_size, intermediate_size_per_partition, *args, **kwargs
        )
        if (stored := self.moe.intermediate_size_per_partition_unpadded) % BLOCK:
            if stored != width or (self.moe.has_bias and not self.interleaved):
                raise refusal(
                    self.name,
                    f"vLLM would cut its {'biases' if stored == width else 'weights'} every {stored} rows, "
                    f"which is not whole blocks of {BLOCK}; "
                    "pass --enable-expert-parallel, or use fewer ranks",
                )
            self.moe.tp_shard_with_padding = True
        return hidden_size, round_up(width, BLOCK)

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
        self.clear_padding(gate_up_scales, down_scales)
        if self.settings.has_float_scales:
            for bank in shapes:
                getattr(layer, self.keys(bank)[1]).weight_loader = Mxfp4MoEMethod.get_scale_weight_loader(
                    loader
                )
        if self.moe.has_bias:
            for bank, shape in shapes.items():
                zeros = torch.zeros(shape[:2], dtype=params_dtype)
                add_parameter(layer, bank + "bias", zeros, weight_loader=loader)

    def clear_padding(self, gate_up_scales: Tensor, down_scales: Tensor) -> None:
        """Loaders leave these scales as they find them, and NaN would say that the checkpoint lacks them."""
        moe, width = self.moe, self.moe.intermediate_size_per_partition
        gate_up_scales[..., moe.hidden_dim_unpadded // BLOCK :] = down_scales[
            :, moe.hidden_dim_unpadded :
        ] = 0
        if moe.tp_shard_with_padding:
            loaded = max(moe.intermediate_size - moe.tp_rank * width, 0)
        else:
            loaded = moe.intermediate_size_per_partition_unpadded
        down_scales[..., loaded // BLOCK :] = 0
        if self.interleaved:
            gate_up_scales[:, 2 * loaded :] = 0
        else:
            gate_up_scales.unflatten(1, (-1, width))[:, :, loaded:] = 0

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        """It tells dispatchers how to quantise tokens."""
        return FUSED_MOE_UNQUANTIZED_CONFIG

    def process_weights_after_loading(self, layer: Any) -> None:
        self.prepare_bank(layer, GATE_UP, deinterleave if self.interleaved else None)
        self.prepare_bank(layer, DOWN)
        if self.interleaved and self.moe.has_bias:
            layer.w13_bias.data.copy_(deinterleave(layer.w13_bias.data))
        if self.moe_kernel is None:
            self.moe_quant_config = self.get_fused_moe_quant_config(layer)
            dispatcher = maybe_make_prepare_finalize(
                self.moe,
                self.moe_quant_config,
                layer._expert_routing_tables(),
                allow_new_interface=True,
                input_dtype=self.dtype,
            )
            self.use_dispatcher(layer, dispatcher)

    def use_dispatcher(self, layer: Any, dispatcher: Any) -> None:
        """Pairs it with our experts, and warms those up on this rank alone."""
        self.moe_kernel = make_kernel(self.name, functools.partial(self.run, layer), self.moe, dispatcher)
        is_batched, top_k = dispatcher.activation_format.is_batched, layer.top_k
        # Sequence-parallel ranks share their tokens. Other ranks each send their own.
        senders = max(dispatcher.num_dispatchers() // self.moe.sp_size, self.moe.pcp_size)
        most_tokens, shared = self.max_tokens * senders, layer.expert_map_manager.num_fused_shared_experts
        x = layer.w2_weight_scale.new_zeros(1, layer.hidden_size, dtype=self.dtype)

        def example() -> None:
            if is_batched:
                ids = x.new_zeros(1, 1, dtype=torch.int32)
                self.run(layer, x, ids.float(), ids, torch.empty_like(x))
                return
            # Among expert-parallel ranks, aiter's routers add one more slot, which names no expert.
            for slots in {top_k + shared, top_k + shared + bool(shared and layer.use_ep)}:
                ids = x.new_zeros(1, slots, dtype=self.topk_indices_dtype)
                self.run(layer, x, ids.float(), ids, torch.empty_like(x), layer.expert_map)

        options = self.activation, top_k, shared, self.moe.has_bias, layer.use_ep, type(dispatcher).__name__
        self.warm_up(example, *options, max_tokens=most_tokens * top_k if is_batched else most_tokens)
        if is_batched:
            warm_up_batches(layer.local_num_experts, x)

    def run(
        self,
        layer: Any,
        x: Tensor,
        weights: Tensor,
        ids: Tensor,
        out: Tensor,
        expert_map: Tensor | None = None,
    ) -> None:
        """This rank's experts, on the tokens that have reached it."""
        moe: Any = fp4gemm.moe
        if self.moe_kernel.prepare_finalize.activation_format.is_batched:
            # There is room for every slot of every rank's tokens.
            moe = functools.partial(eager_moe, padding=self.moe.ep_size)
        moe(
            x,
            self.weight(layer, GATE_UP),
            self.weight(layer, DOWN),
            weights,
            ids,
            **self.options,
            activation=self.activation,
            gate_up_bias=layer.w13_bias if self.moe.has_bias else None,
            down_bias=layer.w2_bias if self.moe.has_bias else None,
            expert_map=expert_map,
            out=out,
        )

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any = None,
        shared_experts_input: Tensor | None = None,
    ) -> Tensor:
        if self.moe_kernel.fused_experts.is_padded:
            dispatched_tokens.set(len(x))
        gate_up_codes, down_codes = (getattr(layer, self.keys(bank)[0]) for bank in (GATE_UP, DOWN))
        return self.moe_kernel.apply(
            x,
            gate_up_codes,
            down_codes,
            topk_weights=topk_weights,
            topk_ids=topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )


def _why_not(layer: Any) -> str | None:
    moe, config = layer.moe_config, get_current_vllm_config()
    parallel, extra = moe.moe_parallel_config, config.additional_config
    if moe.is_lora_enabled:
        return "it has no LoRA on experts"
    if config.parallel_config.enable_elastic_ep:
        return "it cannot follow a change in the number of ranks, which --enable-elastic-ep allows"
    if parallel.use_passthrough_all2all or parallel.use_moonep_kernels:
        return (
            f"the all-to-all back end is {parallel.all2all_backend}, which works only with its own experts; "
            "choose another --all2all-backend, and leave out --moe-backend"
        )
    if isinstance(extra, dict) and extra.get("decode_backend", "auto") != "auto":
        return f"the decode back end is {extra['decode_backend']}, whose kernels read the weights themselves"
    is_gathered = parallel.use_ag_rs_all2all_kernels or not parallel.use_all2all_kernels
    if layer.expert_map_manager.num_fused_shared_experts and not is_gathered:
        return f"{parallel.all2all_backend} sends no tokens to fused shared experts; {UNFUSE_ADVICE}"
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
        case "situ":
            moe = layer.moe_config
            up_limit = moe.activation_situ_linear_beta or 0  # vLLM's kernels take 0 or less as none
            return SiTU(gate_limit=moe.activation_situ_beta, up_limit=up_limit if up_limit > 0 else None)
        case "gelu_tanh":
            return GeGLU()
        case "relu2_no_mul":
            return ReLU2()
    raise refusal(
        name, f"its activation is {layer.activation.value}, and not SwiGLU, SiTU, tanh GeGLU or ReLU²"
    )
