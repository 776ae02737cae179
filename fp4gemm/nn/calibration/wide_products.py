"""Runs a 16-bit model at a bearable speed on a CPU."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_PRODUCTS = (nn.functional.linear, torch.addmm, nn.functional.scaled_dot_product_attention)


class Float32OnCpu(TorchFunctionMode):
    """Most CPUs multiply 16-bit matrices many times slower than they convert and multiply them."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _PRODUCTS and args and args[0].is_cpu and args[0].element_size() == 2:
            named = {key: _widened(each) for key, each in (kwargs or {}).items()}
            return function(*map(_widened, args), **named).to(args[0].dtype)
        return function(*args, **kwargs or {})


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value
