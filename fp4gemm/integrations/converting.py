"""The public `convert`: plain torch's, and then whatever library the model is from learns of it."""

import functools
import inspect
from collections.abc import Iterable
from typing import Any

from torch import nn

from fp4gemm.nn import conversion


@functools.wraps(conversion.convert)
def convert(model: nn.Module, *, exclude: str | Iterable[str] = (), **options: Any) -> nn.Module:
    exclude = [exclude] if isinstance(exclude, str) else list(exclude)
    model = conversion.convert(model, exclude=exclude, **options)
    if any(hasattr(type(module), "base_model_prefix") for module in model.modules()):
        from fp4gemm.integrations.transformers.quantizing import Fp4GemmConfig, give_quantizer

        recipe = options.keys() & inspect.signature(Fp4GemmConfig).parameters.keys()
        give_quantizer(model, Fp4GemmConfig(exclude=exclude, **{name: options[name] for name in recipe}))
    return model
