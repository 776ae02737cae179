"""Writes a transformers model with MXFP4 layers as a checkpoint that other libraries read too."""

import json
import os
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping

from fp4gemm.format.rounding import DEFAULT_ROUNDING
from fp4gemm.format.tensor import describe
from fp4gemm.nn.checkpoints.folders import CONFIG, replacing
from fp4gemm.nn.checkpoints.schemes import FORMATS, ROUNDING_KEY, write_scheme
from fp4gemm.nn.checkpoints.stored_layers import FUSED, NUMBERED, SEPARATE, projection_names, stored_tensors
from fp4gemm.nn.fused_experts import is_fused_experts
from fp4gemm.nn.modules import MXFP4Experts, MXFP4Linear

Layers = dict[str, MXFP4Linear | MXFP4Experts]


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
        model: a transformers model from `convert` or `load`.
        folder: where it goes. Files there that are no part of a checkpoint are kept.
        format: "compressed-tensors", "quark" or "gpt-oss". The default is the first, but for a GPT-OSS
            model its own format where that can hold it, and otherwise Quark's.
        tokenizer: a tokenizer or processor to save with it.
        max_shard_size: the most that one file holds, in bytes or as in "5GB".
    """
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
    format = _checked_format(format, model, layers)
    naming = _expert_naming(format, model)
    entries = _config_entries(format, naming, modules, layers)

    with replacing(Path(folder).expanduser()) as staging:
        # `state_dict()` would put a plain copy of every prepared weight on the GPU at once.
        tensors: dict[str, Tensor] = {}
        for name, module in modules.items():
            if name in layers:
                tensors.update(stored_tensors(format, name, layers[name], naming))
            else:
                module._save_to_state_dict(tensors, f"{name}." if name else "", False)
        type(model).save_pretrained(model, staging, state_dict=tensors, max_shard_size=max_shard_size)
        config = json.loads((staging / CONFIG).read_bytes()) | entries
        (staging / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        # safetensors makes files that only their owner can read.
        for path in staging.glob("*.safetensors"):
            shutil.copymode(staging / CONFIG, path)
        if tokenizer is not None:
            tokenizer.save_pretrained(staging)


def _checked_format(format: str | None, model: Any, layers: Layers) -> str:
    is_gpt_oss = model.config.model_type == "gpt_oss"
    native = is_gpt_oss and all(
        isinstance(layer, MXFP4Experts) and layer.precision == "a16w4" for layer in layers.values()
    )
    if format is None:
        return "gpt-oss" if native else "quark" if is_gpt_oss else "compressed-tensors"
    if format not in FORMATS:
        raise ValueError(f"format is {format!r}; it must be 'compressed-tensors', 'quark' or 'gpt-oss'")
    if format == "gpt-oss" and not native:
        raise ValueError("the gpt-oss format holds only a GPT-OSS model's experts, in a16w4; use 'quark'")
    return format


def _expert_naming(format: str, model: Any) -> tuple[str, ...]:
    if model.config.model_type == "gpt_oss" and format != "compressed-tensors":
        return FUSED
    patterns = [pattern for each in get_model_conversion_mapping(model) for pattern in each.source_patterns]
    return NUMBERED if any("experts.*.w1." in pattern for pattern in patterns) else SEPARATE


def _config_entries(
    format: str, naming: tuple[str, ...], modules: dict[str, nn.Module], layers: Layers
) -> dict[str, Any]:
    precisions: dict[str, str] = {}
    for name, layer in layers.items():
        names = (
            [name] if isinstance(layer, MXFP4Linear) else projection_names(name, layer.num_experts, naming)
        )
        precisions |= dict.fromkeys(names, layer.precision)
    # Routers count: other libraries build them as linear layers.
    dense = [name for name, module in modules.items() if _is_dense_matrix(module)]
    dense_experts = [name for name, module in modules.items() if is_fused_experts(module)]
    entries = {"quantization_config": write_scheme(format, precisions, dense, dense_experts)}

    roundings = {layer.rounding for layer in layers.values() if layer.precision == "a4w4"}
    if len(roundings) > 1:
        raise ValueError("the a4w4 layers round activations in different ways; a checkpoint holds one way")
    if roundings - {DEFAULT_ROUNDING}:
        entries[ROUNDING_KEY] = asdict(roundings.pop())
    return entries


def _is_dense_matrix(module: nn.Module) -> bool:
    weight = getattr(module, "weight", None)
    return isinstance(weight, Tensor) and weight.dim() == 2 and not isinstance(module, nn.Embedding)
