"""A layer's weight as a tensor. Every operation on it, or on a view of it, acts on its values.

A read dequantises. A write that MXFP4 holds exactly goes into the bytes, and any other turns the layer into
the float one that it stands for. So code written for floats, such as PEFT's merging, is right as it is.
"""

from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fp4gemm.format.tensor import MXFP4Tensor
from fp4gemm.format.weight_store import Order, WeightStore

aten = torch.ops.aten
_BASE: Any = torch._C.TensorBase


class WeightView(Tensor):
    """Its sizes, strides and offset say which of its store's values it is."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _store: WeightStore

    @classmethod
    def _of(cls, store: WeightStore, like: Tensor) -> Any:
        # Made on the meta device, though it answers with the store's. So torch refuses `other.data = view`,
        # which asks us nothing and would give `other` a null pointer.
        geometry = like.shape, like.stride(), like.storage_offset()
        place: Any = {"device": store.device} if store.traced else {"device": "meta", "dispatch_device": True}
        view = Tensor._make_wrapper_subclass(cls, *geometry, dtype=like.dtype, **place)
        view._store = store
        return view

    @classmethod
    def _with_memory(cls, store: WeightStore, values: Tensor) -> Any:
        """One that also holds a copy of its values, for code that reads memory. Operations ignore that."""
        view: Any = Tensor._make_subclass(cls, values)
        view._store, store.copies[id(view)] = store, view
        return view

    def take_memory(self, values: Tensor) -> None:
        _BASE.data.__set__(self, values)

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._store.device

    @property
    def data(self) -> Tensor:
        return WeightView._with_memory(self._store, self._read())  # for `other.data = weight.data`

    @data.setter
    def data(self, values: Tensor) -> None:
        if isinstance(values, WeightView):
            if values._store is self._store and _geometry(values) == _geometry(self):
                return  # the end of `weight.data += change`
            values = values._read()
        self._rebind(values.detach())

    def _rebind(self, values: Tensor) -> None:
        """Other views go on showing the old values, as a float tensor's do."""
        self._take_store(WeightStore(None, values.dtype, floats=values))

    def _take_store(self, store: WeightStore) -> None:
        like = store.outline()
        if self._store.copies.pop(id(self), None) is not None:
            store.copies[id(self)] = self
            self.take_memory(store.values())
        else:
            self.take_memory(WeightView._of(store, like))
        self._store = store

    def _within(self, values: Tensor) -> Tensor:
        return values.new_empty(0, dtype=self.dtype).set_(
            values.untyped_storage(), self.storage_offset(), self.shape, self.stride()
        )

    def _read(self) -> Tensor:
        return self._within(self._store.values())

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is torch.ops.prim.device.default:
            return args[0]._store.device
        kwargs = kwargs or {}
        if op.is_view and not args[0]._store.traced:
            return args[0]._view(op, args[1:], kwargs)
        if op is aten.detach.default:
            return args[0]._whole(args[0]._store)
        given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
        changed = [each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]
        # Collectives fill their tensors, though their schemas do not say so.
        targets = given if op.namespace == "c10d" else [given.get(name) for name in changed]
        written = [each for each in tree_leaves(targets) if isinstance(each, WeightView)]
        if written and torch.Tag.inplace_view in op.tags:
            raise RuntimeError(
                f"{op} would reshape an MXFP4 weight in place; use the form that returns a view"
            )

        stores = {each._store for each in tree_leaves(given) if isinstance(each, WeightView)}
        values = {store: store.values() for store in stores}
        plain = {id(view): view._within(values[view._store]) for view in written}
        args, kwargs = tree_map_only(
            WeightView,
            lambda view: plain[id(view)] if id(view) in plain else view._within(values[view._store]),
            (args, kwargs),
        )
        result = op(*args, **kwargs)
        if op.namespace == "c10d":
            _wait_for(result)
        if any(plain[id(view)].shape != view.shape for view in written):
            raise RuntimeError(f"{op} would resize an MXFP4 weight")
        for store in {view._store for view in written}:
            store.write(values[store])
        views = {id(plain[id(view)]): view for view in written}
        return tree_map_only(Tensor, lambda each: views.get(id(each), each), result)

    def _view(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op is aten.detach.default:
            return self._of(self._store, self)
        if op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            return op.decompose(self, *args, **kwargs)  # such as `reshape`, which may copy
        if self._store.packed is None:
            return op(self._read(), *args, **kwargs)
        outline = self._within(self._store.outline())
        views = op(outline, *args, **kwargs)
        # DataParallel flattens a parameter, and has NCCL read the memory.
        flattened = isinstance(views, Tensor) and views.shape == (outline.numel(),) and self.dim() > 1
        if flattened or id(self) in self._store.copies:
            views = op(self._read(), *args, **kwargs)
            return tree_map_only(Tensor, partial(WeightView._with_memory, self._store), views)
        return tree_map_only(Tensor, lambda view: WeightView._of(self._store, view), views)

    def tolist(self) -> Any:
        return self._read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """A copy, which refuses writes since they would not reach the weight."""
        array = self._read().numpy(force=force)
        array.flags.writeable = False
        return array

    def __dlpack__(self, **options: Any) -> Any:
        raise BufferError("an MXFP4 weight has no floats in memory to share; use torch.clone(weight)")

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._read())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._read().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._read().clone()


