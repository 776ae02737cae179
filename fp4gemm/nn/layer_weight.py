"""What `MXFP4Linear.weight` is, so that model code written for `nn.Linear` can go on reading it."""

import copyreg
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fp4gemm.format.tensor import MXFP4Tensor, quantize

_NEED_NO_VALUES = {"dim", "element_size", "is_floating_point", "ndim", "numel", "requires_grad", "size"}
_OPERATORS = ("add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "matmul", "rmatmul", "neg", "getitem")


@dataclass(frozen=True, eq=False, repr=False)
class LayerWeight(MXFP4Tensor):
    """An `MXFP4Tensor` that, asked for what only a tensor has, answers as its values in `dtype` would."""

    dtype: torch.dtype = torch.bfloat16
    _is_hf_initialized = True  # or transformers would try to fill it with random numbers

    def to(self, *targets: Any, **options: Any) -> Any:  # type: ignore[override]
        given = [*targets, *options.values()]
        if len(given) == 1 and isinstance(given[0], torch.device | str | int):
            return super().to(given[0])
        return self.dequantize(self.dtype).to(*targets, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"an MXFP4 weight has no attribute {name!r}")
        if name in ("is_cpu", "is_cuda", "is_meta"):
            return getattr(self.data, name)
        if name in _NEED_NO_VALUES:
            return getattr(torch.empty(self.shape, dtype=self.dtype, device="meta"), name)
        if name.endswith("_"):
            return lambda *args, **kwargs: self._change(name, *args, **kwargs)
        return getattr(self.dequantize(self.dtype), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__
        written = args[0] if args and name.endswith("_") and not name.endswith("__") else None
        if any(isinstance(each, cls) for each in (written, *map((kwargs or {}).get, ("out", "tensor")))):
            raise TypeError(_cannot_change(name))
        args, kwargs = tree_map_only(cls, lambda weight: weight.dequantize(weight.dtype), (args, kwargs))
        return function(*args, **kwargs or {})

    def __reduce__(self) -> tuple[Any, ...]:
        """Saved, it is an ordinary MXFP4Tensor."""
        fields = {name: value for name, value in vars(self).items() if name != "dtype"}
        return copyreg.dispatch_table[MXFP4Tensor](MXFP4Tensor(**fields))  # type: ignore[return-value]

    def _change(self, method: str, *args: Any, **kwargs: Any) -> "LayerWeight":
        """Only a change that loses nothing, such as RWKV's halving of its weights."""
        wanted = getattr(self.dequantize(), method)(*args, **kwargs)
        changed = quantize(wanted.detach(), rotation=self.rotation).with_layout(self.layout)
        if (changed.dequantize() - wanted).norm() > 1e-5 * wanted.norm():
            raise TypeError(_cannot_change(method))
        self.data.copy_(changed.data)
        self.scales.copy_(changed.scales)
        return self


def _cannot_change(method: str) -> str:
    return f"{method} cannot change an MXFP4 weight in place; set layer.weight = fp4gemm.quantize(values)"


def _on_values(name: str) -> Callable[..., Tensor]:
    return lambda weight, *others: getattr(weight.dequantize(weight.dtype), name)(*others)


for _operator in _OPERATORS:
    setattr(LayerWeight, f"__{_operator}__", _on_values(f"__{_operator}__"))
