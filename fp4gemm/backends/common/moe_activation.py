"""What lies between MoE's GEMMs, spelled as activation.py spells it.

Each definition gives the values, then their derivatives by the gate and by the up value. The compiler drops
what a kernel does not use. The exp, tanh and division are the accurate ones: one ulp can flip an FP4 code.
"""

from dataclasses import asdict
from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice

from fp4gemm.activation import GELU_CUBIC, GELU_LINEAR, Activation

_GELU_LINEAR = tl.constexpr(GELU_LINEAR)
_GELU_CUBIC = tl.constexpr(GELU_CUBIC)


class ActivationSpec(NamedTuple):
    formula: str
    gated: bool = True
    alpha: float = 1.0
    limit: float | None = None
    up_offset: float = 0.0
    gate_limit: float | None = None
    up_limit: float | None = None


def activation_spec(activation: Activation) -> ActivationSpec:
    return ActivationSpec(type(activation).__name__, activation.projections == 2, **asdict(activation))


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, activation: tl.constexpr) -> tl.tuple:
    """Without a gate, `gate` is not used."""
    if activation.formula == "SwiGLU":
        return _swiglu(gate, up, activation)
    elif activation.formula == "GeGLU":
        return _geglu(gate, up)
    elif activation.formula == "SiTU":
        return _situ(gate, up, activation)
    else:
        tl.static_assert(activation.formula == "ReLU2")
        return _squared_relu(up)


@triton.jit
def _sigmoid(x: tl.tensor, slope: tl.tensor) -> tl.tensor:
    return tl.div_rn(1.0, 1.0 + libdevice.exp(x * -slope))


@triton.jit
def _swiglu(gate: tl.tensor, up: tl.tensor, activation: tl.constexpr) -> tl.tuple:
    gate_moves, up_moves = 1.0, 1.0
    if activation.limit is not None:
        gate_moves, up_moves = gate <= activation.limit, tl.abs(up) <= activation.limit
        gate = tl.where(gate > activation.limit, activation.limit, gate)  # unlike minimum, this keeps NaN
        up = tl.where(up > activation.limit, activation.limit, up)
        up = tl.where(up < -activation.limit, -activation.limit, up)
    if activation.up_offset != 0:
        up += activation.up_offset
    sigmoid = _sigmoid(gate, activation.alpha)
    by_gate = up * sigmoid * (1 + activation.alpha * gate * (1 - sigmoid))
    return gate * sigmoid * up, by_gate * gate_moves, gate * sigmoid * up_moves


@triton.jit
def _geglu(gate: tl.tensor, up: tl.tensor) -> tl.tuple:
    sigmoid = _sigmoid(gate, _GELU_LINEAR + _GELU_CUBIC * gate * gate)
    growth = _GELU_LINEAR + 3 * _GELU_CUBIC * gate * gate
    return gate * sigmoid * up, up * (sigmoid + sigmoid * (1 - sigmoid) * gate * growth), gate * sigmoid


@triton.jit
def _soft_cap(x: tl.tensor, limit: tl.constexpr) -> tl.tuple:
    """The capped values, and their derivatives."""
    if limit is None:
        return x, 1.0
    else:
        tanh = libdevice.tanh(x * (1 / limit))
        return limit * tanh, 1 - tanh * tanh


@triton.jit
def _situ(gate: tl.tensor, up: tl.tensor, activation: tl.constexpr) -> tl.tuple:
    sigmoid = _sigmoid(gate, 1.0)
    gate, gate_moves = _soft_cap(gate, activation.gate_limit)
    up, up_moves = _soft_cap(up, activation.up_limit)
    return gate * sigmoid * up, up * sigmoid * (gate_moves + gate * (1 - sigmoid)), gate * sigmoid * up_moves


@triton.jit
def _squared_relu(up: tl.tensor) -> tl.tuple:
    return tl.where(up < 0, 0.0, up * up), 0.0, tl.where(up < 0, 0.0, 2 * up)
