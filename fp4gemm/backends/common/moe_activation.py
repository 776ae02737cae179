"""What lies between MoE's GEMMs, spelled as `reference.apply_activation` spells it.

The exp and the division are the accurate ones, because one ulp can flip an FP4 code.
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
    name: str
    alpha: float = 1.0
    limit: float | None = None
    up_offset: float = 0.0


def activation_spec(activation: Activation) -> ActivationSpec:
    return ActivationSpec(type(activation).__name__, **asdict(activation))


@triton.jit
def apply_gate(gate: tl.tensor, up: tl.tensor, activation: tl.constexpr) -> tl.tensor:
    if activation.limit is not None:
        gate = tl.where(gate > activation.limit, activation.limit, gate)  # unlike minimum, this keeps NaN
        up = tl.where(up > activation.limit, activation.limit, up)
        up = tl.where(up < -activation.limit, -activation.limit, up)
    if activation.up_offset != 0:
        up += activation.up_offset
    slope = _GELU_LINEAR + _GELU_CUBIC * gate * gate if activation.name == "GeGLU" else activation.alpha
    return gate * tl.div_rn(1.0, 1.0 + libdevice.exp(gate * -slope)) * up


@triton.jit
def squared_relu(up: tl.tensor) -> tl.tensor:
    return tl.where(up < 0, 0.0, up * up)
