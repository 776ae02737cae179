"""Tiny source checkpoints, laid out as published ones are, and the command that converts them."""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from typer.testing import CliRunner

from fp4gemm.cli import app


def run(*arguments):
    return CliRunner().invoke(app, ["convert", *map(str, arguments)])


def converted(*arguments):
    result = run(*arguments)
    assert result.exit_code == 0, result.output or result.exception
    return result.stdout


def refused(*arguments):
    result = run(*arguments)
    assert result.exit_code == 1 and result.stderr.count("error: ") == 1, result.output
    return result.stderr


def kl_in(output):
    return float(re.search(r"KL divergence from the source +([\d.]+)", output)[1])


def tensors_in(folder):
    return {
        key: each.clone() for path in folder.glob("*.safetensors") for key, each in load_file(path).items()
    }


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def files_in(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def write_source(folder, config, tensors, files=1):
    """With several files, a matrix and its scales may lie in different ones, as in published models."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if files == 1:
        save_file(tensors, folder / "model.safetensors")
        return folder
    file_of = {
        key: f"model-{1 + index * files // len(tensors):05}-of-{files:06}.safetensors"
        for index, key in enumerate(tensors)
    }
    for name in set(file_of.values()):
        save_file({key: each for key, each in tensors.items() if file_of[key] == name}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": file_of}))
    return folder


def add_tokenizer(folder):
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(128)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, unk_token="w0")
    tokenizer.save_pretrained(folder)
    return tokenizer


def write_text(path, words=1000):
    lines = torch.randint(3, 15, (words // 10, 10), generator=torch.Generator().manual_seed(0)).tolist()
    path.write_text("\n".join(" ".join(f"w{index}" for index in line) for line in lines))
    return path


def in_fp8(weight, rows, columns):
    """Codes, a scale for each block, and the values that they stand for."""
    n, k = weight.shape
    padded = torch.nn.functional.pad(weight.float(), (0, -k % columns, 0, -n % rows))
    scales = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows)).abs().amax((1, 3)) / 448
    spread = torch.kron(scales, torch.ones(rows, columns))[:n, :k]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return codes, scales, (codes.float() * spread).to(weight.dtype)


# DeepSeek-R1's config.json, with small sizes. 160 and 192 rows are not whole blocks of 128.
DEEPSEEK = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
    "model_type": "deepseek_v3",
    "torch_dtype": "bfloat16",
    "vocab_size": 128,
    "hidden_size": 256,
    "intermediate_size": 192,
    "moe_intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_nextn_predict_layers": 1,
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "q_lora_rank": 64,
    "kv_lora_rank": 128,
    "qk_rope_head_dim": 32,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "max_position_embeddings": 1024,
    "rope_theta": 10000,
    "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    | {"beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0},
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
BLOCK_FP8 = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}


def deepseek(folder, twin=None, **changes):
    """A random DeepSeek-V3 in block FP8, with an MTP layer. `twin` is a folder for its values in bf16."""
    config = DEEPSEEK | changes
    (vocabulary, hidden), depth = (config["vocab_size"], config["hidden_size"]), config["num_hidden_layers"]
    heads, rope, experts = (
        config["num_attention_heads"],
        config["qk_rope_head_dim"],
        config["n_routed_experts"],
    )
    q, kv, nope, v = (
        config[key] for key in ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim")
    )
    shapes = {
        "model.embed_tokens": (vocabulary, hidden),
        "model.norm": (hidden,),
        "lm_head": (vocabulary, hidden),
    }
    floats, generator = {}, torch.Generator().manual_seed(0)
    for layer in range(depth + 1):
        own = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
        attention = {"q_a_proj": (q, hidden), "q_a_layernorm": (q,), "q_b_proj": (heads * (nope + rope), q)}
        attention |= {"kv_a_proj_with_mqa": (kv + rope, hidden), "kv_a_layernorm": (kv,)}
        attention |= {"kv_b_proj": (heads * (nope + v), kv), "o_proj": (hidden, heads * v)}
        own |= {f"self_attn.{name}": shape for name, shape in attention.items()}
        mlps, inner = ["mlp"], config["intermediate_size"]
        if layer >= config["first_k_dense_replace"]:
            mlps = ["mlp.shared_experts", *(f"mlp.experts.{each}" for each in range(experts))]
            own["mlp.gate"], inner = (experts, hidden), config["moe_intermediate_size"]
            floats[f"model.layers.{layer}.mlp.gate.e_score_correction_bias"] = torch.zeros(experts)
        for mlp in mlps:
            own |= {f"{mlp}.{each}_proj": (inner, hidden) for each in ("gate", "up")}
            own[f"{mlp}.down_proj"] = (hidden, inner)
        if layer == depth:
            own |= {"enorm": (hidden,), "hnorm": (hidden,), "eh_proj": (hidden, 2 * hidden)}
            own |= {"embed_tokens": (vocabulary, hidden), "shared_head.head": (vocabulary, hidden)}
            own["shared_head.norm"] = (hidden,)
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in own.items()}

    stored = dict(floats)
    for name, shape in shapes.items():
        values = torch.randn(shape, generator=generator)
        values = (values * shape[-1] ** -0.5 if shape[1:] else (values / 2).exp()).bfloat16()
        stored[f"{name}.weight"] = floats[f"{name}.weight"] = values
        if "_proj" in name and not name.endswith("eh_proj"):
            parts = in_fp8(values, 128, 128)
            stored[f"{name}.weight"], stored[f"{name}.weight_scale_inv"], floats[f"{name}.weight"] = parts
    if twin is not None:
        add_tokenizer(write_source(twin, config, floats))
    add_tokenizer(write_source(folder, config | {"quantization_config": BLOCK_FP8}, stored, files=3 * depth))
    return folder
