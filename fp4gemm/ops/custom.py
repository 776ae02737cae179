"""`linear` and `moe` as custom ops, for torch.compile and autograd.

An op checks and routes when it runs, so one compiled graph serves every M. A schema holds only tensors
and plain values: a weight travels as its two tensors, shape and layout, and its rotation and the options as
one string.
"""

import functools
import operator
from ast import literal_eval
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fp4gemm.activation import ACTIVATIONS, PLAIN_SWIGLU, Activation, SwiGLU
from fp4gemm.backends.route import Choice
from fp4gemm.format.rounding import Rounding
from fp4gemm.format.tensor import MXFP4Tensor
from fp4gemm.ops.backward import linear_backward, moe_backward
from fp4gemm.ops.checks import (
    check_activation,
    check_options,
    checked_dtype,
    signature_of,
    weight_signature_of,
)
from fp4gemm.ops.linear import eager_linear
from fp4gemm.ops.moe import check_moe, eager_moe, moe_signatures
from fp4gemm.problem import MoeOperands


def dispatched_linear(
    x: Tensor,
    w: MXFP4Tensor,
    bias: Tensor | None,
    precision: str,
    rounding: Rounding,
    batch_invariant: bool,
    route: str | Choice | None,
    out: Tensor | None,
) -> Tensor:
    signature_of("x", x)
    weight_signature_of("w", w)
    if bias is not None:
        signature_of("bias", bias)
    _refuse_tangents(x, bias)
    options = _encode_options(precision, rounding, batch_invariant, route, (w,))
    return _deliver(torch.ops.fp4gemm.linear(x, bias, w.data, w.scales, w.shape, w.layout, options), out)


def dispatched_moe(
    operands: MoeOperands,
    precision: str,
    rounding: Rounding,
    activation: Activation,
    batch_invariant: bool,
    route: str | Choice | None,
    out: Tensor | None,
) -> Tensor:
    moe_signatures(operands)
    check_activation(activation)
    swiglu = activation if isinstance(activation, SwiGLU) else PLAIN_SWIGLU
    x, gate_up, down, topk_weights, topk_ids, gate_up_bias, down_bias, expert_map = operands
    _refuse_tangents(x, topk_weights, gate_up_bias, down_bias)
    result = torch.ops.fp4gemm.moe(
        *(x, topk_weights, gate_up_bias, down_bias, topk_ids, expert_map),
        *(gate_up.data, gate_up.scales, down.data, down.scales),
        *(gate_up.shape, gate_up.layout, down.shape, down.layout),
        *(swiglu.alpha, swiglu.limit, swiglu.up_offset),
        _encode_options(precision, rounding, batch_invariant, route, (gate_up, down), activation),
    )
    return _deliver(result, out)


def _refuse_tangents(*tensors: Tensor | None) -> None:
    """A custom op would drop a tangent without a word."""
    if forward_ad._current_level >= 0 and any(
        tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    ):
        raise NotImplementedError("fp4gemm has no forward-mode gradients; use backward()")


