"""What a layer's weight and all of its views share: MXFP4 bytes, or floats once MXFP4 cannot hold them."""

import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp4gemm.format.tensor import QUANTIZABLE_DTYPES, MXFP4Tensor, quantize


def interleave(rows: Tensor) -> Tensor:
    """[E, 2 * I, ...] with the gate rows first -> gate and up rows in turn, as GPT-OSS has them."""
    return rows.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2).contiguous()


class Order(NamedTuple):
    """How a float module's parameter differs from our [..., N, K] with the gate rows first."""

    interleaved: bool = False
    transposed: bool = False

    def shape_of(self, packed: MXFP4Tensor) -> tuple[int, ...]:
        *experts, n, k = packed.shape
        return (*experts, k, n) if self.transposed else (*experts, n, k)

    def apply(self, values: Tensor) -> Tensor:
        values = interleave(values) if self.interleaved else values
        return values.mT.contiguous() if self.transposed else values


@dataclass(eq=False)
class WeightStore:
    packed: MXFP4Tensor | None
    dtype: torch.dtype
    order: Order = Order()  # noqa: RUF009
    floats: Tensor | None = None
    # Weak, so that a deleted model is freed at once.
    owner: weakref.ref[Any] | None = None
    name: str = "weight"  # of the owner's parameter
    traced: bool = False  # a compiler's copy
    # The views that hold a copy of their values, by id.
    copies: weakref.WeakValueDictionary[int, Any] = field(
        default_factory=weakref.WeakValueDictionary, init=False
    )

    @property
    def layer(self) -> Any:
        return self.owner and self.owner()

    @property
    def device(self) -> torch.device:
        return (self.packed or self.values()).device

    def outline(self) -> Tensor:
        """`values()` on the meta device."""
        if self.packed is not None:
            return torch.empty(self.order.shape_of(self.packed), dtype=self.dtype, device="meta")
        floats = self.values()
        room = torch.empty(
            floats.untyped_storage().nbytes() // floats.itemsize, dtype=floats.dtype, device="meta"
        )
        return room.as_strided(floats.shape, floats.stride(), floats.storage_offset())

    def values(self) -> Tensor:
        """The floats themselves, or else a new tensor."""
        if self.packed is None:
            assert self.floats is not None
            return self.floats
        if self.traced:
            w = self.packed
            parts = w.data, w.scales, w.shape, w.layout, w.rotation
            return self.order.apply(torch.ops.fp4gemm.dequantize(*parts, self.dtype))
        # A weight that a write under inference mode turns to floats must still serve training.
        with torch.inference_mode(False):
            return self.order.apply(self.packed.dequantize(self.dtype))

    def write(self, values: Tensor) -> None:
        """`values` came from `values()`, and may have been changed."""
        if self.traced:
            raise RuntimeError("a compiled function cannot change an MXFP4 weight")
        if self.packed is None or self.holds(values):
            return
        if values.dim() == 2 and values.dtype in QUANTIZABLE_DTYPES:
            # Halving, as RWKV does, or zeroing rows loses nothing.
            rounded = quantize(values, rotation=self.packed.rotation)
            if torch.equal(rounded.dequantize(values.dtype), values):
                self.packed.copy_(rounded)
                self._update_copies(values)
                return
        self.become(values)

    def holds(self, values: Tensor) -> bool:
        """Whether these are its values, on whichever device and in whichever dtype."""
        ours = self.values()
        if ours.is_meta or values.is_meta:
            return values.is_meta and ours.shape == values.shape
        return values.dtype in QUANTIZABLE_DTYPES and torch.equal(ours.to(values), values)

    def become(self, floats: Tensor) -> None:
        """Takes its layer along, which may refuse."""
        if self.layer is not None:
            self.layer.become_floats({self.name: floats})
        self.give_way_to(floats)

    def give_way_to(self, floats: Tensor) -> None:
        self.packed, self.floats = None, floats
        self._update_copies(floats)

    def _update_copies(self, values: Tensor) -> None:
        for view in list(self.copies.values()):
            if view._store is self:
                view.take_memory(view._within(values.detach()))

    def replace_in(self, layer: Any, new: "WeightStore") -> None:
        if self.packed is None:
            layer._parameters[self.name].data = new.values()
        elif new.packed is None:
            layer.become_floats({self.name: new.values()})
        else:
            layer.use_store(new)
        self.owner, new.owner = None, weakref.ref(layer)
