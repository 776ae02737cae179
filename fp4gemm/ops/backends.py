"""Each backend's launcher builders. The imports are late because they bring in Triton, CUDA or aiter."""

from collections.abc import Callable, Mapping
from typing import Any

from fp4gemm.reference import build_torch_linear, build_torch_moe

# (op, route name) -> builder(problem, target, **config) -> launcher
Builders = Mapping[tuple[str, str], Callable[..., Any]]


def builders_of(backend: str) -> Builders:
    if backend == "hopper":
        from fp4gemm.kernels.hopper.builders import HOPPER_BUILDERS

        return HOPPER_BUILDERS
    if backend in ("gfx950", "portable"):
        from fp4gemm.kernels.triton.builders import GFX950_BUILDERS, PORTABLE_BUILDERS

        return GFX950_BUILDERS if backend == "gfx950" else PORTABLE_BUILDERS
    if backend == "aiter":
        from fp4gemm.kernels.aiter_builders import AITER_BUILDERS

        return AITER_BUILDERS
    return {("linear", "torch"): build_torch_linear, ("moe", "torch"): build_torch_moe}
