"""Real vLLM engines, each in a process of its own."""

import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch

ON_GPU = torch.cuda.is_available()
PROMPTS = [[(37 * i * i + 101 * length) % 509 for i in range(length)] for length in (70, 21, 3)]
NEW_TOKENS = 8
two_ranks = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.vllm.preload"])
OPTIONS = {
    "dtype": "bfloat16",
    "skip_tokenizer_init": True,
    "max_model_len": 128,
    "max_num_batched_tokens": 128,
    "max_num_seqs": 4,
    "kv_cache_memory_bytes": 1 << 24,
    "gpu_memory_utilization": 0.01,
    "enable_prefix_caching": False,
    "kernel_config": {"enable_jit_warmup": False},
    # A GPU runs compiled: prompts in piecewise graphs, and decoding in whole ones.
    **({"compilation_config": {"cudagraph_capture_sizes": [4, 96]}} if ON_GPU else {"enforce_eager": True}),
}


def start(folder, **options):
    from vllm import LLM

    return LLM(str(folder), **OPTIONS | options)


def sampling():
    from vllm import SamplingParams

    return SamplingParams(
        temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=0, prompt_logprobs=0, detokenize=False
    )


def answer_of(result):
    """A prompt's tokens with the new ones, and the log-probability of each but the first."""
    (new,) = result.outputs
    tokens, steps = [*result.prompt_token_ids, *new.token_ids], [*result.prompt_logprobs, *new.logprobs]
    return tokens, [step[token].logprob for step, token in zip(steps[1:], tokens[1:], strict=True)]


def generate(llm):
    prompts = [{"prompt_token_ids": ids} for ids in PROMPTS]
    return [answer_of(result) for result in llm.generate(prompts, sampling(), use_tqdm=False)]


def answer(folder, **options):
    return generate(start(folder, **options))


def probe_inputs():
    """x, top-k weights and ids."""
    generator = torch.Generator().manual_seed(0)
    x, weights = torch.randn(5, 256, generator=generator), torch.rand(5, 2, generator=generator)
    return x.bfloat16(), weights, torch.arange(10, dtype=torch.int32).view(5, 2) % 4


def probe(model):
    """What the first block's `o_proj` and experts give for `probe_inputs`, of those that are ours."""
    x, *routing = (tensor.cuda() if ON_GPU else tensor for tensor in probe_inputs())
    results = {}
    for name, layer in model.named_modules():
        method = getattr(layer, "quant_method", None)
        method = getattr(method, "quant_method", method)  # vLLM wraps it for Quark's rotation
        if ".0." in name and type(method).__name__.startswith("Fp4gemm"):
            if name.endswith("o_proj"):
                results["o_proj"] = layer.quant_method.apply(layer, x, layer.bias).tolist()
            elif name.endswith("mlp.experts.routed_experts"):
                results["experts"] = layer.forward_modular(x, *routing).tolist()
    return results


def loaded_kernels():
    runtime = sys.modules.get("fp4gemm.backends.sm90.runtime")
    return runtime._load_function.cache_info().currsize if runtime else 0


def answer_and_probe(folder, **options):
    llm = start(folder, **options)
    warmed = loaded_kernels()
    answers = generate(llm)
    assert loaded_kernels() == warmed, "a request needed a kernel that start-up had not loaded"
    return answers, llm.apply_model(probe)[0]


def in_process(function, *args, setting="1", env=None, **kwargs):
    """What the function returns in a new process with FP4GEMM_VLLM at `setting`, and all that it printed."""
    variables = {"FP4GEMM_VLLM": setting, "VLLM_ENABLE_V1_MULTIPROCESSING": "0", **(env or {})}
    with tempfile.NamedTemporaryFile() as log, ProcessPoolExecutor(1, _CONTEXT) as pool:
        try:
            result = pool.submit(_run, log.name, variables, function, args, kwargs).result()
        finally:
            print(printed := Path(log.name).read_text())
    return result, printed


def _run(log, variables, function, args, kwargs):
    os.environ.update(variables)
    with open(log, "a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    try:
        return function(*args, **kwargs)
    finally:
        sys.stdout.flush()
        for worker in multiprocessing.active_children():
            worker.kill()
