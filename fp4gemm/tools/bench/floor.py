"""The least time that a problem could take: reading its operands, or its arithmetic at the GPU's best."""

import functools

import torch
import triton
import triton.language as tl

from fp4gemm.tools.harness.cases import Case, flops
from fp4gemm.tools.harness.timing import time_cold

_SQUARE = 8192


def floor_us(case: Case, repeats: int) -> float:
    words = torch.randint(100, (case.bytes_to_read() // 4,), dtype=torch.int32, device=case.x.device)
    reads = (functools.partial(read_words, words, step) for step in (1024, 4096))
    return max(min(time_cold(read, repeats) for read in reads), flops(case.problem) / flops_per_us())


def read_words(words: torch.Tensor, step: int) -> None:
    _read_words[(triton.cdiv(len(words), step),)](words, len(words), step)


@functools.cache
def flops_per_us() -> float:
    """The vendor library's rate on a large FP8 product: twice that with FP4 hardware, bf16's without FP8."""
    a, b = torch.randn(2, _SQUARE, _SQUARE, device="cuda", dtype=torch.bfloat16)
    gpu = torch.cuda.get_device_properties(a.device)
    has_fp4 = gpu.gcnArchName.startswith("gfx950") if torch.version.hip else gpu.major >= 10
    if has_fp4 or (not torch.version.hip and (gpu.major, gpu.minor) >= (8, 9)):
        a, b, one = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn), torch.ones((), device="cuda")
        us = time_cold(
            lambda: torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)
        )
    else:
        us = time_cold(lambda: a @ b.T)
    return 2 * _SQUARE**3 / us * (2 if has_fp4 else 1)


@triton.jit
def _read_words(words: tl.tensor, count: tl.tensor, STEP: tl.constexpr) -> None:
    offsets = tl.program_id(0).to(tl.int64) * STEP + tl.arange(0, STEP)
    total = tl.sum(tl.load(words + offsets, offsets < count, 0))
    if total < 0:  # Never, but the compiler cannot know that, so it keeps the loads.
        tl.store(words, total)
