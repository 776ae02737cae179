"""Tiny random MXFP4 checkpoints, and how far an engine's answers lie from `fp4gemm.nn`'s on them."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

import fp4gemm
from tests.vllm.engines import NEW_TOKENS, probe_inputs

# A last bit that differs can flip a rounded activation, and flips breed flips. So whole models agree only
# to about their precision's own error, and single layers show which precision ran: a8w4 is 3% from a16w4.
TOLERANCE = {"a16w4": 0.025, "a8w4": 0.12, "a4w4": 0.5}
PROBE_TOLERANCE = 0.01
_SIZES = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.06,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# 288 is nine blocks, which two ranks cannot share evenly.
_FAMILIES = {
    "gpt_oss": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "intermediate_size": 288,
        "sliding_window": 32,
    },
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 288},
    "qwen2": {},  # dense, with biases. vLLM runs it through transformers
    "mistral": {"sliding_window": None},  # dense, in vLLM's own code
    # A shared expert, and routing weights that multiply the input.
    "llama4_text": {"num_local_experts": 4, "num_experts_per_tok": 1, "intermediate_size_mlp": 384},
}


def converted(family, *, seed=0, sizes=None, **conversion):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **_SIZES | _FAMILIES[family] | (sizes or {}))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.3)
    return fp4gemm.nn.convert(model, **{"exclude": "lm_head", **conversion})


def write(folder, family, format, **conversion):
    fp4gemm.nn.save(converted(family, **conversion), folder, format=format)
    return folder


def edit(folder, change):
    """Calls `change(tensors, config)`, and stores what it leaves."""
    weights, config = folder / "model.safetensors", folder / "config.json"
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    entries = json.loads(config.read_text())
    change(tensors, entries)
    save_file(tensors, weights, {"format": "pt"})
    config.write_text(json.dumps(entries))
    return folder


@torch.no_grad()
def gap(answers, model):
    """The median gap in log-probability over the prompts or over the decoded tokens, whichever is larger."""
    prompted, decoded = [], []
    for tokens, logprobs in answers:
        ids = torch.tensor(tokens)
        expected = model(ids[None]).logits[0, :-1].float().log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        gaps = (torch.tensor(logprobs) - expected).abs()
        assert gaps.isfinite().all()
        prompted.append(gaps[:-NEW_TOKENS])
        decoded.append(gaps[-NEW_TOKENS:])
    larger = max(float(torch.cat(each).median()) for each in (prompted, decoded))
    print(f"gap in log-probability: {larger:.4f}")
    return larger


@torch.no_grad()
def probe_error(probed, model):
    """The largest relative error among the layers that `engines.probe` ran."""
    (x, weights, ids), block = probe_inputs(), model.model.layers[0]
    errors = []
    for name, result in probed.items():
        expected = block.self_attn.o_proj(x) if name == "o_proj" else block.mlp.experts(x, ids, weights)
        errors.append(float((torch.tensor(result) - expected).norm() / expected.float().norm()))
    print(f"relative error of single layers: {max(errors):.4f}")
    return max(errors)


def load(folder, **options):
    return fp4gemm.nn.load(folder, device="cpu", **options)
