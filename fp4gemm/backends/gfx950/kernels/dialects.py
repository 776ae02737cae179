"""Lets one source compile as Triton, which any GPU takes, or as Gluon, which the LDS ring needs."""

import functools
from typing import Any

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@triton.constexpr_function
def is_gluon(tile_type: Any) -> bool:
    return hasattr(tile_type, "layout")


@triton.jit
def indices(like: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """0, 1, 2 ... for one axis of a tile. In Gluon they take the layout of whatever they meet."""
    return gl.arange(0, like.shape[axis]) if is_gluon(like.type) else tl.arange(0, like.shape[axis])


@functools.cache
def in_dialect(kernel: triton.JITFunction, as_gluon: bool) -> triton.JITFunction:
    return gluon.jit(kernel.fn, do_not_specialize=kernel.do_not_specialize) if as_gluon else kernel
