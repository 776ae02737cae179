"""Argument checks that `linear` and `moe` share. All run before anything is launched or written."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from fp4gemm.activation import ACTIVATIONS, Activation
from fp4gemm.backends.route import Choice
from fp4gemm.format.tensor import MXFP4Tensor, check_rounding, describe
from fp4gemm.precision import PRECISIONS
from fp4gemm.problem import ACTIVATION_DTYPES

LARGEST_SIZE = 2**31 - 1024  # kernels count rows and columns in 32 bits, tile padding included


class Signature(NamedTuple):
    """All that a plan knows of a tensor. Calls with equal signatures are checked and routed once."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class WeightSignature(NamedTuple):
    shape: torch.Size
    layout: str
    device: torch.device
    rotation: int | None


# A repeated call only looks its signatures up, so it makes them as bare tuples, which is quicker.
SignatureKey = tuple[torch.Size, torch.dtype, torch.device]
WeightKey = tuple[torch.Size, str, torch.device, int | None]


def signature_of(name: str, tensor: torch.Tensor) -> SignatureKey:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} is {describe(tensor)}; it must be a torch.Tensor")
    return tensor.shape, tensor.dtype, tensor.device


def weight_signature_of(name: str, weight: MXFP4Tensor) -> WeightKey:
    if not isinstance(weight, MXFP4Tensor):
        raise TypeError(f"{name} is {describe(weight)}; it must be an MXFP4Tensor, from fp4gemm.quantize")
    return weight.shape, weight.layout, weight.data.device, weight.rotation


def check_options(
    precision: object, rounding: object, route: object, batch_invariant: object = False
) -> None:
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise ValueError(f"precision is {precision!r}; it must be one of {', '.join(map(repr, PRECISIONS))}")
    check_rounding(rounding)
    if route is not None and not isinstance(route, str | Choice):
        raise TypeError(f"route is {describe(route)}; it must be a route's name, a Choice or None")
    if type(batch_invariant) is not bool:
        raise TypeError(f"batch_invariant is {describe(batch_invariant)}; it must be True or False")


def check_activation(activation: object) -> None:
    if not isinstance(activation, Activation):
        kinds = ", ".join(kind.__name__ for kind in ACTIVATIONS)
        raise TypeError(f"activation is {describe(activation)}; it must be one of fp4gemm's {kinds}")


def check_x(x: Signature, name: str, weight: WeightSignature) -> int:
    """Checks x against the weight that it meets first, and returns its number of rows."""
    if x.dtype not in ACTIVATION_DTYPES:
        raise TypeError(f"x has dtype {x.dtype}; it must be torch.bfloat16 or torch.float16")
    check_device(name, weight.device, x.device)
    k = weight.shape[-1]
    if x.shape[-1:] != (k,):
        raise ValueError(f"x has shape {list(x.shape)}; {name} has K = {k}, so x must be [..., {k}]")
    rows = x.shape[:-1].numel()
    if max(rows, *weight.shape) > LARGEST_SIZE:
        raise ValueError(
            f"x has {rows} rows and {name} is {list(weight.shape)}; no size may pass {LARGEST_SIZE}"
        )
    return rows


def check_device(name: str, device: torch.device, x_device: torch.device) -> None:
    if device != x_device:
        raise ValueError(f"x is on {x_device} and {name} is on {device}; they must be on one device")


def checked_dtype(
    name: str, key: SignatureKey, shape: Sequence[int], dtypes: Sequence[torch.dtype], device: torch.device
) -> torch.dtype:
    tensor = Signature(*key)
    if tensor.shape != tuple(shape):
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be {list(shape)}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {tensor.dtype}; it must be {' or '.join(map(str, dtypes))}")
    check_device(name, tensor.device, device)
    return tensor.dtype


def checked_bias(
    name: str, bias: SignatureKey | None, shape: Sequence[int], x: Signature
) -> torch.dtype | None:
    return None if bias is None else checked_dtype(name, bias, shape, (x.dtype, torch.float32), x.device)


def write_out(
    out: torch.Tensor,
    shape: Sequence[int],
    inputs: dict[str, torch.Tensor | None],
    compute: Callable[[torch.Tensor], object],
) -> torch.Tensor:
    """Checks the caller's `out`, then has `compute` fill it, through a dense tensor if it is not one."""
    x = inputs["x"]
    assert x is not None
    checked_dtype("out", signature_of("out", out), shape, (x.dtype,), x.device)
    if _may_overlap_itself(out):
        raise ValueError(f"out has strides {list(out.stride())}; its elements must not share memory")
    for name, tensor in inputs.items():
        if tensor is not None and _overlaps(_byte_span(out), _byte_span(tensor)):
            raise ValueError(
                f"out lies in the same memory as {name}, or is interleaved with it; it must lie apart"
            )
    if out.is_contiguous() and out.data_ptr() % 16 == 0:
        compute(out)
        return out
    dense = x.new_empty(shape)
    compute(dense)
    return out.copy_(dense)


def _may_overlap_itself(tensor: torch.Tensor) -> bool:
    extent = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < extent:
            return tensor.numel() > 0
        extent += (size - 1) * stride
    return False


def _byte_span(tensor: torch.Tensor) -> range:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize if tensor.numel() else 0)


def _overlaps(first: range, second: range) -> bool:
    return max(first.start, second.start) < min(first.stop, second.stop)
