"""Writes a transformers model with MXFP4 layers as a checkpoint that other libraries read too."""

import copy
import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor, nn

from fp4gemm.format.tensor import describe
from fp4gemm.integrations.transformers.checkpoints.describing import (
    choose_format,
    config_entries,
    dense_names,
)
from fp4gemm.integrations.transformers.checkpoints.folders import (
    CONFIG,
    TOKENIZER_FILES,
    read_json,
    replacing,
)
from fp4gemm.integrations.transformers.checkpoints.rotations import rotation_tensors
from fp4gemm.integrations.transformers.checkpoints.writing import Layers, setting_of, stored_tensors
from fp4gemm.nn.modules import MXFP4Experts, MXFP4Linear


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
        format: "quark", "compressed-tensors" or "gpt-oss". The default is the first, or GPT-OSS's own
            format where that can hold the model.
        tokenizer: a tokenizer or processor to save with it.
        max_shard_size: the most that one file holds, in bytes or as in "5GB".
    """
    with replacing(Path(folder).expanduser(), () if tokenizer is None else TOKENIZER_FILES) as staging:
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
    settings = {name: setting_of(layer) for name, layer in layers.items()}
    format = choose_format(format, model, settings)
    conversions = getattr(model, "_weight_conversions", None)
    tensors, tied, stored = stored_tensors(model, conversions, layers, format, given or {})
    tensors.update(extra or {})
    entries = config_entries(format, model, settings, stored, dense_names(model, layers, tensors, tied))
    tensors |= rotation_tensors(format, (name for name, each in stored.items() if each.rotation))
    _write_files(model, folder, tensors, entries, max_shard_size)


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
