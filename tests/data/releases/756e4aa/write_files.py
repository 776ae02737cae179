"""Writes this folder's files. It runs only on release 756e4aa: see ../../README.md."""

import shutil
from pathlib import Path

import torch
import transformers
from fp4gemm.routing.table_edit import save_row
from fp4gemm.routing.table_files import SHIPPED_TABLE
from torch.nn.attention import SDPBackend, sdpa_kernel

import fp4gemm
import fp4gemm.nn
from fp4gemm.routing.table import Row

LAYOUTS = {"gfx950": "aiter", "sm_90": "hopper"}
ROUNDING = fp4gemm.Rounding(scale="rceil", ties="away")
ACTIVATION = fp4gemm.SwiGLU(alpha=1.702, limit=7.0, up_offset=1.0)
SIZES = {
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "initializer_range": 0.15,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
FAMILIES = {
    "llama": {"attention_bias": True},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
}
# For each checkpoint: the family, the format and the options of `convert`.
CHECKPOINTS = {
    "compressed-tensors": ("qwen3_moe", "compressed-tensors", {"exclude": ["lm_head"]}),
    "compressed-tensors-a4w4": ("llama", "compressed-tensors", {"precision": "a4w4", "rounding": ROUNDING}),
    "quark": ("gpt_oss", "quark", {"precision": "a4w4", "exclude": ["lm_head"]}),
    "gpt-oss": ("gpt_oss", "gpt-oss", {"exclude": ["lm_head", "self_attn"]}),
}


def normal(*shape):
    return torch.randn(shape, dtype=torch.bfloat16)


def converted(family, **options):
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(std=0.5)
    return fp4gemm.nn.convert(model, **options)


def write_tables():
    shutil.copy(SHIPPED_TABLE, "routes.yaml")
    Path("overlay.yaml").write_text(
        "# Ours.\nversion: 1\ngfx950:\n  linear:\n"
        "    - {m: [1, 64], n: 5120, k: 2880, route: direct, layout: aiter, config: {block_m: 32}}\n"
    )
    sizes = {"m": (48, 48), "n": (5120, 5120), "k": (2880, 2880)}
    for arch, gpu, us in ("gfx950", "Made up #1", 12.5), ("sm_90", "Made up, too", 9.25):
        choice = fp4gemm.resolve(
            fp4gemm.LinearProblem(48, 5120, 2880, layout=LAYOUTS[arch]), arch, route="split_k"
        )
        measurement = {"us": us, "gpu": gpu, "versions": "torch 2.11.0 triton 3.6.0"}
        row = Row(arch, "linear", sizes, "split_k", choice.config, source="measured", measurement=measurement)
        save_row(Path("overlay.yaml"), row)


def write_weights():
    w = fp4gemm.quantize(normal(2, 16, 64), rounding=ROUNDING)
    weights = {
        "plain": w,
        "aiter": w.with_layout("aiter"),
        "hopper": w.with_layout("hopper"),
        "prepared": w.prepare(),
    }
    torch.save(weights, "weights.pt")
    return {"packed": w.to_packed()}


def write_modules():
    x, ids, weights = normal(5, 64), torch.randint(0, 3, (5, 2)), torch.rand(5, 2)
    options = {"precision": "a4w4", "rounding": ROUNDING}
    linear = fp4gemm.nn.MXFP4Linear(fp4gemm.quantize(normal(48, 64)), normal(48), **options)
    banks = fp4gemm.quantize(normal(3, 64, 64) / 8), fp4gemm.quantize(normal(3, 64, 32))
    biases = {"gate_up_bias": normal(3, 64), "down_bias": normal(3, 64)}
    experts = fp4gemm.nn.MXFP4Experts(*banks, **biases, activation=ACTIVATION, **options)
    layers = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 8))
    modules = {
        "linear": (linear, (x,)),
        "experts": (experts, (x, ids, weights)),
        "sequential": (fp4gemm.nn.convert(layers.bfloat16()), (x,)),
    }
    for name, (module, inputs) in modules.items():
        torch.save(module, f"{name}.pt")
        torch.save(module.state_dict(), f"{name}-state.pt")
        if name != "sequential":
            program = torch.export.export(module, inputs)
            for node in program.graph.nodes:
                node.meta.pop("stack_trace", None)  # It holds the writer's paths.
            torch.export.save(program, f"{name}.pt2")
    return {name: (inputs, module(*inputs)) for name, (module, inputs) in modules.items()}


def write_models():
    tokens, results = torch.arange(3, 27).view(2, 12), {}
    model = converted("gpt_oss", exclude=["lm_head"])
    torch.save(model, "model.pt")
    results["model"] = tokens, model(tokens).logits
    for name, (family, format, options) in CHECKPOINTS.items():
        shutil.rmtree(name, ignore_errors=True)
        fp4gemm.nn.save(converted(family, **options), name, format=format)
        loaded = fp4gemm.nn.load(name)
        results[name] = tokens, loaded(tokens).logits
    torch.save(fp4gemm.nn.load("quark"), "loaded-model.pt")
    return results | {"loaded-model": results["quark"]}


if __name__ == "__main__":
    torch.manual_seed(0)
    write_tables()
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
        torch.save(write_weights() | write_modules() | write_models(), "expected.pt")
