"""Decode and prefill in real vLLM engines with dummy weights, compiled and under CUDA graphs.

    python benchmarks/vllm_speed.py llama:a16w4 llama:humming gpt-oss:a8w4 gpt-oss:humming-a8 [--profile]

Each argument is MODEL:BACKEND. The models have the shapes of Llama 3 8B and GPT-OSS-20B. A back end is one of
our precisions, or vLLM's humming, marlin or triton (GPT-OSS only) with 16-bit activations, or humming-a8 with
FP8 ones. The engines run one after another, each in a process of its own.

A time is the median of five runs, in milliseconds on the host's clock. A decode run is the mean of 32 steps,
at 22 to 54 tokens of context. The spread is the widest range of a point's three middle runs.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

BATCHES, PREFILL = (1, 16, 64), 2048
# A request fits one 64-token block of the KV cache, which is kept small.
PROMPT, SETTLING_STEPS, STEPS, RUNS = 16, 6, 32, 5
PRECISIONS = ("a16w4", "a8w4", "a4w4")
BACKENDS = (*PRECISIONS, "humming", "humming-a8", "marlin", "triton")

_MXFP4 = {"num_bits": 4, "type": "float", "group_size": 32, "strategy": "group", "symmetric": True}
MODELS: dict[str, dict[str, Any]] = {
    # Mistral's architecture is Llama's. vLLM runs it with its own code, and hands Llama to transformers'.
    "llama": {
        "architectures": ["MistralForCausalLM"],
        "model_type": "mistral",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
        "sliding_window": None,
        "quantization_config": {
            "quant_method": "compressed-tensors",
            "format": "mxfp4-pack-quantized",
            "config_groups": {"all": {"targets": ["Linear"], "weights": _MXFP4}},
            "ignore": ["lm_head"],
        },
    },
    # The other sizes are transformers' defaults.
    "gpt-oss": {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "num_hidden_layers": 24,
        "num_local_experts": 32,
        "quantization_config": {"quant_method": "mxfp4"},
    },
}


def start_engine(case: str, **options: Any) -> Any:
    model, backend = case.split(":")
    os.environ.update(
        FP4GEMM_VLLM=backend if backend in PRECISIONS else "0",
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_NO_USAGE_STATS="1",
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
    )
    from vllm import LLM

    kernels: dict[str, Any] = {"enable_jit_warmup": False}
    if backend not in PRECISIONS:
        layers = "linear" if model == "llama" else "moe"
        kernels[f"{layers}_backend"] = backend.removesuffix("-a8")
        if backend == "humming-a8":
            options["quantization_config"] = {layers: {"activation": "fp8_per_token"}}
        elif model == "llama":  # or vLLM rounds the activations, whatever the checkpoint says
            options["quantization_config"] = {layers: {"activation": None}}
    usual = {
        "load_format": "dummy",
        "dtype": "bfloat16",
        "skip_tokenizer_init": True,
        "max_model_len": PREFILL + 16,
        "max_num_batched_tokens": PREFILL,
        "max_num_seqs": max(BATCHES),
        "enable_prefix_caching": False,
        "kv_cache_memory_bytes": (768 if model == "llama" else 384) << 20,
        "gpu_memory_utilization": 0.05,
        "kernel_config": kernels,
        "compilation_config": {
            "cudagraph_capture_sizes": list(BATCHES),
            # Chosen by timing, as they usually are, these would differ from one engine to the next.
            "inductor_compile_config": {"combo_kernels": True, "benchmark_combo_kernel": False},
        },
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODELS[model]))
        llm = LLM(folder, **usual | options)
    llm.apply_model(spread_tokens_over_experts)
    return llm


def spread_tokens_over_experts(model: torch.nn.Module) -> None:
    """With vLLM's dummy values, all tokens would pick the same experts. Now a token's embedding decides."""
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if name.endswith("norm.weight"):
            parameter.data.fill_(1)
        elif name.endswith("router.weight"):
            parameter.data.normal_(std=0.02)
        elif name.endswith(("embedding.weight", "embed_tokens.weight")):
            parameter.data.normal_(std=1000)


def submit(engine: Any, batch: int, prompt: int, new: int) -> None:
    from vllm import SamplingParams

    prompts = torch.randint(100_000, (batch, prompt), generator=torch.Generator().manual_seed(0))
    for index, ids in enumerate(prompts.tolist()):
        sampling = SamplingParams(max_tokens=new, ignore_eos=True, detokenize=False)
        engine.add_request(str(index), {"prompt_token_ids": ids}, sampling)


def finish(engine: Any) -> None:
    while engine.has_unfinished_requests():
        engine.step()


def decode_ms(engine: Any, batch: int) -> float:
    submit(engine, batch, PROMPT, SETTLING_STEPS + STEPS + 4)
    for _ in range(SETTLING_STEPS):
        engine.step()
    began = time.perf_counter()
    tokens = sum(len(engine.step()) for _ in range(STEPS))
    elapsed = time.perf_counter() - began
    if tokens != STEPS * batch:
        raise RuntimeError(f"{STEPS} steps of batch {batch} gave {tokens} tokens")
    finish(engine)
    return elapsed / STEPS * 1e3


def prefill_ms(engine: Any) -> float:
    submit(engine, 1, PREFILL, 1)
    began = time.perf_counter()
    finish(engine)
    return (time.perf_counter() - began) * 1e3


POINTS: dict[str, Callable[[Any], float]] = {
    **{f"decode {batch}": partial(decode_ms, batch=batch) for batch in BATCHES},
    f"prefill {PREFILL}": prefill_ms,
}


def measure(engine: Any, runs: int = RUNS) -> dict[str, list[float]]:
    """The points take turns, so that a slow moment cannot spoil every run of one."""
    rounds = [[point(engine) for point in POINTS.values()] for _ in range(runs)]
    return dict(zip(POINTS, map(sorted, zip(*rounds, strict=True)), strict=True))


def kernel_times(engine: Any, point: str) -> str:
    """The kernels that take most of one run. Those that start early count the time that they wait."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        POINTS[point](engine)
    totals, calls = Counter[str](), Counter[str]()
    for event in profile.events():
        totals[event.name] += event.device_time_total
        calls[event.name] += 1
    lines = (f"{us:9.0f} us {calls[name]:6} x  {name[:90]}" for name, us in totals.most_common(12))
    return "\n".join([point, *lines])


def row(case: str, times: dict[str, list[float]]) -> str:
    medians = [statistics.median(runs) for runs in times.values()]
    spread = max(runs[-2] / runs[1] - 1 for runs in times.values())
    cells = "".join(f"{ms:14.3f}" for ms in (*medians, statistics.geometric_mean(medians)))
    return f"{case:20}{cells}{spread:9.1%}"


def run(case: str, profile: bool) -> str:
    engine = start_engine(case).llm_engine
    measure(engine, runs=1)
    lines = [row(case, measure(engine))]
    return "\n".join(lines + [kernel_times(engine, point) for point in POINTS if profile])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    cases = [f"{model}:{backend}" for model in MODELS for backend in BACKENDS]
    cases.remove("llama:triton")
    parser.add_argument("cases", nargs="+", choices=cases, metavar="MODEL:BACKEND")
    parser.add_argument("--profile", action="store_true", help="also list each point's longest kernels")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    results = []
    for case in arguments.cases:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results.append(pool.submit(run, case, arguments.profile).result())
    print(f"{'':20}" + "".join(f"{name:>14}" for name in (*POINTS, "geomean")) + f"{'spread':>9}")
    print(*results, sep="\n")


if __name__ == "__main__":
    main()