def _deliver(result: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        return result
    checked_dtype("out", signature_of("out", out), result.shape, (result.dtype,), result.device)
    if torch.is_grad_enabled() and (result.requires_grad or out.requires_grad):
        raise ValueError("out is given and an argument requires a gradient; drop out or use torch.no_grad()")
    return out.copy_(result)


def _encode_options(
    precision: str,
    rounding: Rounding,
    batch_invariant: bool,
    route: str | Choice | None,
    weights: Sequence[MXFP4Tensor],
    activation: Activation = PLAIN_SWIGLU,
) -> str:
    """A Python literal, built only from what Dynamo can fold into a constant."""
    check_options(precision, rounding, route, batch_invariant)
    if isinstance(route, Choice):
        config = "".join([f"{name!r}: {_constant(value)!r}, " for name, value in route.config.items()])
        encoded_route = f"({route.route!r}, {{{config}}}, {route.form!r})"
    else:
        encoded_route = repr(route)
    rotations = [weight.rotation and _constant(weight.rotation) for weight in weights]
    options = f"{precision!r}, {rounding.scale!r}, {rounding.ties!r}, {encoded_route}"
    return f"{options}, {rotations!r}, {_encode_activation(activation)!r}, {batch_invariant!r}"


def _encode_activation(activation: Activation) -> str:
    """Its name, then its parameters, but for SwiGLU's: the schema has those. `hex` pins a symbolic float."""
    parameters = {} if isinstance(activation, SwiGLU) else vars(activation)
    words = [f"{name}={value.hex()}" for name, value in parameters.items() if value is not None]
    return " ".join([type(activation).__name__, *words])


@functools.lru_cache(1024)
def _decode_activation(text: str, alpha: float, limit: float | None, up_offset: float) -> Activation:
    name, *words = text.split()
    if name == "SwiGLU":
        return SwiGLU(alpha=alpha, limit=limit, up_offset=up_offset)
    kind = {kind.__name__: kind for kind in ACTIVATIONS}[name]
    return kind(**{key: float.fromhex(value) for key, value in (word.split("=") for word in words)})


def _constant(value: int | str) -> int | str:
    """With `dynamic=True` Dynamo makes ints symbolic. `index` pins one to its value."""
    return value if isinstance(value, bool | str) else operator.index(value)


class _Options(NamedTuple):
    keywords: dict[str, Any]
    rotations: Sequence[int | None]
    activation: str


@functools.lru_cache(1024)
def _decode_options(options: str) -> _Options:
    given: tuple[Any, ...] = literal_eval(options)
    given += ((None, None), "SwiGLU", False)[len(given) - 4 :]  # programs that release 0.1 exported lack some
    precision, scale, ties, route, rotations, activation, batch_invariant = given
    keywords = {
        "precision": precision,
        "rounding": Rounding(scale=scale, ties=ties),
        "batch_invariant": batch_invariant,
        "route": Choice(*route) if isinstance(route, tuple) else route,
    }
    return _Options(keywords, rotations, activation)


def _linear(
    x: Tensor,
    bias: Tensor | None,
    data: Tensor,
    scales: Tensor,
    shape: Sequence[int],
    layout: str,
    options: str,
) -> Tensor:
    keywords, rotations, _ = _decode_options(options)
    w = MXFP4Tensor(data, scales, torch.Size(shape), layout, rotation=rotations[0])
    return eager_linear(x, w, bias, **keywords)


def _fake_linear(x: Tensor, bias: Any, data: Any, scales: Any, shape: Sequence[int], *options: str) -> Tensor:
    return x.new_empty(*x.shape[:-1], shape[0])


def _linear_backward(
    grad: Tensor, data: Tensor, scales: Tensor, shape: Sequence[int], layout: str, options: str
) -> Tensor:
    rotation = _decode_options(options).rotations[0]
    return linear_backward(grad, MXFP4Tensor(data, scales, torch.Size(shape), layout, rotation=rotation))


def _fake_linear_backward(
    grad: Tensor, data: Any, scales: Any, shape: Sequence[int], *options: str
) -> Tensor:
    return grad.new_empty(*grad.shape[:-1], shape[1])


def _save_linear(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[2:4])
    ctx.settings = inputs[4:]


def _differentiate_linear(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    by_x = by_bias = None
    if ctx.needs_input_grad[0]:
        by_x = torch.ops.fp4gemm.linear_backward(grad, *ctx.saved_tensors, *ctx.settings)
    if ctx.needs_input_grad[1]:
        by_bias = grad.reshape(-1, grad.shape[-1]).sum(0, dtype=torch.float32)
    return by_x, by_bias, *[None] * 5


# Both MoE ops take these. The first four can have gradients, and the first ten are the tensors.
_MOE_ARGUMENTS = (
    "Tensor x, Tensor topk_weights, Tensor? gate_up_bias, Tensor? down_bias, Tensor topk_ids, "
    "Tensor? expert_map, Tensor gate_up_data, Tensor gate_up_scales, Tensor down_data, Tensor down_scales, "
    "SymInt[] gate_up_shape, str gate_up_layout, SymInt[] down_shape, str down_layout, "
    "float alpha, float? limit, float up_offset, str options"
)


def _decode_moe(arguments: tuple[Any, ...]) -> tuple[MoeOperands, Activation, dict[str, Any]]:
    x, topk_weights, gate_up_bias, down_bias, topk_ids, expert_map = arguments[:6]
    gate_up_data, gate_up_scales, down_data, down_scales = arguments[6:10]
    gate_up_shape, gate_up_layout, down_shape, down_layout, alpha, limit, up_offset, options = arguments[10:]
    keywords, rotations, kind = _decode_options(options)
    gate_up = MXFP4Tensor(
        gate_up_data, gate_up_scales, torch.Size(gate_up_shape), gate_up_layout, rotation=rotations[0]
    )
    down = MXFP4Tensor(down_data, down_scales, torch.Size(down_shape), down_layout, rotation=rotations[1])
    operands = MoeOperands(x, gate_up, down, topk_weights, topk_ids, gate_up_bias, down_bias, expert_map)
    return operands, _decode_activation(kind, alpha, limit, up_offset), keywords


def _moe(*arguments: Any) -> Tensor:
    operands, activation, options = _decode_moe(arguments)
    return eager_moe(**operands._asdict(), activation=activation, **options)


def _fake_moe(x: Tensor, *others: Any) -> Tensor:
    return x.new_empty(x.shape)


def _moe_backward(grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    operands, activation, options = _decode_moe(arguments)
    problem = check_moe(moe_signatures(operands), options["precision"], options["rounding"], activation)
    return tuple(moe_backward(grad, operands, problem))


def _fake_moe_backward(grad: Tensor, x: Tensor, topk_weights: Tensor, *others: Any) -> tuple[Tensor, ...]:
    gate_up_shape, _, down_shape = others[8:11]
    shapes = x.shape, topk_weights.shape, gate_up_shape[:2], down_shape[:2]
    return tuple(grad.new_empty(shape, dtype=torch.float32) for shape in shapes)


def _save_moe(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:10])
    ctx.settings = inputs[10:]


def _differentiate_moe(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    gradients = torch.ops.fp4gemm.moe_backward(grad, *ctx.saved_tensors, *ctx.settings)
    wanted = [each if needed else None for each, needed in zip(gradients, ctx.needs_input_grad, strict=False)]
    return *wanted, *[None] * 14


def _dequantize(
    data: Tensor, scales: Tensor, shape: Sequence[int], layout: str, rotation: int | None, dtype: torch.dtype
) -> Tensor:
    return MXFP4Tensor(data, scales, torch.Size(shape), layout, rotation=rotation).dequantize(dtype)


def _fake_dequantize(data: Tensor, scales: Any, shape: Sequence[int], *options: Any) -> Tensor:
    return data.new_empty(shape, dtype=options[-1])


def _define(name: str, run: Any, fake: Any, schema: str | None = None) -> Any:
    op = torch.library.custom_op(f"fp4gemm::{name}", run, mutates_args=(), schema=schema)
    op.register_fake(fake)
    return op


_define("linear", _linear, _fake_linear).register_autograd(_differentiate_linear, setup_context=_save_linear)
_define("dequantize", _dequantize, _fake_dequantize)
_define("linear_backward", _linear_backward, _fake_linear_backward)
_define("moe", _moe, _fake_moe, f"({_MOE_ARGUMENTS}) -> Tensor").register_autograd(
    _differentiate_moe, setup_context=_save_moe
)
_define(
    "moe_backward",
    _moe_backward,
    _fake_moe_backward,
    f"(Tensor grad, {_MOE_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)",
)
