"""Decode speed and memory of random models under CUDA graphs, and the host time of an eager call.

    python benchmarks/decode_speed.py [PART ...] [--context 512] [--tiny]

host          the host time of `fp4gemm.linear` on a one-launch route, beside `F.linear`'s
llama         Llama-3-8B's shape, with the decode step of lean_decoder.py on both sides. Every linear layer
              is converted, lm_head too. The work between the layers is timed eager, then compiled
gpt-oss       GPT-OSS-20B's shape with that step and no attention sinks: MXFP4 experts, then all layers
transformers  Llama-3-8B's shape as transformers runs it, with nothing merged or compiled
generate      that model's own `generate` at batch 1, with no graphs of ours: as it comes, and with
              cache_implementation="static", which transformers compiles. lm_head stays in bf16

A step's time is the median of five runs of 20 graph replays. Speed-ups are over the first rows.
"""

import argparse
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from lean_decoder import DEVICE, Decoder, Glue, Shape, compiled_glue, random, random_linear

import fp4gemm
from fp4gemm.nn import MXFP4Experts, MXFP4Linear

LLAMA_3_8B = Shape(
    layers=32, hidden=4096, intermediate=14336, heads=32, kv_heads=8, head_dim=128, vocabulary=128256
)
GPT_OSS_20B = Shape(
    layers=24,
    hidden=2880,
    intermediate=2880,
    heads=64,
    kv_heads=8,
    head_dim=64,
    vocabulary=201088,
    experts=32,
    top_k=4,
    window=128,
    bias=True,
)
BATCHES = (1, 16)
Step = Callable[[], torch.Tensor]


@dataclass(frozen=True)
class Settings:
    context: int
    tiny: bool
    compile: bool
    layers: int | None

    def sized(self, shape: Shape) -> Shape:
        small = replace(shape, layers=2, hidden=64, intermediate=96, head_dim=8, vocabulary=256)
        return small if self.tiny else replace(shape, layers=self.layers or shape.layers)


def step_seconds(step: Step) -> float:
    """Times graph replays on a GPU, and plain calls on a CPU."""
    logits = step()
    run, wait, replays = step, lambda: None, 1
    if logits.is_cuda:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            logits = step()
        run, wait, replays = graph.replay, torch.cuda.synchronize, 20  # type: ignore[assignment]
    run()
    samples = []
    for _ in range(5):
        wait()
        start = time.perf_counter()
        for _ in range(replays):
            run()
        wait()
        samples.append((time.perf_counter() - start) / replays)
    if not (logits.isfinite().all() and logits.std() > 0):
        raise ArithmeticError("the logits are constant or not finite")
    return statistics.median(samples)


def layer_bytes(model: torch.nn.Module) -> int:
    layers = [
        each for each in model.modules() if isinstance(each, torch.nn.Linear | MXFP4Linear | MXFP4Experts)
    ]
    # An MXFP4 weight's bytes are its layer's buffers, and its own elements have no size.
    tensors = (tensor for layer in layers for tensor in (*layer.parameters(), *layer.buffers()))
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def compare(
    model: torch.nn.Module, before: str, starts: dict[str, Callable[[int], Step]], **options: Any
) -> None:
    """Times each way to step the model, converts it, and times them again in both precisions."""
    baseline: dict[str, float] = {}

    def report(name: str) -> None:
        for way, start in starts.items():
            for batch in BATCHES:
                seconds, case = step_seconds(start(batch)), f"{way:13} batch {batch:2}"
                speedup = baseline.setdefault(case, seconds) / seconds
                speed = f"{seconds * 1e3:7.3f} ms a step {batch / seconds:7.0f} tokens/s"
                print(f"  {name:13} {case} {speed} {speedup:5.2f}x", flush=True)

    report(before)
    size = layer_bytes(model)
    fp4gemm.nn.convert(model, include_head=True, **options)
    after = layer_bytes(model)
    print(f"  linear layers: {size / 1e9:.3f} GB, then {after / 1e9:.3f} GB ({after / size:.1%})", flush=True)
    for precision in ("a16w4", "a4w4"):
        for module in model.modules():
            if isinstance(module, MXFP4Linear | MXFP4Experts):
                module.precision = precision
        report(precision)


def lean_starts(model: Decoder, settings: Settings) -> dict[str, Callable[[int], Step]]:
    glues = {"eager glue": Glue(), **({"compiled glue": compiled_glue()} if settings.compile else {})}
    return {name: partial(model.start, context=settings.context, glue=glue) for name, glue in glues.items()}


def llama(settings: Settings) -> None:
    model = Decoder(settings.sized(LLAMA_3_8B))
    compare(model, "bf16", lean_starts(model, settings))


def gpt_oss(settings: Settings) -> None:
    model = Decoder(settings.sized(GPT_OSS_20B))
    compare(model, "a16w4 experts", dict([lean_starts(model, settings).popitem()]), exclude="router")


