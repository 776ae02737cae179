"""What a MoE layer applies between its two GEMMs: each activation's values and derivatives, in plain torch.

Each has one more definition in Triton (backends/common/moe_activation.py) and one in CUDA
(backends/sm90/cuda/activation.cuh). All three are spelled alike, as one ulp can flip an FP4 code.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, get_args

import torch
from torch import Tensor

_FP32 = torch.finfo(torch.float32)
_LARGEST_SOFT_LIMIT = 1e18  # far above it, values divided by the limit underflow
# GELU's tanh approximation is g * sigmoid(g * (GELU_LINEAR + GELU_CUBIC * g * g)).
GELU_LINEAR = math.sqrt(8 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


@dataclass(frozen=True, kw_only=True)
class SwiGLU:
    """`g * sigmoid(alpha * g) * (u + up_offset)`, with `g = min(gate, limit)`, `u = clamp(up, ±limit)`."""

    # How many rows the first bank has for each intermediate value.
    projections: ClassVar[int] = 2
    alpha: float = 1.0
    limit: float | None = None
    up_offset: float = 0.0

    def __post_init__(self) -> None:
        _make_floats(self, "alpha", "up_offset", *["limit"] * (self.limit is not None))
        if self.limit is not None and self.limit <= 0:
            raise ValueError(f"SwiGLU's limit is {self.limit}; it must be positive, or None for no limit")

    def values(self, gate: Tensor, up: Tensor) -> Tensor:
        gate, up = self._clamped(gate, up)
        return gate * _sigmoid(self.alpha * gate) * (up + self.up_offset)

    def derivatives(self, gate: Tensor, up: Tensor) -> tuple[Tensor, ...]:
        g, u = self._clamped(gate, up)
        sigmoid = _sigmoid(self.alpha * g)
        by_gate = (u + self.up_offset) * sigmoid * (1 + self.alpha * g * (1 - sigmoid))
        return by_gate * (g == gate), g * sigmoid * (u == up)

    def _clamped(self, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        if self.limit is None:
            return gate, up
        return gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)


@dataclass(frozen=True)
class GeGLU:
    """`gelu(gate) * up`, with GELU's tanh approximation, as Gemma has it."""

    projections: ClassVar[int] = 2

    def values(self, gate: Tensor, up: Tensor) -> Tensor:
        return gate * _sigmoid(gate * (GELU_LINEAR + GELU_CUBIC * gate * gate)) * up

    def derivatives(self, gate: Tensor, up: Tensor) -> tuple[Tensor, ...]:
        by_gate = torch.ops.aten.gelu_backward(up, gate, approximate="tanh")
        return by_gate, torch.nn.functional.gelu(gate, approximate="tanh")


@dataclass(frozen=True, kw_only=True)
class SiTU:
    """`cap(gate, gate_limit) * sigmoid(gate) * cap(up, up_limit)`, with `cap(x, a) = a * tanh(x / a)`.

    Kimi-K3's limits are 4 and 25. With `up_limit=None`, up is left as it is.
    """

    projections: ClassVar[int] = 2
    gate_limit: float
    up_limit: float | None = None

    def __post_init__(self) -> None:
        names = "gate_limit", *["up_limit"] * (self.up_limit is not None)
        _make_floats(self, *names)
        for name in names:
            if not 0 < (limit := getattr(self, name)) <= _LARGEST_SOFT_LIMIT:
                raise ValueError(
                    f"SiTU's {name} is {limit}; it must be positive, and at most {_LARGEST_SOFT_LIMIT:g}"
                )

    def values(self, gate: Tensor, up: Tensor) -> Tensor:
        return _soft_cap(gate, self.gate_limit) * _sigmoid(gate) * _soft_cap(up, self.up_limit)

    def derivatives(self, gate: Tensor, up: Tensor) -> tuple[Tensor, ...]:
        g, u, sigmoid = _soft_cap(gate, self.gate_limit), _soft_cap(up, self.up_limit), _sigmoid(gate)
        by_gate = u * sigmoid * (1 - (g / self.gate_limit) ** 2 + g * (1 - sigmoid))
        return by_gate, g * sigmoid * (1 if self.up_limit is None else 1 - (u / self.up_limit) ** 2)


@dataclass(frozen=True)
class ReLU2:
    """`relu(up) ** 2`. It has no gate, so the first bank is [E, I, H]."""

    projections: ClassVar[int] = 1

    def values(self, up: Tensor) -> Tensor:
        return up.relu().square()

    def derivatives(self, up: Tensor) -> tuple[Tensor, ...]:
        return (2 * up.relu(),)


def _sigmoid(x: Tensor) -> Tensor:
    """As aiter's kernels spell it."""
    return 1 / (1 + torch.exp(-x))


def _soft_cap(x: Tensor, limit: float | None) -> Tensor:
    return x if limit is None else limit * torch.tanh(x * (1 / limit))


def _make_floats(activation: object, *names: str) -> None:
    for name in names:
        value, owner = getattr(activation, name), type(activation).__name__
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise TypeError(f"{owner}'s {name} is {value!r}; it must be a number")
        if value != 0 and not _FP32.tiny <= abs(value) <= _FP32.max:
            raise ValueError(f"{owner}'s {name} is {value}; it must be finite, and within float32's range")
        object.__setattr__(activation, name, float(value))


Activation = SwiGLU | GeGLU | SiTU | ReLU2
ACTIVATIONS: tuple[type[Activation], ...] = get_args(Activation)
PLAIN_SWIGLU = SwiGLU()
