"""The calls to aiter, which the runner has. Tensors get the dtypes by which it picks its kernels."""

from fp4gemm.backends.gfx950.aiter.bridge import try_importing_aiter


def why_aiter_is_missing() -> str | None:
    return try_importing_aiter()