def transformers_llama(shape: Shape) -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        num_hidden_layers=shape.layers,
        hidden_size=shape.hidden,
        intermediate_size=shape.intermediate,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        vocab_size=shape.vocabulary,
    )
    with DEVICE:
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def stock_llama(settings: Settings) -> None:
    from transformers import StaticCache

    shape, context = settings.sized(LLAMA_3_8B), settings.context
    model = transformers_llama(shape)

    def start(batch: int) -> Step:
        cache = StaticCache(config=model.config, max_cache_len=context)
        tokens = torch.randint(shape.vocabulary, (batch, 1), device=DEVICE)
        position, slots = tokens.new_zeros(1, 1), torch.arange(context, device=DEVICE).view(1, 1, 1, -1)

        def step() -> torch.Tensor:
            mask = (slots <= position).expand(batch, 1, 1, context)
            logits = model(tokens, attention_mask=mask, position_ids=position, past_key_values=cache).logits
            torch.argmax(logits, -1, out=tokens)
            position.add_(1)
            return logits

        return step

    compare(model, "bf16", {"transformers": start})


def generate(settings: Settings) -> None:
    """The median of three calls for 48 tokens after a prompt of 16, once two calls have compiled it."""
    model, count = transformers_llama(settings.sized(LLAMA_3_8B)), 4 if settings.tiny else 48
    prompt, baseline = torch.arange(3, 19, device=DEVICE)[None], dict[str, float]()
    caches = {
        "eager": {},
        **({"static cache": {"cache_implementation": "static"}} if settings.compile else {}),
    }
    for name in ("bf16", "a16w4"):
        if name != "bf16":
            fp4gemm.nn.convert(model, precision=name, exclude="lm_head")
            torch.compiler.reset()
        for way, options in caches.items():
            samples = []
            for _ in range(5):
                start = time.perf_counter()
                model.generate(
                    prompt, min_new_tokens=count, max_new_tokens=count, pad_token_id=0, **options
                ).cpu()
                samples.append(time.perf_counter() - start)
            speed = count / statistics.median(samples[2:])
            speedup = speed / baseline.setdefault(way, speed)
            print(f"  {name:13} {way:13} {speed:7.0f} tokens/s {speedup:5.2f}x", flush=True)


def host(settings: Settings) -> None:
    """Bursts of calls are queued with no wait for the GPU, the contenders in turn."""
    size, burst, rounds = (64, 2, 3) if settings.tiny else (4096, 100, 31)
    x, dense = random(16, size), random_linear(size, size)
    module, route = MXFP4Linear.from_linear(dense), "direct" if x.is_cuda else None
    weight, w = dense.weight.detach(), module.weight.packed
    calls: dict[str, Step] = {
        "F.linear": lambda: F.linear(x, weight),
        "linear a4w4": lambda: fp4gemm.linear(x, w, route=route),
        "linear a16w4": lambda: fp4gemm.linear(x, w, precision="a16w4", route=route),
        "nn.Linear": lambda: dense(x),
        "MXFP4Linear": lambda: module(x),
    }
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            call().cpu()
            start = time.perf_counter()
            for _ in range(burst):
                call()
            samples[name].append((time.perf_counter() - start) / burst)
    medians = {name: statistics.median(seconds) for name, seconds in samples.items()}
    for name, seconds in medians.items():
        print(f"  {name:13} {seconds * 1e6:7.1f} us a call {seconds / medians['F.linear']:5.2f}x", flush=True)


PARTS = {"host": host, "llama": llama, "gpt-oss": gpt_oss, "transformers": stock_llama, "generate": generate}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help="which to run; all by default")
    parser.add_argument("--context", type=int, default=512, help="tokens in each sequence's KV cache")
    parser.add_argument("--layers", type=int, help="fewer than the model has, which compiles sooner")
    parser.add_argument("--tiny", action="store_true", help="toy sizes, to try the script without a GPU")
    parser.add_argument("--no-compile", action="store_true", help="leave out the runs that compile")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}; the parts are {', '.join(PARTS)}")
    if arguments.context < 128:
        parser.error("--context must be at least 128")
    if not (arguments.tiny or torch.cuda.is_available()):
        parser.error("this needs a GPU, or --tiny")

    settings = Settings(arguments.context, arguments.tiny, not arguments.no_compile, arguments.layers)
    failures = 0
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print(f"{gpu}, torch {torch.__version__}, context {settings.context}")
    for name in arguments.parts or PARTS:
        print(name, flush=True)
        torch.manual_seed(0)
        start = time.perf_counter()
        try:
            with torch.no_grad():
                PARTS[name](settings)
        except Exception:
            traceback.print_exc()
            failures += 1
        print(f"  took {time.perf_counter() - start:.0f} s", flush=True)
    return failures


if __name__ == "__main__":
    sys.exit(main())
