"""Small random models built by transformers, and their dequantised twins."""

import copy

import torch
import transformers

import fp4gemm
from tests.support import exact_values

SIZES = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.15,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
FAMILIES = {
    "llama": {"tie_word_embeddings": True, "attention_bias": True},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "llama4_text": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "intermediate_size_mlp": 96,
        "head_dim": 16,
    },
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
        "head_dim": 16,
        "global_head_dim": 16,
        "vocab_size_per_layer_input": 128,
        "hidden_size_per_layer_input": 32,
    },
    "nemotron_h": {
        "layers_block_type": ["attention", "moe"],
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 32,
        "head_dim": 16,
    },
    "deepseek_v3": {
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
        "num_key_value_heads": 4,
    },
}
TOKENS = torch.arange(3, 99, 3).view(2, 16)


def tiny(family, dtype=torch.bfloat16, **changes):
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.5)
    # As `from_pretrained` does, so that a saved model comes back with the same types.
    for name, tensor in model.state_dict(keep_vars=True).items():
        if any(key in name for key in model._keep_in_fp32_modules_strict):
            tensor.data = tensor.data.float()
    return model


@torch.no_grad()
def logits(model, tokens=TOKENS):
    return model(tokens.to(model.device)).logits


def rounded(values):
    return exact_values(*fp4gemm.quantize(values).to_packed()).to(values.dtype)


@torch.no_grad()
def convert_with_twin(model, precision="a16w4", **options):
    """The converted model, and a copy whose ordinary layers hold the same values in floats."""
    twin = copy.deepcopy(model)
    fp4gemm.nn.convert(model, precision=precision, **options)
    for layer in model.conversion_report.converted:
        module = twin.get_submodule(layer.name)
        if isinstance(module, torch.nn.Linear):
            module.weight.copy_(rounded(module.weight))
            if precision == "a4w4":
                module.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0]))
        else:
            for bank in (each for each in module.parameters() if each.dim() == 3):
                bank = bank.mT if twin.config.model_type in ("gpt_oss", "llama4_text") else bank
                bank.copy_(rounded(bank))
    return model, twin


def typical_error(ours, theirs):
    """The median token's relative error. A near tie in a router may send the odd token elsewhere."""
    return ((ours.float() - theirs.float()).norm(dim=-1) / theirs.float().norm(dim=-1)).median().item()
