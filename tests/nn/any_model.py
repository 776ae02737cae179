"""A tiny random model of any type that transformers has, and inputs for it."""

import copy
import inspect

import torch
import transformers
from transformers.models.auto import modeling_auto

from fp4gemm.integrations.transformers.checking import sample_inputs

TASKS = {
    "causal": (modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, transformers.AutoModelForCausalLM),
    "image": (
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        transformers.AutoModelForImageTextToText,
    ),
    "seq2seq": (
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        transformers.AutoModelForSeq2SeqLM,
    ),
}
IMAGE_TOKEN = 250
# Each small size, with the config fields that take it.
FIELDS = {
    256: "vocab_size unpadded_vocab_size vocab_size_per_layer_input",
    128: "mamba_d_ssm",
    96: """intermediate_size intermediate_size_mlp dense_intermediate_size ffn_dim ffn_hidden_size d_ff
        dff n_inner encoder_ffn_dim decoder_ffn_dim""",
    64: """hidden_size d_model n_embd dim embed_dim emb_dim embedding_dim embedding_size
        word_embed_proj_dim qk_head_dim index_head_dim lru_width attention_hidden_size out_hidden_size
        projection_dim vision_output_dim projection_hidden_size projector_input_dim projector_output_dim""",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        expert_ffn_hidden_size moe_shared_expert_intermediate_size head_dim global_head_dim d_kv
        kv_channels v_head_dim qk_rope_head_dim qk_nope_head_dim kv_lora_rank q_lora_rank o_lora_rank
        linear_head_dim linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim
        mamba_dt_rank time_step_rank laurel_rank hidden_size_per_layer_input""",
    16: "rotary_dim mamba_d_state ssm_state_size state_size",
    8: "chunk_size mamba_chunk_size",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts index_topk "
    "mamba_n_heads mamba_num_heads",
    2: """num_attention_heads attention_heads num_heads n_head n_heads encoder_attention_heads
        decoder_attention_heads num_key_value_heads num_global_key_value_heads linear_num_heads
        linear_num_key_heads linear_num_value_heads index_n_heads o_groups num_experts_per_tok
        top_k_experts num_experts_per_token moe_k moe_topk zero_expert_num""",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers",
    0: "num_kv_shared_layers",
}
SMALL = {field: size for size, fields in FIELDS.items() for field in fields.split()}
DEPTHS = (
    "num_hidden_layers num_layers n_layer n_layers depth encoder_layers decoder_layers num_decoder_layers"
)
SECTIONS = {"mrope_section": [4, 6, 6]}
# What those rules miss: fields whose default is None, and sizes that depend on one another.
SPECIAL = {
    "bamba": {"attn_layer_indices": [1]},
    "codegen": {"n_head": 4, "rotary_dim": 8},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 4},
    "nemotron": {"num_key_value_heads": 2},
    "nemotron_h": {"layers_block_type": ["mamba", "attention", "moe"]},
    "recurrent_gemma": {"num_hidden_layers": 3},
    **{name: {"head_dim": 32} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **{
        name: {"layer_types": ["linear_attention", "full_attention"]}
        for name in ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
    },
    **{
        f"{name}_text": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, **SECTIONS}}
        for name in ("qwen2_vl", "qwen2_5_vl", "qwen2_5_omni", "glm4v", "glm_ocr", "paddleocr_vl")
    },
    **{name: {"image_size": 28, "patch_size": 14} for name in ("clip_vision_model", "siglip_vision_model")},
    "gemma3": {"mm_tokens_per_image": 4},
}


def shrunk(config):
    fields = {
        name: value
        for name, value in vars(config).items()
        if not name.startswith("_") and name not in ("transformers_version", "per_layer_config")
    }
    depth = next((fields[name] for name in DEPTHS.split() if isinstance(fields.get(name), int)), 0)
    changes = {name: _small(name, value, depth) for name, value in fields.items()}
    changes = {name: value for name, value in changes.items() if value is not None}
    changes |= SPECIAL.get(config.model_type, {})
    try:
        return type(config)(**changes)
    except Exception:  # some configs derive a default from a size, so give them every field
        accepted = inspect.signature(type(config).__init__).parameters
        return type(config)(**{name: value for name, value in fields.items() if name in accepted} | changes)


def _small(name, value, depth):
    """The field's value in the tiny model, or None to leave it to its default."""
    if isinstance(value, transformers.PreTrainedConfig):
        return shrunk(value)
    if type(value) is int:
        if name.endswith(("token_id", "token_index")) and value > 255:
            return IMAGE_TOKEN if name.startswith("image_token") else 200 + sum(map(ord, name)) % 40
        return 2 if name in DEPTHS.split() else SMALL.get(name) if value > 0 else None
    if isinstance(value, list | tuple) and value:
        if name in SMALL and type(value[0]) is int:
            return [SMALL[name]] * (2 if len(value) == depth else len(value))
        if len(value) == depth > 2:  # one layer of each of the first two kinds
            return [value[0], next((each for each in value if each != value[0]), value[0])]
    return value | SECTIONS if isinstance(value, dict) and "mrope_section" in value else None


def any_model(model_type, task="causal", dtype=torch.bfloat16):
    changes = {"vision_config": {}} if model_type == "gemma4" and task == "image" else {}
    config = shrunk(transformers.AutoConfig.for_model(model_type, **changes))
    auto = TASKS[task][1]
    with torch.device("meta"):
        if (size := auto.from_config(copy.deepcopy(config)).num_parameters()) > 25e6:
            raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=dtype).eval()
    # Large enough for each layer to show in the logits, with no expert left empty.
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            is_bank = weight.dim() == 3 and "Experts" in type(module).__name__
            if is_bank or (
                weight.dim() == 2 and not isinstance(module, torch.nn.Embedding) and min(weight.shape) > 1
            ):
                weight.data.normal_(std=0.08)
    return model