def _geometry(view: Tensor) -> tuple[Any, ...]:
    return view.shape, view.stride(), view.storage_offset(), view.dtype


def _wait_for(result: Any) -> None:
    for each in tree_leaves(result):
        if isinstance(each, torch.ScriptObject):
            torch.distributed.Work.unbox(each).wait()


class _LayoutName(str):
    """`layout` is an MXFP4Tensor's name for its order of bytes, and to torch every dense tensor's kind."""

    def __hash__(self) -> int:
        return hash(torch.strided)

    def __eq__(self, other: object) -> bool:
        return other is torch.strided or str(self) == other

    def __ne__(self, other: object) -> bool:
        return not self == other


class LayerWeight(WeightView):
    """A whole weight. It also has an `MXFP4Tensor`'s members, and `packed` is that tensor."""

    _is_the_layers = False  # and not an alias, as from `detach`
    _is_hf_initialized = True  # or transformers would fill it with random numbers

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Any:
        """accelerate moves a parameter as `type(old)(old.to(device), requires_grad=...)`."""
        return nn.Parameter(data, requires_grad)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @classmethod
    def _whole(cls, store: WeightStore) -> "LayerWeight":
        return cls._of(store, store.outline())

    @classmethod
    def parameter_for(cls, store: WeightStore) -> Any:
        with torch.inference_mode(False):
            weight: Any = cls._whole(store)
        weight._is_param = weight._is_the_layers = True
        return weight

    def _within(self, values: Tensor) -> Tensor:
        return values

    @property
    def packed(self) -> MXFP4Tensor:
        if self._store.packed is None:
            raise ValueError("this weight was changed to values that MXFP4 cannot hold, so it is now floats")
        return self._store.packed

    # One by one, since torch.compile reads no attribute of a tensor that has a `__getattr__`.
    prepare = property(attrgetter("packed.prepare"))
    prepared = property(attrgetter("packed.prepared"))
    rotation = property(attrgetter("packed.rotation"))
    scales = property(attrgetter("packed.scales"))
    spec = property(attrgetter("packed.spec"))
    to_aiter = property(attrgetter("packed.to_aiter"))
    to_packed = property(attrgetter("packed.to_packed"))
    with_layout = property(attrgetter("packed.with_layout"))

    @property
    def layout(self) -> Any:  # type: ignore[override]
        packed = self._store.packed
        return torch.strided if packed is None or self._store.traced else _LayoutName(packed.layout)

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return (self._store.packed or self._store.values()).nbytes

    def data_ptr(self) -> int:
        """None, but accelerate and PEFT ask every parameter in order to find tied ones."""
        return 0

    def element_size(self) -> int:
        """A layer's buffers hold its bytes, and `get_memory_footprint` counts them there."""
        return 0 if self._store.packed and self._store.layer else super().element_size()

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        store = self._store
        return replace(store, dtype=dtype).values() if store.packed else store.values().to(dtype, copy=True)

    def _copy_with(self, packed: MXFP4Tensor) -> "LayerWeight":
        return self._whole(replace(self._store, packed=packed, owner=None))

    def clone(self, **options: Any) -> Tensor:
        packed = self._store.packed
        plain = packed is None or options or self.requires_grad or self._store.traced
        return (
            super().clone(**options)
            if plain
            else self._with_memory(self._copy_with(self.packed.clone())._store, self._read())
        )

    def to(self, *targets: Any, **options: Any) -> Tensor:
        to = torch.empty(0, dtype=self.dtype, device=self.device).to(*targets, **options)
        if (
            to.dtype == self.dtype
            and to.device != self.device
            and self._store.packed
            and not self.requires_grad
        ):
            return self._copy_with(self.packed.to(to.device))
        return super().to(*targets, **options)

    def copy_(self, source: Any, non_blocking: bool = False) -> Any:
        if not isinstance(source, MXFP4Tensor):
            return super().copy_(source, non_blocking)
        self.packed.copy_(source)
        return self

    def _rebind(self, values: Tensor) -> None:
        old = self._store
        new = replace(old, packed=None, floats=values, dtype=values.dtype, owner=None)
        if old.packed and old.holds(values):  # a cast or a move
            new = replace(new, packed=old.packed.to(values.device), floats=None)
        if self._is_the_layers and old.layer is not None:
            old.replace_in(old.layer, new)
        if isinstance(self, LayerWeight):  # unless it has just become the float parameter
            self._take_store(new)

    @property
    def requires_grad(self) -> bool:
        return _BASE.requires_grad.__get__(self)

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    def requires_grad_(self, requires_grad: bool = True) -> Any:  # type: ignore[override]
        """Asked to train, it turns its layer to floats. An optimiser may already hold this object."""
        store = self._store
        if not (requires_grad and self._is_the_layers and store.layer is not None):
            return super().requires_grad_(requires_grad)
        if store.packed:
            store.become(store.values())
        if isinstance(self, LayerWeight):
            raise RuntimeError(
                f"a view of this weight is in use, or it was changed; train the layer's new {store.name}"
            )
        return self.requires_grad_()

    def give_way_to(self, parameter: nn.Parameter) -> nn.Parameter:
        """This very object becomes the parameter, unless an operation or a view still holds it."""
        try:
            torch.utils.swap_tensors(self, parameter)
        except RuntimeError:
            return parameter
        return cast(nn.Parameter, self)

    # What a compiler traces in its place.
    @property
    def _codes(self) -> Tensor:
        return self.packed.data

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        packed = self.packed
        return ["_codes", "scales"], (
            packed.shape,
            packed.layout,
            packed.rotation,
            self.dtype,
            self._store.order,
        )

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], form: Any, size: Any, stride: Any) -> "LayerWeight":
        shape, layout, rotation, dtype, order = form
        packed = MXFP4Tensor(inner["_codes"], inner["scales"], shape, layout, True, rotation)
        return LayerWeight._whole(WeightStore(packed, dtype, order, traced=True))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LayerWeight({self.packed}, dtype={self.dtype})" if self._store.packed else super().__repr__()

    def __reduce_ex__(self, protocol: Any) -> Any:
        store = self._store
        if store.packed is None:
            return super().__reduce_ex__(protocol)
        return restore_weight, (store.packed, store.dtype, tuple(store.order), isinstance(self, nn.Parameter))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = self.detach().clone()
        return nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy


def restore_weight(
    packed: MXFP4Tensor, dtype: torch.dtype, order: tuple[bool, bool], is_parameter: bool
) -> Tensor:
    """Saved files name this function and pass it these arguments: both must stay as they are."""
    store = WeightStore(packed, dtype, Order(*order))
    return LayerWeight.parameter_for(store) if is_parameter else LayerWeight._whole(store)
