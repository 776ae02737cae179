"""The tensors that a checkpoint holds for a model, under their names on disk."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.integrations.accelerate import load_offloaded_parameter
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from fp4gemm.format.rounding import BLOCK
from fp4gemm.integrations.transformers.checkpoints.describing import (
    choose_format,
    config_entries,
    dense_names,
    guard_tensors,
)
from fp4gemm.integrations.transformers.checkpoints.names import to_disk
from fp4gemm.integrations.transformers.checkpoints.rotations import rotation_tensors
from fp4gemm.integrations.transformers.checkpoints.schemes import Setting
from fp4gemm.integrations.transformers.checkpoints.stored_layers import (
    CODES_KEY,
    FUSED,
    NUMBERED,
    SEPARATE,
    UNGATED,
    Unused,
)
from fp4gemm.nn.calibration.smoothed import SMOOTHED_KEY
from fp4gemm.nn.fused_experts import interleave
from fp4gemm.nn.modules import MXFP4Experts, MXFP4Linear

Layers = dict[str, MXFP4Linear | MXFP4Experts]


def checkpoint_of(
    model: Any, conversions: list[Any] | None, format: str | None, given: Mapping[str, Tensor], unused: Unused
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, and the entries for config.json. `given` has values for the model's float tensors."""
    layers = _checked_layers(model)
    settings = {name: Setting(each.precision, each.rotation, each.rounding) for name, each in layers.items()}
    format = choose_format(
        format, model, settings | {name: each[0] for name, each in unused.matrices.items()}
    )
    tensors, scales, by_key = _float_tensors(model, layers, given), {}, {}
    naming = expert_naming(format, model)
    for name, layer in layers.items():
        for key, parts in stored_parts(format, naming, name, layer):
            tensors[key] = _own(parts[0])
            if len(parts) == 2:
                scales[key], by_key[key] = parts[1], settings[name]
    kept = remove_tied_weights_from_state_dict(dict(tensors), model)
    # Codes and scales each take the way that the float weight would.
    rename, on_disk, origins = to_disk(model, conversions, kept, by_key)
    matrices = {
        key.removesuffix(".weight"): (by_key[origins[key]], on_disk.pop(key), _own(matrix_scales))
        for key, matrix_scales in rename(scales).items()
    } | unused.matrices
    on_disk = unused.floats | on_disk
    for name, (_, codes, matrix_scales) in matrices.items():
        on_disk |= {f"{name}.{CODES_KEY[format]}": codes, f"{name}.weight_scale": matrix_scales}

    stored = {name: setting for name, (setting, *_) in matrices.items()}
    tied = rename({key: tensors[key] for key in tensors if key not in kept})
    dense, smoothed = dense_names(model, layers, on_disk, tied), getattr(model.config, SMOOTHED_KEY, False)
    on_disk |= rotation_tensors(format, (name for name in stored if stored[name].rotation))
    return on_disk | guard_tensors(smoothed), config_entries(format, model, settings, stored, dense, smoothed)


def _checked_layers(model: Any) -> Layers:
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = {name: each for name, each in modules.items() if isinstance(each, MXFP4Linear | MXFP4Experts)}
    if sharded := [name for name, layer in layers.items() if layer.collective is not None]:
        raise ValueError(f"{sharded[0]} is sharded over several ranks; save the model before it is sharded")
    if adapted := [name for name, each in modules.items() if hasattr(each, "adapter_layer_names")]:
        raise ValueError(
            f"{adapted[0]} has an adapter; save that with PEFT, or call merge_and_unload() first"
        )
    return layers


def _float_tensors(model: Any, layers: Layers, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    # `state_dict()` would put a plain copy of every prepared weight on the GPU at once.
    tensors: dict[str, Tensor] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if name not in layers:
            module._save_to_state_dict(tensors, f"{name}." if name else "", False)
    for key in model._keys_to_ignore_on_save or ():
        tensors.pop(key, None)
    return {
        key: given[key] if key in given else load_offloaded_parameter(model, key) if each.is_meta else each
        for key, each in tensors.items()
    }


def expert_naming(format: str, model: Any) -> tuple[str, ...]:
    if model.config.model_type == "gpt_oss" and format != "compressed-tensors":
        return FUSED
    patterns = [pattern for each in get_model_conversion_mapping(model) for pattern in each.source_patterns]
    return NUMBERED if any("experts.*.w1." in pattern for pattern in patterns) else SEPARATE


def stored_parts(
    format: str, naming: tuple[str, ...], name: str, layer: MXFP4Linear | MXFP4Experts
) -> Iterator[tuple[str, tuple[Tensor, ...]]]:
    """On the CPU: a matrix's codes and scales under its float key, or one tensor to store as it is."""
    biases = [layer.bias] if isinstance(layer, MXFP4Linear) else [layer.gate_up_bias, layer.down_bias]
    banks = [
        [part.detach().cpu() for part in (*weight.to_packed(), bias) if part is not None]
        for weight, bias in zip(layer.weights().values(), biases, strict=True)
    ]
    if isinstance(layer, MXFP4Linear):
        yield from _named(name, banks[0])
        return
    if layer.activation.projections == 1:
        naming = UNGATED
    elif naming == FUSED:
        banks[0] = [interleave(part) for part in banks[0]]
    else:
        banks[:1] = map(list, zip(*(part.chunk(2, 1) for part in banks[0]), strict=True))
    for projection, (data, *others) in zip(naming, banks, strict=True):
        if format == "gpt-oss":
            parts = data.unflatten(2, (-1, BLOCK // 2)), *others
            for suffix, part in zip(("blocks", "scales", "bias"), parts, strict=False):
                yield f"{name}.{projection}_{suffix}", (part,)
        else:
            for expert in range(len(data)):
                yield from _named(f"{name}.{expert}.{projection}", [part[expert] for part in (data, *others)])


def _named(name: str, parts: list[Tensor]) -> Iterator[tuple[str, tuple[Tensor, ...]]]:
    yield f"{name}.weight", tuple(parts[:2])
    if parts[2:]:
        yield f"{name}.bias", (parts[2],)


def _own(tensor: Tensor) -> Tensor:
    """safetensors refuses tensors that share memory."""
    return tensor.clone(memory_format=torch.contiguous_format)
