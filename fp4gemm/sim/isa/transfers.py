"""What loads, stores and atomics do with their data, whichever memory they use."""

from collections.abc import Callable

import numpy as np

from fp4gemm.sim.isa import numerics
from fp4gemm.sim.isa.operands import TYPES, U32
from fp4gemm.sim.memory import Combine


def widen(data: np.ndarray, signed: bool) -> np.ndarray:
    """[..., width] loaded bytes as whole registers."""
    width = data.shape[-1]
    return data if width >= 4 else data.view(f"{'i' if signed else 'u'}{width}").astype(U32).view(np.uint8)


def _add_bf16_pairs(old: np.ndarray, operand: np.ndarray) -> np.ndarray:
    (old_low, old_high), (low, high) = numerics.bf16_halves(old), numerics.bf16_halves(operand)
    return numerics.pack_bf16(old_low + low, old_high + high)


ATOMIC_FUNCTIONS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "swap": lambda old, operand: operand,
    "cmpswap": lambda old, pair: np.where(old == pair[:, 1:], pair[:, :1], old),
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "pk_add_bf16": _add_bf16_pairs,
}


def atomic(name: str, type_name: str) -> Combine:
    """An atomic's function, on bytes."""
    function, dtype = ATOMIC_FUNCTIONS[name], TYPES[type_name]
    return lambda old, operand: function(old.view(dtype), operand.view(dtype)).view(np.uint8)
