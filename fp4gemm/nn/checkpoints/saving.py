"""Writes a transformers model with MXFP4 layers as a checkpoint that other libraries read too."""

import copy
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.integrations.accelerate import load_offloaded_parameter
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from fp4gemm.format.rounding import BLOCK, DEFAULT_ROUNDING
from fp4gemm.format.tensor import describe
from fp4gemm.nn.checkpoints.folders import CONFIG, read_json, replacing
from fp4gemm.nn.checkpoints.names import to_disk
from fp4gemm.nn.checkpoints.rotations import OUR_MATRIX, TRANSFORMERS_GUARD, hadamard_matrix, write_rotations
from fp4gemm.nn.checkpoints.schemes import FORMATS, ROUNDING_KEY, Dense, write_scheme
from fp4gemm.nn.checkpoints.stored_layers import CODES_KEY, FUSED, NUMBERED, SEPARATE, UNGATED
from fp4gemm.nn.fused_experts import interleave
from fp4gemm.nn.modules import MXFP4Experts, MXFP4Linear

Layers = dict[str, MXFP4Linear | MXFP4Experts]
Setting = tuple[str, int | None]  # precision and rotation
_IN_EXPERTS = re.compile(r"(.*\bexperts)\.(\d+\.\w+\.weight|\w+_proj)")


def save(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    format: str | None = None,
    tokenizer: Any = None,
    max_shard_size: int | str = "5GB",
) -> None:
    """Writes the model as safetensors. If that fails, a checkpoint already in the folder stays whole.

    Args:
        model: a transformers model with MXFP4 layers.
        folder: where it goes. Files there that are no part of a checkpoint are kept.
        format: "compressed-tensors", "quark" or "gpt-oss". The default is the first, but for a GPT-OSS
            model with no rotation its own format where that can hold it, and otherwise Quark's.
        tokenizer: a tokenizer or processor to save with it.
        max_shard_size: the most that one file holds, in bytes or as in "5GB".
    """
    with replacing(Path(folder).expanduser()) as staging:
        write_checkpoint(model, staging, format, max_shard_size)
        if tokenizer is not None:
            tokenizer.save_pretrained(staging)


def save_pretrained(
    model: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: dict[str, Tensor] | None = None,
    push_to_hub: bool = False,
    max_shard_size: int | str = "5GB",
    **options: Any,
) -> None:
    """`save`, with the arguments of transformers' method."""
    if getattr(model, "_hf_peft_config_loaded", False):  # it writes only the adapter
        arguments = save_directory, is_main_process, state_dict, push_to_hub, max_shard_size
        return type(model).save_pretrained(model, *arguments, **options)
    if push_to_hub or options.get("variant") or options.get("distributed_checkpoint"):
        raise ValueError(
            "an MXFP4 model is saved with no variant, distributed_checkpoint or push_to_hub; "
            "to upload it, call model.push_to_hub(name)"
        )
    if is_main_process:
        with replacing(Path(save_directory).expanduser()) as staging:
            write_checkpoint(model, staging, options.get("format"), max_shard_size, given=state_dict)


