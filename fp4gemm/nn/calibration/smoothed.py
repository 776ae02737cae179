"""A smoothed model says so, and takes no adapter.

Its layers' inputs are scaled, so an adapter from the float model would be wrong on it, and the reverse.
Nothing in an adapter's files says which of the two it was trained on.
"""

import functools
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

SMOOTHED_KEY = "fp4gemm_smoothed"
# vLLM rejects a tensor that it does not know, and quotes its name. Our plugin passes over this one.
SMOOTHED_GUARD = "set FP4GEMM_VLLM=1, as vLLM alone would apply adapters wrongly to this smoothed model"
WHY_NO_ADAPTERS = (
    "this model was smoothed, which scales its layers' inputs, so adapters do not carry over to or from it. "
    "Convert the float model with --no-smooth (in Python, smooth=False), or merge the adapter into it first"
)


class _Mark:
    """It comes with PEFT's refusal, even into a process that unpickles the model."""

    def __init__(self) -> None:
        _watch_for_tuners()

    def __reduce__(self) -> Any:
        return _Mark, ()


def mark_smoothed(model: nn.Module) -> None:
    """Each part is marked, as PEFT may be given any, and any part's config may be saved."""
    for module in model.modules():
        if module._modules:
            vars(module)[SMOOTHED_KEY] = _Mark()
        if hasattr(type(module), "base_model_prefix"):
            setattr(module.config, SMOOTHED_KEY, True)


def is_marked(module: nn.Module) -> bool:
    return SMOOTHED_KEY in vars(module)


def has_adapters(model: nn.Module) -> bool:
    return any(map(_is_tuner, model.modules()))


def _is_tuner(module: nn.Module) -> bool:
    """Prompt and prefix tuning, which touch no layer's inputs, hold the model from outside this package."""
    return any(each.__module__.startswith("peft.tuners.") for each in type(module).__mro__)


@functools.cache
def _watch_for_tuners() -> None:
    """PEFT asks a model nothing. But each of its tuners takes the model as a child before it changes it."""

    def refuse(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if child is not None and _is_tuner(parent) and any(map(is_marked, child.modules())):
            raise ValueError(WHY_NO_ADAPTERS)

    register_module_module_registration_hook(refuse)
