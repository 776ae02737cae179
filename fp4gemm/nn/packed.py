"""How a module keeps MXFP4 weights: prepared in memory, and as plain bytes wherever they leave it."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from fp4gemm.format.rotation import ROTATIONS
from fp4gemm.format.rounding import BLOCK, Rounding
from fp4gemm.format.tensor import QUANTIZABLE_DTYPES, MXFP4Tensor, describe
from fp4gemm.ops.checks import check_options, weight_signature_of

_BYTE_DTYPES = (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)


class PackedModule(torch.nn.Module):
    """A weight named `w` lives in the buffers `_w_data` and `_w_scales`, in its device's fastest layout.

    The state dict has `w_blocks` and `w_scales` in their place. The names differ so that no tool which
    sets tensors by state-dict key can put plain bytes where a kernel expects prepared ones. A rotated
    weight has `w_rotated_blocks`, so that no reader can miss the rotation.
    """

    _buffers: dict[str, Any]
    # The type that the weights would have as floats. Like a float layer's, it follows `.to(dtype)`.
    weight_dtype = torch.bfloat16

    def __init__(self, precision: str, rounding: Rounding, **weights: MXFP4Tensor) -> None:
        torch.nn.Module.__init__(self)  # not an adaptable layer's nn.Linear, which would make a float weight
        check_options(precision, rounding, None)
        self.precision, self.rounding = precision, rounding
        # Set by a parallel style: runs `compute` between this rank's communications.
        self.collective: Callable[..., Tensor] | None = None
        self._forms: dict[str, tuple[str, str, torch.Size, str, int | None]] = {}
        for name, weight in weights.items():
            weight_signature_of(name, weight)
            self.hold(name, weight)

    def held(self, name: str) -> MXFP4Tensor:
        data, scales, shape, layout, rotation = self._forms[name]
        return MXFP4Tensor(self._buffers[data], self._buffers[scales], shape, layout, True, rotation)

    def hold(self, name: str, weight: MXFP4Tensor) -> None:
        weight, data, scales = weight.prepare(), f"_{name}_data", f"_{name}_scales"
        self.register_buffer(data, weight.data, persistent=False)
        self.register_buffer(scales, weight.scales, persistent=False)
        self._forms[name] = data, scales, weight.shape, weight.layout, weight.rotation

    def weights(self) -> dict[str, MXFP4Tensor]:
        return {name: self.held(name) for name in self._forms}

    @property
    def rotation(self) -> int | None:
        return next(iter(self._forms.values()))[-1]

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
            if not isinstance(bias, torch.nn.Parameter):
                bias = torch.nn.Parameter(bias.detach(), requires_grad=False)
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

        devices = {name: weight.device for name, weight in self.weights().items()}
        super()._apply(keep_bytes, recurse)
        floats = fn(torch.empty(0, dtype=self.weight_dtype, device=next(iter(devices.values()))))
        if floats.dtype in QUANTIZABLE_DTYPES:
            self.weight_dtype = floats.dtype
        for name, device in devices.items():
            if self.held(name).device != device:
                self.hold(name, self.held(name))
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, weight in self.weights().items():
            destination.update(zip(_keys(prefix + name, weight.rotation), weight.to_packed(), strict=True))
        super()._save_to_state_dict(destination, prefix, keep_vars)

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
        super()._load_from_state_dict(
            others, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _load_weight(self, name: str, weight: MXFP4Tensor, assign: bool) -> None:
        current = self.held(name)
        if assign:
            self.hold(name, weight)
        elif current.data.is_meta and not weight.data.is_meta:
            raise ValueError(f"{name} is on the meta device; pass assign=True to load_state_dict")
        else:
            # In place, so that captured graphs see the new weight.
            weight = weight.to(current.device).with_layout(current.layout)
            current.data.copy_(weight.data)
            current.scales.copy_(weight.scales)

    def __getstate__(self) -> dict[str, Any]:
        buffers, forms, rotated = dict(self._buffers), {}, {}
        for name, (data, scales, shape, _, rotation) in self._forms.items():
            if rotation is None:
                buffers[data], buffers[scales] = self.held(name).to_packed()
                forms[name] = data, scales, shape, "plain"
            else:
                # As an MXFP4Tensor, which a release that knows no rotation refuses to open.
                buffers[data], buffers[scales], rotated[name] = None, None, self.held(name)
        return {**super().__getstate__(), "_buffers": buffers, "_forms": forms, "_rotated": rotated}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._forms = {name: form + (None,) for name, form in state["_forms"].items()}  # noqa: RUF005
        for name, weight in (self.weights() | vars(self).pop("_rotated", {})).items():
            self.hold(name, weight)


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