def write_checkpoint(
    model: Any,
    folder: Path,
    format: str | None,
    max_shard_size: int | str = "5GB",
    *,
    given: Mapping[str, Tensor] | None = None,
    extra: Mapping[str, Tensor] | None = None,
) -> None:
    """`given` has values to use for the model's float tensors, and `extra` tensors to store as they are."""
    layers = _checked_layers(model)
    format = checked_format(format, model, layers)
    floats = _float_tensors(model, layers, given or {})
    tensors, settings = dict(floats), dict[str, Setting]()
    naming, kinds = (
        _expert_naming(format, model),
        list({(e.precision, e.rotation): 0 for e in layers.values()}),
    )
    for name, layer in layers.items():
        for key, parts in _stored_parts(format, naming, name, layer):
            if len(parts) == 2:
                # One tensor, whose rows stay whole under any renaming or fusing, and say what they are.
                settings[key] = layer.precision, layer.rotation
                parts = (*parts, parts[0].new_full((len(parts[0]), 1), kinds.index(settings[key])))
            tensors[key] = torch.cat(parts, -1)

    tied = floats.keys() - remove_tied_weights_from_state_dict(tensors, model).keys()
    tensors = to_disk(model, tensors, settings) | dict(extra or {})
    dense = _dense_names(model, tensors, to_disk(model, {key: floats[key] for key in tied}, {}))
    del floats
    # A reader may know a layer by either name.
    stored = {key.removesuffix(".weight"): setting for key, setting in settings.items()}
    for key in [
        key for key, rows in tensors.items() if key.endswith(".weight") and rows.dtype == torch.uint8
    ]:
        name, rows = key.removesuffix(".weight"), tensors.pop(key)
        _, rotation = stored[name] = kinds[int(rows[0, -1])]
        data, scales = rows[:, :-1].tensor_split([rows.shape[1] // (BLOCK // 2 + 1) * (BLOCK // 2)], 1)
        tensors[f"{name}.{CODES_KEY[format]}"], tensors[f"{name}.weight_scale"] = _own(data), _own(scales)
        if rotation:
            tensors[f"{name}.{OUR_MATRIX}"] = hadamard_matrix().bfloat16()
    _write_files(model, folder, tensors, _config_entries(format, layers, stored, dense), max_shard_size)


def _checked_layers(model: Any) -> Layers:
    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(
            f"model is {describe(model)}; it must be from transformers. For any other, save its state_dict()"
        )
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = {name: each for name, each in modules.items() if isinstance(each, MXFP4Linear | MXFP4Experts)}
    if not layers:
        raise ValueError("the model has no MXFP4 layer; call fp4gemm.nn.convert first")
    if sharded := [name for name, layer in layers.items() if layer.collective is not None]:
        raise ValueError(f"{sharded[0]} is sharded over several ranks; save the model before it is sharded")
    if adapted := [name for name, each in modules.items() if hasattr(each, "adapter_layer_names")]:
        raise ValueError(
            f"{adapted[0]} has an adapter; save that with PEFT, or call merge_and_unload() first"
        )
    return layers


def checked_format(format: str | None, model: Any, layers: Layers) -> str:
    rotated, is_gpt_oss = (
        any(layer.rotation for layer in layers.values()),
        model.config.model_type == "gpt_oss",
    )
    native = is_gpt_oss and all(
        isinstance(layer, MXFP4Experts) and layer.precision == "a16w4" for layer in layers.values()
    )
    if format is None:
        return "compressed-tensors" if rotated or not is_gpt_oss else "gpt-oss" if native else "quark"
    if format not in FORMATS:
        raise ValueError(f"format is {format!r}; it must be 'compressed-tensors', 'quark' or 'gpt-oss'")
    if rotated and format != "compressed-tensors":
        raise ValueError(f"the {format} format cannot hold a rotation; use 'compressed-tensors'")
    if format == "gpt-oss" and not native:
        raise ValueError("the gpt-oss format holds only a GPT-OSS model's experts, in a16w4; use 'quark'")
    return format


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


def _expert_naming(format: str, model: Any) -> tuple[str, ...]:
    if model.config.model_type == "gpt_oss" and format != "compressed-tensors":
        return FUSED
    patterns = [pattern for each in get_model_conversion_mapping(model) for pattern in each.source_patterns]
    return NUMBERED if any("experts.*.w1." in pattern for pattern in patterns) else SEPARATE


def _stored_parts(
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


def _dense_names(model: Any, on_disk: dict[str, Tensor], tied: dict[str, Tensor]) -> Dense:
    """By their names on disk. Routers count, as other libraries build them as linear layers."""
    modules = dict(model.named_modules(remove_duplicate=False))
    tables = {each.weight.data_ptr() for each in modules.values() if isinstance(each, nn.Embedding)}
    matrices, experts = [], []
    for key, tensor in (on_disk | tied).items():
        if tensor.is_floating_point() and (found := _IN_EXPERTS.fullmatch(key)):
            experts.append(found[1])
        elif tensor.is_floating_point() and tensor.dim() == 2 and key.endswith(".weight"):
            matrices += (
                [key.removesuffix(".weight")] if key in tied or tensor.data_ptr() not in tables else []
            )
    # transformers' reader goes by the names of the modules that it builds.
    linear = (name for name, each in modules.items() if isinstance(each, nn.Linear))
    matrices += [name for name in linear if not isinstance(modules[name], MXFP4Linear)]
    # A list of separate expert modules may be converted in part.
    mixed = {
        found[1]
        for key, each in on_disk.items()
        if each.dtype == torch.uint8 and (found := _IN_EXPERTS.fullmatch(key))
    }
    for key, tensor in on_disk.items():
        if tensor.is_floating_point() and (found := _IN_EXPERTS.fullmatch(key)) and found[1] in mixed:
            matrices.append(key.removesuffix(".weight"))
    return Dense(
        list(dict.fromkeys(matrices)), [name for name in dict.fromkeys(experts) if name not in mixed]
    )


def _config_entries(format: str, layers: Layers, stored: dict[str, Setting], dense: Dense) -> dict[str, Any]:
    scheme = write_scheme(format, {name: precision for name, (precision, _) in stored.items()}, dense)
    entries: dict[str, Any] = {"quantization_config": scheme}
    if len(plain := [name for name, (_, rotation) in stored.items() if not rotation]) < len(stored):
        scheme["transform_config"] = write_rotations(dense.as_targets() + plain)
        entries |= TRANSFORMERS_GUARD

    roundings = {layer.rounding for layer in layers.values() if layer.precision == "a4w4"}
    if len(roundings) > 1:
        raise ValueError("the a4w4 layers round activations in different ways; a checkpoint holds one way")
    if roundings - {DEFAULT_ROUNDING}:
        entries[ROUNDING_KEY] = asdict(roundings.pop())
    return entries


def _write_files(
    model: Any, folder: Path, tensors: dict[str, Tensor], entries: dict[str, Any], max_shard_size: int | str
) -> None:
    # The tensors are final, so transformers is shown a model with no quantiser or offloading to consult.
    shell = copy.copy(model)
    for name in ("hf_quantizer", "hf_device_map"):
        vars(shell).pop(name, None)
    type(model).save_pretrained(
        shell, folder, state_dict=tensors, max_shard_size=max_shard_size, save_original_format=False
    )
    (folder / CONFIG).write_text(json.dumps(read_json(folder / CONFIG) | entries, indent=2) + "\n")
    # safetensors makes files that only their owner can read.
    for path in folder.glob("*.safetensors"):
        shutil.copymode(folder / CONFIG, path)
