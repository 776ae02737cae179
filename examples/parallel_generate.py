"""Generates with a model sharded over several GPUs: attention by heads, and the experts between ranks.

    torchrun --standalone --nproc-per-node 2 examples/parallel_generate.py [CHECKPOINT [PROMPT]]

CHECKPOINT is an MXFP4 Llama, Qwen3 or Qwen3-MoE model. Without one, a small random Qwen3-MoE is sharded
and compared with itself on one rank. With no GPU the ranks are CPU processes.
"""

import gc
import os
import sys
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.nn  # if transformers imports it later, its default arguments keep the group alive
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import parallelize_module
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3MoeConfig

import fp4gemm
from fp4gemm.nn import ColumnParallel, ExpertParallel, MXFP4Experts, MXFP4Linear, RowParallel


def plan_for(model: Any) -> dict[str, Any]:
    """Attention is cut between KV heads, each with the query heads that read it."""
    attention = model.model.layers[0].self_attn
    kv_head, query_group = attention.head_dim, attention.head_dim * attention.num_key_value_groups
    styles = {
        "q_proj": ColumnParallel(unit=query_group),
        "k_proj": ColumnParallel(unit=kv_head),
        "v_proj": ColumnParallel(unit=kv_head),
        "o_proj": RowParallel(unit=query_group),
        "gate_proj": ColumnParallel(),
        "up_proj": ColumnParallel(),
        "down_proj": RowParallel(),
        "experts": ExpertParallel(),
        "lm_head": ColumnParallel(gather_output=True),
    }
    layers = (
        name for name, module in model.named_modules() if isinstance(module, MXFP4Linear | MXFP4Experts)
    )
    return {name: styles[name.split(".")[-1]] for name in layers}


def random_model() -> Any:
    torch.manual_seed(0)  # every rank must start from the same weights
    config = Qwen3MoeConfig(
        vocab_size=512,
        hidden_size=128,
        num_hidden_layers=2,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=32,
        num_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=64,
    )
    return fp4gemm.nn.convert(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval())


@torch.no_grad()
def main(checkpoint: str | None = None, prompt: str = "The capital of France is") -> None:
    device = (
        torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        if torch.cuda.is_available()
        else torch.device("cpu")
    )
    mesh = init_device_mesh(device.type, (int(os.environ["WORLD_SIZE"]),))
    if checkpoint is None:
        model, tokens = random_model(), torch.arange(8)[None]
        whole = model(tokens).logits.float()
    else:
        tokenizer = AutoTokenizer.from_pretrained(checkpoint)
        model, tokens = fp4gemm.nn.load(checkpoint), torch.tensor([tokenizer.encode(prompt)])

    # Cut on the CPU, so that a GPU only ever holds its own share.
    parallelize_module(model, mesh, plan_for(model)).to(device)
    tokens = tokens.to(device)
    generated = model.generate(tokens, max_new_tokens=16, do_sample=False)[0]
    if checkpoint is None:
        error = (model(tokens).logits.cpu() - whole).norm() / whole.norm()
        result = (
            f"{generated.tolist()}\non {mesh.size()} ranks the logits differ from one rank's by {error:.2%}"
        )
    else:
        result = tokenizer.decode(generated)
    if dist.get_rank() == 0:
        print(result)


if __name__ == "__main__":
    main(*sys.argv[1:])
    # The group's threads stop only once no mesh holds it. If they outlive Python, they can abort the process.
    gc.collect()
    dist.destroy_process_group()
