"""Which function models which mnemonics."""

import enum
import functools
import re
from collections.abc import Callable, Iterable

import numpy as np

from fp4gemm.sim.decode import Instruction
from fp4gemm.sim.errors import UnsupportedInstruction
from fp4gemm.sim.waves import Waves


class Stop(enum.Enum):
    BARRIER = enum.auto()
    END = enum.auto()


# A step returns nothing to carry on; a branch returns, for each wave, whether it is taken.
Step = Callable[[Waves], np.ndarray | Stop | None]
Model = Callable[..., Step]

_MODELS: list[tuple[re.Pattern[str], Model]] = []


def models(pattern: str) -> Callable[[Model], Model]:
    """Register a model. It is called with the instruction and the pattern's groups."""

    def register(model: Model) -> Model:
        _MODELS.append((re.compile(pattern), model))
        return model

    return register


def one_of(names: Iterable[str]) -> str:
    """A pattern group that matches any of `names`."""
    return f"({'|'.join(names)})"


def model_for(instruction: Instruction) -> Step:
    model, groups = _find(instruction.mnemonic)
    return model(instruction, *groups)


@functools.cache
def _find(mnemonic: str) -> tuple[Model, tuple[str | None, ...]]:
    for pattern, model in _MODELS:
        if match := pattern.fullmatch(mnemonic):
            return model, match.groups()
    raise UnsupportedInstruction("unknown instruction")
