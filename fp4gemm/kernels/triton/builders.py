"""The Triton routes' builders. A kernel's two forms differ only in the `native` option."""

import functools
from collections.abc import Callable
from typing import Any

from fp4gemm.kernels.triton.dense import build_triton_direct, build_triton_split_k, build_triton_two_pass
from fp4gemm.kernels.triton.moe import build_triton_two_stage

_TritonBuilders = dict[tuple[str, str], Callable[..., Any]]
_LINEAR_BUILDERS: _TritonBuilders = {
    ("linear", "direct"): build_triton_direct,
    ("linear", "split_k"): build_triton_split_k,
    ("linear", "two_pass"): build_triton_two_pass,
}
_MOE_BUILDERS: _TritonBuilders = {("moe", "two_stage"): build_triton_two_stage}


def _in_form(builders: _TritonBuilders, *, native: bool) -> _TritonBuilders:
    return {key: functools.partial(build, native=native) for key, build in builders.items()}


# A leaderboard submission holds one op, so each op has its own tables.
GFX950_LINEAR_BUILDERS = _in_form(_LINEAR_BUILDERS, native=True)
GFX950_MOE_BUILDERS = _in_form(_MOE_BUILDERS, native=True)
PORTABLE_LINEAR_BUILDERS = _in_form(_LINEAR_BUILDERS, native=False)
PORTABLE_MOE_BUILDERS = _in_form(_MOE_BUILDERS, native=False)
GFX950_BUILDERS = GFX950_LINEAR_BUILDERS | GFX950_MOE_BUILDERS
PORTABLE_BUILDERS = PORTABLE_LINEAR_BUILDERS | PORTABLE_MOE_BUILDERS
