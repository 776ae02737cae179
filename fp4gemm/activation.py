"""What a MoE layer applies between its two GEMMs. reference.py defines each."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch

_FP32 = torch.finfo(torch.float32)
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
        for name in ("alpha", "up_offset") if self.limit is None else ("alpha", "up_offset", "limit"):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, int | float):
                raise TypeError(f"SwiGLU's {name} is {value!r}; it must be a number")
            if value != 0 and not _FP32.tiny <= abs(value) <= _FP32.max:
                raise ValueError(f"SwiGLU's {name} is {value}; it must be finite, and within float32's range")
            object.__setattr__(self, name, float(value))
        if self.limit is not None and self.limit <= 0:
            raise ValueError(f"SwiGLU's limit is {self.limit}; it must be positive, or None for no limit")


@dataclass(frozen=True)
class GeGLU:
    """`gelu(gate) * up`, with GELU's tanh approximation, as Gemma has it."""

    projections: ClassVar[int] = 2


@dataclass(frozen=True)
class ReLU2:
    """`relu(up) ** 2`. It has no gate, so the first bank is [E, I, H]."""

    projections: ClassVar[int] = 1


Activation = SwiGLU | GeGLU | ReLU2
PLAIN_SWIGLU = SwiGLU()
