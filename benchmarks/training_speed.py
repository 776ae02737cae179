"""Times the backward passes on a GPU: each beside cuBLAS or its forward pass, and a LoRA step beside bf16's.

python benchmarks/training_speed.py linear moe lora
"""

import argparse
import functools
import statistics
import time

import torch

import fp4gemm
from fp4gemm.tools.harness.timing import time_cold

LLAMA_3_8B_LAYERS = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
normal = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16)


def backward_us(y: torch.Tensor, *inputs: torch.Tensor) -> float:
    grad = torch.randn_like(y)
    return time_cold(lambda: torch.autograd.grad(y, inputs, grad, retain_graph=True))


def linear() -> None:
    for n, k in LLAMA_3_8B_LAYERS:
        weight = normal(n, k)
        w = fp4gemm.quantize(weight).prepare()
        for m in 2048, 8192:
            x = normal(m, k, requires_grad=True)
            ours, theirs = backward_us(fp4gemm.linear(x, w), x), backward_us(x @ weight.T, x)
            print(f"linear {m}x{n}x{k}: {ours:.0f} us, {ours / theirs:.2f} times cuBLAS's {theirs:.0f}")
    print(f"dequantize {n}x{k} to bf16: {time_cold(lambda: w.dequantize(torch.bfloat16)):.0f} us")


def moe() -> None:
    """A layer of GPT-OSS 20B."""
    tokens, experts, size = 2048, 32, 2880
    banks = [fp4gemm.quantize(normal(experts, n, size) / size**0.5).prepare() for n in (2 * size, size)]
    weights, ids = normal(tokens, experts).softmax(1).topk(4)
    x, weights = normal(tokens, size, requires_grad=True), weights.requires_grad_()
    options = {
        "activation": fp4gemm.SwiGLU(alpha=1.702, limit=7, up_offset=1),
        "gate_up_bias": normal(experts, 2 * size),
        "down_bias": normal(experts, size),
    }
    for precision in "a16w4", "a4w4":
        layer = functools.partial(fp4gemm.moe, x, *banks, weights, ids, precision=precision, **options)
        with torch.no_grad():
            forward = time_cold(layer)
        backward = backward_us(layer(), x, weights)
        print(
            f"moe {precision}: {backward:.0f} us, {backward / forward:.1f} times its forward's {forward:.0f}"
        )


def lora_step(precision: str) -> tuple[float, float]:
    """Milliseconds and peak GB for 8 layers of Llama 3 8B and 4,096 tokens, with the loss and AdamW."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        vocab_size=128256, intermediate_size=14336, num_hidden_layers=8, num_key_value_heads=8
    )
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if precision != "bf16":
        fp4gemm.nn.convert(model, precision=precision)
    model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"), autocast_adapter_dtype=False)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
    tokens, times = torch.randint(config.vocab_size, (2, 2048), device="cuda"), []
    torch.cuda.reset_peak_memory_stats()
    for _ in range(9):
        began = time.perf_counter()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return 1e3 * statistics.median(times[2:]), torch.cuda.max_memory_allocated() / 1e9


def lora() -> None:
    for precision in "bf16", "a16w4":
        milliseconds, gigabytes = lora_step(precision)
        print(f"LoRA step in {precision}: {milliseconds:.1f} ms, peak {gigabytes:.1f} GB")


def main() -> None:
    parts = {"linear": linear, "moe": moe, "lora": lora}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    for part in arguments.parts:
        parts[part]()


if __name__ == "__main__":
    main()
