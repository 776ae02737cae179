"""What aiter's routes need, and the sizes that neither can take."""

import torch

from fp4gemm.backends.gfx950.aiter.bridge import why_aiter_is_missing
from fp4gemm.backends.gfx950.kernels.hip_runtime import why_hip_does_not_compile
from fp4gemm.backends.route import Dependency
from fp4gemm.problem import Problem

AITER_PACKAGE = Dependency("aiter", why_aiter_is_missing)
HIP_COMPILER = Dependency("hiprtc", why_hip_does_not_compile)
AITER_SUPPORTS = {"precision": ("a4w4",), "dtype": (torch.bfloat16,), "layout": ("aiter",)}
_AITER_LARGEST_BYTES = 2**31 - 1  # what a signed 32-bit offset reaches


def aiter_size_fault(problem: Problem, n_step: int, largest_bytes: int) -> str | None:
    n_name, k_name = ("N", "K") if problem.op == "linear" else ("I", "H")
    if problem.k % 256:
        return f"{k_name} is {problem.k}; aiter's kernels need a multiple of 256"
    if problem.n % n_step:
        return f"{n_name} is {problem.n}; aiter's kernels need a multiple of {n_step}"
    if largest_bytes > _AITER_LARGEST_BYTES:
        return f"an operand has {largest_bytes} bytes; aiter is given none of 2 GiB or more"
    return None
