"""Writes this folder's files. It runs only on release 256827b: see ../../README.md."""

import shutil
from pathlib import Path

import peft
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import fp4gemm
import fp4gemm.nn
from fp4gemm import Choice, LinearProblem, MoeProblem
from fp4gemm.routing.table.edit import save_row
from fp4gemm.routing.table.files import SHIPPED_TABLE
from fp4gemm.routing.table.format import sizes_of
from fp4gemm.routing.table.row import Row

TOKENS = torch.arange(3, 27).view(2, 12)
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
# For each checkpoint: the family and the options of `convert`. Each is in its default format.
CHECKPOINTS = {
    "rotated": ("qwen3_moe", {"rotation": 32, "precision": "a8w4", "exclude": ["lm_head"]}),
    "llama": ("llama", {"exclude": ["lm_head"]}),
    "gpt-oss": ("gpt_oss", {"exclude": ["lm_head"]}),
}
# Every route that has options, with all of them spelled out.
ROWS = {
    "gfx950": [
        (LinearProblem(16, 5120, 2880), "direct"),
        (LinearProblem(32, 5120, 2880), "split_k"),
        (LinearProblem(512, 5120, 2880), "two_pass"),
        (LinearProblem(1024, 5120, 3072), "hip_asm"),
        (MoeProblem(4, 768, 2048, 128, 8), "two_stage"),
        (MoeProblem(512, 768, 2048, 128, 8), "two_stage"),
    ],
    "sm_90": [
        (LinearProblem(4, 5120, 2880), "direct"),
        (LinearProblem(32, 5120, 2880), "split_k"),
        (LinearProblem(128, 5120, 2880, "a16w4"), "one_pass"),
        (LinearProblem(512, 5120, 2880), "two_pass"),
        *((MoeProblem(m, 768, 2048, 128, 8), "two_stage") for m in (1, 64, 512, 4096)),
        (MoeProblem(1024, 2880, 2880, 32, 4), "two_stage"),
    ],
}


def converted(family, **options):
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(std=0.5)
    return fp4gemm.nn.convert(model, **options)


def write_tables():
    shutil.copy(SHIPPED_TABLE, "routes.yaml")
    Path("overlay.yaml").write_text("# Ours.\nversion: 2\n")
    measurement = {"us": 12.5, "gpu": "Made up", "versions": "torch 2.11.0 triton 3.6.0"}
    for arch, calls in ROWS.items():
        for problem, route in calls:
            problem = type(problem)(**vars(problem) | {"layout": "aiter" if arch == "gfx950" else "hopper"})
            config = fp4gemm.resolve(problem, arch, route=Choice(route)).config
            sizes = {name: (size, size) for name, size in sizes_of(problem).items()}
            notes = {"precision": problem.precision, "source": "measured", "measurement": measurement}
            row = Row(arch, problem.op, sizes, route, config, **notes)
            save_row(Path("overlay.yaml"), row)


def write_rotated_layer():
    x, w = torch.randn(5, 64).bfloat16(), fp4gemm.quantize(torch.randn(48, 64), rotation=32)
    torch.save({"plain": w, "prepared": w.prepare()}, "weights.pt")
    linear = fp4gemm.nn.MXFP4Linear(w, torch.randn(48).bfloat16(), precision="a8w4")
    torch.save(linear, "linear.pt")
    torch.save(linear.state_dict(), "linear-state.pt")
    program = torch.export.export(linear, (x,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds the writer's paths.
    torch.export.save(program, "linear.pt2")
    return {"packed": w.to_packed(), "linear": ((x,), linear(x))}


def write_models():
    results = {}
    for name, (family, options) in CHECKPOINTS.items():
        shutil.rmtree(name, ignore_errors=True)
        converted(family, **options).save_pretrained(name)
        results[name] = TOKENS, fp4gemm.nn.load(name)(TOKENS).logits
    rotated = fp4gemm.nn.load("rotated")
    torch.save(rotated.state_dict(), "rotated-state.pt")
    torch.save(rotated, "rotated-model.pt")
    torch.save(fp4gemm.nn.prepare_for_peft(fp4gemm.nn.load("llama")), "prepared-model.pt")
    return results | {"rotated-model": results["rotated"], "prepared-model": results["llama"]}


def write_from_pretrained():
    config = transformers.AutoConfig.for_model("llama", **SIZES)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained("floats")
    quantization = fp4gemm.nn.Fp4GemmConfig(precision="a8w4")
    model = transformers.AutoModelForCausalLM.from_pretrained("floats", quantization_config=quantization)
    shutil.rmtree("floats")
    torch.save(model, "quantized-on-load-model.pt")
    return {"quantized-on-load-model": (TOKENS, model(TOKENS).logits)}


def write_adapter():
    """For the checkpoint in llama/. Its B matrices are random, so it changes the logits."""
    base = fp4gemm.nn.prepare_for_peft(fp4gemm.nn.load("llama"))
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(base, config).eval()
    model.save_pretrained("adapter")
    Path("adapter/README.md").unlink()
    torch.save(model, "lora-model.pt")
    return {"adapter": (TOKENS, model(TOKENS).logits)}


if __name__ == "__main__":
    torch.manual_seed(0)
    write_tables()
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
        results = write_rotated_layer() | write_models() | write_from_pretrained() | write_adapter()
        torch.save(results, "expected.pt")
