"""Runs a 16-bit model at a bearable speed on a CPU."""

from itertools import pairwise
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
        if function is torch._grouped_mm and _is_narrow_bank(*args, **kwargs or {}):
            return _expert_by_expert(args[0], args[1], kwargs["offs"])
        return function(*args, **kwargs or {})


def _is_narrow_bank(
    x: Tensor, bank: Tensor, *others: Any, offs: Tensor | None = None, **options: Any
) -> bool:
    plain = not others and offs is not None and all(each is None for each in options.values())
    return plain and x.is_cpu and x.element_size() == 2 and (x.dim(), bank.dim()) == (2, 3)


def _expert_by_expert(x: Tensor, bank: Tensor, ends: Tensor) -> Tensor:
    """A whole bank in fp32 might not fit. And oneDNN would keep a 16-bit kernel for each count of tokens."""
    result = x.new_zeros(len(x), bank.shape[2])
    for matrix, (start, end) in zip(bank, pairwise([0, *ends.tolist()]), strict=True):
        if start < end:
            result[start:end] = x[start:end].float() @ matrix.float()
    return result


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value
