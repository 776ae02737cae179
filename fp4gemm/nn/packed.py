"""How a module keeps MXFP4 weights: prepared in memory, and as plain bytes wherever they leave it."""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from fp4gemm.format.layer_weight import LayerWeight, WeightView
from fp4gemm.format.rotation import ROTATIONS
from fp4gemm.format.rounding import BLOCK, Rounding
from fp4gemm.format.tensor import QUANTIZABLE_DTYPES, MXFP4Tensor, describe
from fp4gemm.format.weight_store import Order, WeightStore
from fp4gemm.nn.float_forms import FloatForm, turn_into
from fp4gemm.nn.peft_copies import become_floats_if_peft_copied
from fp4gemm.ops.checks import check_options, weight_signature_of

_BYTE_DTYPES = (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)


class _Slot(NamedTuple):
    """All of a weight that a compiler needs, as constants and the names of its buffers."""

    data: str
    scales: str
    shape: torch.Size
    layout: str
    rotation: int | None
    parameter: str


class PackedModule(nn.Module):
    """A weight named `w` lives in the buffers `_w_data` and `_w_scales`, in its device's fastest layout.

    A `LayerWeight` stands for it among the parameters, under the name that it has in the float module.
    The state dict has `w_blocks` and `w_scales` in place of all three. The names differ so that no tool which
    sets tensors by state-dict key can put plain bytes where a kernel expects prepared ones. A rotated
    weight has `w_rotated_blocks`, so that no reader can miss the rotation.
    """

    _buffers: dict[str, Any]
    _parameters: dict[str, Any]
    _is_hf_initialized = True
    # The float module that this one replaced.
    float_form: FloatForm | None = None
    # Whether the state dict has an empty tensor under each float key too, to stop a float model's loader.
    stops_float_loaders = False
    batch_invariant = False

    def __init__(self, precision: str, rounding: Rounding, batch_invariant: bool) -> None:
        nn.Module.__init__(self)  # not nn.Linear's, which would make a float weight
        check_options(precision, rounding, None)
        self.precision, self.rounding, self.batch_invariant = precision, rounding, batch_invariant
        # Set by a parallel style: runs `compute` between this rank's communications.
        self.collective: Callable[..., Tensor] | None = None
        self._slots: dict[str, _Slot] = {}
        self._stores: dict[str, WeightStore] = {}  # by parameter

    def parameter_of(self, name: str) -> tuple[str, Order]:
        """The name and order that a weight has in floats."""
        return name, Order()

    def held(self, name: str) -> MXFP4Tensor:
        data, scales, shape, layout, rotation, parameter = self._slots[name]
        if is_compiling() or "_is_replica" in self.__dict__:
            return MXFP4Tensor(self._buffers[data], self._buffers[scales], shape, layout, True, rotation)
        return self._stores[parameter].packed  # type: ignore[return-value]

    def hold(self, name: str, weight: MXFP4Tensor, dtype: torch.dtype | None = None) -> None:
        """`dtype` is the one that it reads as. Like a float layer's, it follows `.to(dtype)`."""
        weight = getattr(weight, "packed", weight)
        weight_signature_of(name, weight)
        parameter, order = self.parameter_of(name)
        dtype = dtype or (self._stores[parameter].dtype if parameter in self._stores else torch.bfloat16)
        store = WeightStore(weight.prepare(), dtype, order, name=parameter)
        self._slots[name] = _Slot(f"_{name}_data", f"_{name}_scales", weight.shape, "", None, parameter)
        self.use_store(store)
        self._parameters[parameter] = LayerWeight.parameter_for(store)

    def use_store(self, store: WeightStore) -> None:
        name, slot = next(each for each in self._slots.items() if each[1].parameter == store.name)
        weight = store.packed
        assert weight is not None
        if store.name in self._stores:
            self._stores[store.name].owner = None
        self.register_buffer(slot.data, weight.data, persistent=False)
        self.register_buffer(slot.scales, weight.scales, persistent=False)
        self._slots[name] = slot._replace(shape=weight.shape, layout=weight.layout, rotation=weight.rotation)
        self._stores[store.name], store.owner = store, weakref.ref(self)

    def weights(self) -> dict[str, MXFP4Tensor]:
        return {name: self.held(name) for name in self._slots}

    def runs_packed(self) -> bool:
        """False while something else has a weight's place, as a parametrisation or `functional_call` does."""
        if is_compiling():  # which must not look at the weights, or it would check each before every call
            return "parametrizations" not in self._modules and "weight_orig" not in self._parameters
        for name, store in self._stores.items():
            weight = self._parameters.get(name)
            if type(weight) is not LayerWeight or weight._store is not store:
                return self._take_moved_weights()
        return True

    def _take_moved_weights(self) -> bool:
        """accelerate puts a moved copy straight into `_parameters`."""
        for name, store in list(self._stores.items()):
            given = getattr(self._parameters.get(name), "_store", None)
            if given is not store and given and given.packed and given.layer is None and given.name == name:
                self.use_store(given)
                self._parameters[name] = LayerWeight.parameter_for(given)
        ours = (
            getattr(self._parameters.get(name), "_store", None) is each for name, each in self._stores.items()
        )
        return all(ours) or "_is_replica" in self.__dict__

    def settle(self) -> bool:
        """Turns to floats if floats were put straight into `_parameters`. Returns whether it is MXFP4."""
        if not self.runs_packed() and all(name in self._parameters for name in self._stores):
            self.become_floats({})
        return isinstance(self, PackedModule)

    def float_parameters(
        self, given: Mapping[str, Tensor], for_good: bool = False
    ) -> dict[str, Tensor | None]:
        """By the float module's names, with `given` in place of some weights. `for_good` reuses biases."""
        raise NotImplementedError

    def float_weights(self, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
        weights = {name: given[name] if name in given else getattr(self, name) for name in self._stores}
        return {
            name: each._read() if isinstance(each, WeightView) else each for name, each in weights.items()
        }

    def check_can_become_floats(self) -> None:
        if self.collective is not None or self.float_form is None:
            which = "a sharded layer" if self.collective else "MXFP4Experts that replaced no float module"
            raise RuntimeError(f"{which} cannot turn to floats, as it must to train or to hold these values")
        if missing := [name for name in self._stores if name not in self._parameters]:
            raise RuntimeError(
                f"{missing[0]} is parametrised or pruned; undo that before you change its values"
            )

    def become_floats(self, given: Mapping[str, Tensor]) -> None:
        """This very object becomes the float module, so its hooks and whatever wraps it stay."""
        self.check_can_become_floats()
        assert self.float_form is not None
        parameters: dict[str, Any] = self.float_parameters(given, for_good=True)
        for name, store in self._stores.items():
            if name not in given:  # views of it follow
                store.give_way_to(parameters[name].detach())
            if type(parameters[name]) is Tensor and isinstance(old := self._parameters[name], LayerWeight):
                parameters[name] = old.give_way_to(nn.Parameter(parameters[name], False))
        for slot in self._slots.values():
            del self._buffers[slot.data], self._buffers[slot.scales]
        turn_into(self, self.float_form, parameters)

    def __setattr__(self, name: str, value: Any) -> None:
        names = (each for each, slot in vars(self).get("_slots", {}).items() if slot.parameter == name)
        if (held := next(names, None)) is None or name not in self._parameters:
            super().__setattr__(name, value)
        elif value is self._parameters[name]:
            return
        elif isinstance(value, MXFP4Tensor) or (isinstance(value, LayerWeight) and value._store.packed):
            packed, shape = value if isinstance(value, MXFP4Tensor) else value.packed, self._slots[held].shape
            if packed.shape != shape:
                raise ValueError(f"{name} has shape {list(packed.shape)}; it must be {list(shape)}")
            self.hold(held, packed)
        elif isinstance(value, nn.Parameter):
            self.become_floats({name: value})
        else:
            raise TypeError(f"{name} is {describe(value)}; it must be an MXFP4Tensor or an nn.Parameter")

    @property
    def rotation(self) -> int | None:
        return next(iter(self._slots.values())).rotation

    def compute(self, *inputs: Any) -> Tensor:
        """This rank's share of `forward`, with no communication."""
        raise NotImplementedError

    def extra_repr(self) -> str:
        return f"precision={self.precision!r}" + (f", rotation={self.rotation}" if self.rotation else "")

    def _adopt_bias(self, name: str, bias: Tensor | None, weight: MXFP4Tensor) -> None:
        if bias is not None:
            if not isinstance(bias, Tensor) or not bias.is_floating_point():
                raise TypeError(f"{name} is {describe(bias)}; it must be a floating-point tensor or None")
            if bias.shape != weight.shape[:-1]:
                raise ValueError(f"{name} has shape {list(bias.shape)}; it must be {list(weight.shape[:-1])}")
            if not isinstance(bias, nn.Parameter):
                bias = nn.Parameter(bias.detach(), requires_grad=False)
        self.register_parameter(name, bias)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keep_bytes(tensor: Tensor) -> Tensor:
            if tensor.is_floating_point():
                return fn(tensor)
            # `.type()` casts even integers, and a memory format would reorder any tensor that is not flat.
            probe = fn(tensor.new_empty(0))
            if probe.dtype != tensor.dtype:
                return tensor.to(probe.device)
            return fn(tensor.view(-1)).view(tensor.shape)

        if not self.settle():
            return self._apply(fn, recurse)
        before, parameters = self.weights(), self._parameters
        self._parameters = {name: each for name, each in parameters.items() if name not in self._stores}
        try:
            super()._apply(keep_bytes, recurse)
        finally:
            self._parameters = parameters | self._parameters
        for name, weight in before.items():
            slot = self._slots[name]
            store, data, scales = (
                self._stores[slot.parameter],
                self._buffers[slot.data],
                self._buffers[slot.scales],
            )
            dtype = fn(torch.empty(0, dtype=store.dtype, device=weight.device)).dtype
            dtype = dtype if dtype in QUANTIZABLE_DTYPES else store.dtype
            if (data.device, data.data_ptr(), dtype) != (weight.device, weight.data.data_ptr(), store.dtype):
                self.hold(name, replace(weight, data=data, scales=scales), dtype)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if not self.settle():
            return self._save_to_state_dict(destination, prefix, keep_vars)
        for name, weight in self.weights().items():
            destination.update(zip(_keys(prefix + name, weight.rotation), weight.to_packed(), strict=True))
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, store in self._stores.items():
            destination.pop(prefix + name, None)
            if self.stops_float_loaders:
                destination[prefix + name] = store.packed.data.new_empty(0, dtype=store.dtype)  # type: ignore[union-attr]

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        others, assign = dict(state_dict), local_metadata.get("assign_to_params_buffers", False)
        for key in (prefix + name for name in self._stores):
            if (floats := others.pop(key, None)) is not None and floats.numel():
                error_msgs.append(
                    f"{key} is floats, and this layer is MXFP4; load them before you convert the model, "
                    "or after model.dequantize()"
                )
        for name, current in self.weights().items():
            stored = (each for each in ROTATIONS if _keys(prefix + name, each)[0] in others)
            rotation = next(stored, current.rotation)
            keys = _keys(prefix + name, rotation)
            given = {key: others.pop(key) for key in keys if key in others}
            missing_keys += [key for key in keys if key not in given]
            if len(given) == 1:
                error_msgs.append(f"{' and '.join(keys)} must be loaded together")
            elif faults := _faults_in(given, current.shape):
                error_msgs += faults
            elif rotation != current.rotation and not assign:
                # A captured graph would go on rotating x, or not, as it did for the old bytes.
                error_msgs.append(
                    f"{keys[0]} has rotation={rotation} and this layer rotation={current.rotation}; "
                    f"convert the model with rotation={rotation}, or pass assign=True"
                )
            elif given:
                self._load_weight(name, MXFP4Tensor.from_packed(*given.values(), rotation=rotation), assign)
        missing: list[str] = []
        super()._load_from_state_dict(
            others, prefix, local_metadata, strict, missing, unexpected_keys, error_msgs
        )
        missing_keys += [key for key in missing if key.removeprefix(prefix) not in self._stores]

    def _load_weight(self, name: str, weight: MXFP4Tensor, assign: bool) -> None:
        current = self.held(name)
        if assign:
            self.hold(name, weight)
        elif current.data.is_meta and not weight.data.is_meta:
            raise ValueError(f"{name} is on the meta device; pass assign=True to load_state_dict")
        else:
            current.copy_(weight)  # in place, so that captured graphs see the new weight

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.settle()
        return object.__reduce_ex__(self, protocol)

    def __getstate__(self) -> dict[str, Any]:
        """Each weight is an MXFP4Tensor, which keeps its rotation and is saved as plain bytes."""
        state, slots = super().__getstate__(), self._slots
        ours = {name for slot in slots.values() for name in (slot.data, slot.scales, slot.parameter)}
        for kind in "_buffers", "_parameters":
            state[kind] = {name: None if name in ours else each for name, each in state[kind].items()}
        weights = {
            name: (self.held(name), self._stores[slot.parameter].dtype) for name, slot in slots.items()
        }
        return state | {"_slots": {}, "_stores": {}, "_weights": weights}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_weights" not in state:
            from fp4gemm.nn.old_pickles import upgraded_layer

            state = upgraded_layer(state)
        super().__setstate__(state)
        for name, (weight, dtype) in vars(self).pop("_weights").items():
            self.hold(name, weight, dtype)
        become_floats_if_peft_copied(self)


def _keys(name: str, rotation: int | None) -> tuple[str, str]:
    return f"{name}_rotated_blocks" if rotation else f"{name}_blocks", f"{name}_scales"


def _faults_in(given: dict[str, Any], shape: torch.Size) -> list[str]:
    """What is wrong with these blocks and scales for a weight of that shape."""
    faults = []
    for (key, part), dtype, values in zip(given.items(), _BYTE_DTYPES, (2, BLOCK), strict=False):
        expected = (*shape[:-1], shape[-1] // values)
        if not isinstance(part, Tensor) or part.dtype not in (torch.uint8, dtype) or part.shape != expected:
            faults.append(f"{key} is {describe(part)}; it must be torch.uint8 of shape {list(expected)}")
    return faults
