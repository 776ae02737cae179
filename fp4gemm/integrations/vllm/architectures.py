"""Each known architecture's layers, as vLLM fuses them and cuts them among its ranks. It needs no vLLM."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from fp4gemm.activation import PLAIN_SWIGLU, Activation, SiTU, SwiGLU
from fp4gemm.format.layouts import ceil_div, round_up
from fp4gemm.format.rounding import BLOCK
from fp4gemm.problem import LinearProblem, MoeProblem, Problem

_VOCABULARY_PADDING = 64
_MOST_LAYERS = 1024


class Layer(NamedTuple):
    """`stored` is one of the checkpoint's matrices in it. `calls` gives its distinct calls over all ranks."""

    name: str
    stored: str
    calls: Callable[[], list[Problem]]


@dataclass(frozen=True)
class Sharding:
    """Only an MXFP4 layer has to divide into whole blocks, so its calls are worked out on request."""

    ranks: int
    expert_parallel: bool
    dtype: torch.dtype

    def share(self, size: int, what: str) -> int:
        if size % self.ranks:
            raise ValueError(f"its {size} {what} cannot be cut among {self.ranks} ranks")
        return size // self.ranks

    def whole(self, name: str, stored: str, n: int, k: int, bias: bool = False) -> Layer:
        return Layer(name, stored, lambda: [LinearProblem(1, n, k, bias=self.dtype if bias else None)])

    def row_parallel(self, name: str, stored: str, n: int, k: int, bias: bool = False) -> Layer:
        def calls() -> list[Problem]:
            if k % (self.ranks * BLOCK):
                raise ValueError(
                    f"the {k} inputs of {name} cannot be cut among {self.ranks} ranks in blocks of {BLOCK}"
                )
            # The first rank alone adds the bias.
            biases = [self.dtype] * bias + [None] * (self.ranks > 1 or not bias)
            return [LinearProblem(1, n, k // self.ranks, bias=each) for each in biases]

        return Layer(name, stored, calls)

    def experts(self, stored: str, layer: MoeProblem) -> Layer:
        def calls() -> list[Problem]:
            if not self.expert_parallel or self.ranks == 1:
                return [replace(layer, n=round_up(self.share(layer.n, "rows of an expert"), BLOCK))]
            if layer.experts < self.ranks:
                raise ValueError(f"its {layer.experts} experts cannot be dealt among {self.ranks} ranks")
            counts = dict.fromkeys([ceil_div(layer.experts, self.ranks), layer.experts // self.ranks])
            return [replace(layer, experts=count, expert_map=torch.int32) for count in counts]

        return Layer("experts", stored, calls)


def _attention(config: Any, cut: Sharding, qkv_bias: bool = False, o_bias: bool = False) -> Iterator[Layer]:
    heads, hidden = config.num_attention_heads, config.hidden_size
    width, shared = getattr(config, "head_dim", None) or hidden // heads, config.num_key_value_heads or heads
    # With fewer KV heads than ranks, each is held by several.
    own_shared = 1 if cut.ranks % shared == 0 else cut.share(shared, "KV heads")
    rows = (cut.share(heads, "attention heads") + 2 * own_shared) * width
    yield cut.whole("qkv_proj", "self_attn.q_proj", rows, hidden, qkv_bias)
    yield cut.row_parallel("o_proj", "self_attn.o_proj", hidden, heads * width, o_bias)


def _latent_attention(config: Any, cut: Sharding) -> Iterator[Layer]:
    heads, hidden = cut.share(config.num_attention_heads, "attention heads"), config.hidden_size
    queries = heads * (config.qk_nope_head_dim + config.qk_rope_head_dim)
    latent = config.kv_lora_rank + config.qk_rope_head_dim
    if config.q_lora_rank:
        yield cut.whole("fused_qkv_a_proj", "self_attn.q_a_proj", config.q_lora_rank + latent, hidden)
        yield cut.whole("q_b_proj", "self_attn.q_b_proj", queries, config.q_lora_rank)
    else:
        yield cut.whole("kv_a_proj_with_mqa", "self_attn.kv_a_proj_with_mqa", latent, hidden)
        yield cut.whole("q_proj", "self_attn.q_proj", queries, hidden)
    keys_and_values = heads * (config.qk_nope_head_dim + config.v_head_dim)
    yield cut.whole("kv_b_proj", "self_attn.kv_b_proj", keys_and_values, config.kv_lora_rank)
    yield cut.row_parallel("o_proj", "self_attn.o_proj", hidden, heads * cut.ranks * config.v_head_dim)


def _mlp(config: Any, cut: Sharding, module: str, size: int, bias: bool = False) -> Iterator[Layer]:
    kind, rows = "shared " * ("shared" in module), 2 * cut.share(size, f"rows of {module}")
    yield cut.whole(f"{kind}gate_up_proj", f"{module}.gate_proj", rows, config.hidden_size, bias)
    yield cut.row_parallel(f"{kind}down_proj", f"{module}.down_proj", config.hidden_size, size, bias)


def _experts(config: Any, size: int, experts: int, activation: Activation = PLAIN_SWIGLU) -> MoeProblem:
    return MoeProblem(1, size, config.hidden_size, experts, config.num_experts_per_tok, activation=activation)


def _llama(config: Any, cut: Sharding, index: int) -> Iterator[Layer]:
    bias, kind = getattr(config, "attention_bias", False), config.model_type
    yield from _attention(config, cut, bias or kind == "qwen2", bias and not kind.startswith("qwen"))
    yield from _mlp(config, cut, "mlp", config.intermediate_size, getattr(config, "mlp_bias", False))


def _llama4(config: Any, cut: Sharding, index: int) -> Iterator[Layer]:
    yield from _attention(config, cut)
    if (step := config.interleave_moe_layer_step) <= 0 or (index + 1) % step:
        yield from _mlp(config, cut, "feed_forward", config.intermediate_size_mlp)
        return
    yield from _mlp(config, cut, "feed_forward.shared_expert", config.intermediate_size)
    layer = _experts(config, config.intermediate_size, config.num_local_experts)
    yield cut.experts("feed_forward.experts.0.down_proj", layer)


def _mixtral(config: Any, cut: Sharding, index: int) -> Iterator[Layer]:
    yield from _attention(config, cut)
    layer = _experts(config, config.intermediate_size, config.num_local_experts)
    yield cut.experts("block_sparse_moe.experts.0.w2", layer)


def _gpt_oss(config: Any, cut: Sharding, index: int) -> Iterator[Layer]:
    yield from _attention(config, cut, qkv_bias=True, o_bias=True)
    activation = SwiGLU(alpha=1.702, limit=7.0, up_offset=1.0)
    layer = _experts(config, config.intermediate_size, config.num_local_experts, activation)
    yield cut.experts("mlp.experts.0.down_proj", replace(layer, gate_up_bias=cut.dtype, down_bias=cut.dtype))


def _qwen3_moe(config: Any, cut: Sharding, index: int) -> Iterator[Layer]:
    yield from _attention(config, cut, config.attention_bias)
    if index in (config.mlp_only_layers or ()) or (index + 1) % config.decoder_sparse_step:
        yield from _mlp(config, cut, "mlp", config.intermediate_size)
    else:
        layer = _experts(config, config.moe_intermediate_size, config.num_experts)
        yield cut.experts("mlp.experts.0.down_proj", layer)


def _deepseek(config: Any, cut: Sharding, index: int) -> Iterator[Layer]:
    is_glm = config.model_type == "glm4_moe"
    yield from _attention(config, cut, config.attention_bias) if is_glm else _latent_attention(config, cut)
    if index < config.first_k_dense_replace or index % getattr(config, "moe_layer_freq", 1):
        yield from _mlp(config, cut, "mlp", config.intermediate_size)
        return
    size = config.moe_intermediate_size
    if config.n_shared_experts:
        yield from _mlp(config, cut, "mlp.shared_experts", size * config.n_shared_experts)
    yield cut.experts("mlp.experts.0.down_proj", _experts(config, size, config.n_routed_experts))


def _deepseek_v4(config: Any, cut: Sharding, index: int) -> Iterator[Layer]:
    activation = SwiGLU(limit=config.swiglu_limit)
    layer = _experts(config, config.moe_intermediate_size, config.n_routed_experts, activation)
    yield cut.experts("ffn.experts.0.w2", layer)


def _kimi_k3(config: Any, cut: Sharding, index: int) -> Iterator[Layer]:
    """Its experts work on a projection of the hidden state, and vLLM pads a rank's share that is narrow."""
    size = config.moe_intermediate_size
    if cut.ranks > 1 and not cut.expert_parallel:
        size = max(size, cut.ranks * getattr(config, "min_moe_intermediate_per_partition", 256))
    layer = _experts(config, size, config.num_local_experts)
    if config.hidden_act == "situ":
        up_limit = getattr(config, "activation_situ_linear_beta", None) or None
        layer = replace(layer, activation=SiTU(gate_limit=config.activation_situ_beta, up_limit=up_limit))
    hidden = getattr(config, "routed_expert_hidden_size", None) or config.hidden_size
    yield cut.experts("block_sparse_moe.experts.0.w2", replace(layer, k=hidden))


# By the `model_type` of the text model.
ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), _llama),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "glm4_moe"), _deepseek),
    "llama4_text": _llama4,
    "mixtral": _mixtral,
    "gpt_oss": _gpt_oss,
    "qwen3_moe": _qwen3_moe,
    "deepseek_v4": _deepseek_v4,
    "kimi_k3": _kimi_k3,
}
# Of these only the routed experts are known. In the published format, named here, the plugin runs no more.
EXPERTS_ONLY = {"deepseek_v4": "fp8", "kimi_k3": "compressed-tensors"}
MISSES_ADVICE = "Serve it once with FP4GEMM_MISSES=misses.csv, and tune that file"


def layers_of(config: Any, cut: Sharding) -> Iterator[Layer]:
    """Every block's layers but its router, and then the head, with their whole names in the checkpoint."""
    if config.model_type not in ARCHITECTURES:
        raise ValueError(
            f"its architecture, {config.model_type}, is not one whose layers in vLLM are known "
            f"({', '.join(sorted(ARCHITECTURES))}). {MISSES_ADVICE}"
        )
    if config.num_hidden_layers > _MOST_LAYERS:
        raise ValueError(f"it has {config.num_hidden_layers} layers; at most {_MOST_LAYERS} are read")
    for index in range(config.num_hidden_layers):
        for layer in ARCHITECTURES[config.model_type](config, cut, index):
            yield layer._replace(stored=f"model.layers.{index}.{layer.stored}")
    if config.model_type not in ("gpt_oss", *EXPERTS_ONLY):  # whose heads vLLM never quantises
        rows = ceil_div(round_up(config.vocab_size, _VOCABULARY_PADDING), cut.ranks)
        yield cut.whole("lm_head", "lm_head", rows, config.hidden_size)