def image_inputs(model):
    """The first of the usual ways to give an image that this model takes, or None."""
    vision = getattr(model.config, "vision_config", None)
    token = getattr(model.config, "image_token_id", None) or getattr(model.config, "image_token_index", None)
    if vision is None or token is None:
        return None
    size, patch = getattr(vision, "image_size", None), getattr(vision, "patch_size", None)
    forms = []
    if isinstance(size, int) and size < 100:
        forms.append(({"pixel_values": torch.randn(1, 3, size, size)}, 4))
    if isinstance(patch, int):
        width, grid = 3 * patch * patch, torch.tensor([[1, 4, 4]])
        frames = getattr(vision, "temporal_patch_size", 1)
        forms.append(({"pixel_values": torch.randn(16, width * frames), "image_grid_thw": grid}, 4))
        forms.append(({"pixel_values": torch.randn(16, 3, patch, patch), "image_grid_thw": grid}, 4))
        places = torch.cartesian_prod(torch.arange(6), torch.arange(6))[None]
        forms.append(({"pixel_values": torch.rand(1, 36, width), "image_position_ids": places}, 4))
    for form, count in forms:
        ids = torch.tensor([[5, *count * [token], 6, 7, 8]])
        inputs = form | {"input_ids": ids, "pixel_values": form["pixel_values"].to(model.dtype)}
        if "mm_token_type_ids" in inspect.signature(model.forward).parameters:
            inputs["mm_token_type_ids"] = (ids == token).int()
        if runs(model, inputs):
            return inputs
    return None


def runs(model, inputs):
    try:
        return bool(logits_of(model, inputs).isfinite().all())
    except Exception:
        return False


def inputs_of(model):
    return image_inputs(model) or sample_inputs(model)


@torch.no_grad()
def logits_of(model, inputs):
    torch.manual_seed(0)
    return model(**inputs).logits.float()
