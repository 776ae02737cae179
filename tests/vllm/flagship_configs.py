"""Configs of a tiny DeepSeek-V4 and Kimi-K3, with the published fields."""

EXPERTS, HIDDEN, LATENT, INTER = 8, 512, 256, 128
_SIZES = {
    "vocab_size": 512,
    "hidden_size": HIDDEN,
    "moe_intermediate_size": INTER,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "torch_dtype": "bfloat16",
}
DEEPSEEK_V4 = {
    **_SIZES,
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "expert_dtype": "fp4",
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "num_hash_layers": 0,
    "compress_ratios": [0],
    "hidden_act": "silu",
    "swiglu_limit": 10.0,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "routed_scaling_factor": 1.5,
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "scale_fmt": "ue8m0",
        "weight_block_size": [128, 128],
    },
}
_MXFP4 = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32, "symmetric": True}
KIMI_K3 = {
    "architectures": ["KimiK3ForConditionalGeneration"],
    "model_type": "kimi_k3",
    "text_config": {
        **_SIZES,
        "model_type": "kimi_linear",
        "num_experts": EXPERTS,
        "num_shared_experts": 2,
        "num_experts_per_token": 6,
        "routed_expert_hidden_size": LATENT,
        "latent_moe_use_norm": True,
        "hidden_act": "situ",
        "activation_situ_beta": 4.0,
        "activation_situ_linear_beta": 25.0,
        "moe_router_activation_func": "sigmoid",
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "mla_use_nope": True,
        "quantization_config": {
            "quant_method": "compressed-tensors",
            "format": "mxfp4-pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {
                "group_0": {
                    "targets": ["Linear"],
                    "weights": {**_MXFP4, "dynamic": False, "scale_dtype": "torch.uint8"},
                    "input_activations": None,
                }
            },
            "ignore": ["re:.*self_attn.*", "re:.*shared_experts.*", "re:.*lm_head.*", "re:.*vision_tower.*"],
        },
    },
}
