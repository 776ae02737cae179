"""How long `fp4gemm.warm_up` takes for Llama 3 8B's linear layers, merged and unmerged together.

    python benchmarks/warm_up_time.py [PRECISION ...]

Each figure comes from a new process. The first starts with empty disk caches, and the second finds them full.
"""

import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path

import torch

import fp4gemm
from fp4gemm.tools.harness.workers import Worker

SHAPES = ((6144, 4096), (4096, 4096), (1024, 4096), (14336, 4096), (28672, 4096), (4096, 14336))
MAX_TOKENS = 8192


def warm_up_seconds(precision: str, cache: str) -> float:
    os.environ.update(FP4GEMM_CACHE=cache, TRITON_CACHE_DIR=cache, CUDA_CACHE_PATH=cache)
    weights = [fp4gemm.quantize(torch.randn(shape, device="cuda")).prepare() for shape in SHAPES]
    layers = [(torch.randn(1, w.shape[1], device="cuda").bfloat16(), w) for w in weights]
    torch.cuda.synchronize()
    start = time.perf_counter()
    fp4gemm.warm_up(
        lambda: [fp4gemm.linear(x, w, precision=precision) for x, w in layers], max_tokens=MAX_TOKENS
    )
    torch.cuda.synchronize()
    return time.perf_counter() - start


def in_new_process(precision: str, cache: str) -> float:
    with contextlib.closing(Worker()) as worker:
        return worker.call(warm_up_seconds, precision, cache, timeout=3600)


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("this needs a GPU")
    print(f"{torch.cuda.get_device_name()}, {os.cpu_count()} cores, up to {MAX_TOKENS} tokens")
    for precision in sys.argv[1:] or ("a4w4", "a8w4", "a16w4"):
        with tempfile.TemporaryDirectory() as cache:
            empty, full = in_new_process(precision, cache), in_new_process(precision, cache)
            kernels = sum(path.suffix in (".kernel", ".cubin", ".hsaco") for path in Path(cache).rglob("*"))
        print(f"{precision:6} {kernels} kernels, empty cache {empty:.1f} s, full {full:.1f} s", flush=True)


if __name__ == "__main__":
    main()
