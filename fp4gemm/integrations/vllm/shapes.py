"""From a model's config to the calls that the plugin would make on each rank. No weight is read."""

from collections.abc import Callable
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fp4gemm.integrations.transformers.checkpoints.configs import parse_config
from fp4gemm.integrations.transformers.checkpoints.folders import CONFIG, locate, read_json
from fp4gemm.integrations.transformers.checkpoints.rotations import Names, targeted
from fp4gemm.integrations.transformers.checkpoints.schemes import ROUNDING_KEY, Json, Setting, read_scheme
from fp4gemm.integrations.vllm.architectures import EXPERTS_ONLY, MISSES_ADVICE, Sharding, layers_of
from fp4gemm.problem import Problem

# What `fp4gemm convert` gives by default.
_CONVERTED_PRECISION = "a16w4"
SettingOf = Callable[[Names], Setting | None]


class ModelCalls(NamedTuple):
    # Each distinct call, on one token, with the names of the layers that make it.
    calls: dict[Problem, list[str]]
    # If not, they are the calls of the model once it is converted.
    is_mxfp4: bool


def served_calls(source: str, ranks: int, expert_parallel: bool, precision: str | None) -> ModelCalls:
    """`source` is a hub name, a folder or a config file. `precision` overrides the checkpoint's."""
    config, quantization = _read(source)
    text = config.get_text_config()
    dtype = torch.float16 if torch.float16 in (config.dtype, text.dtype) else torch.bfloat16
    method, published = quantization.get("quant_method"), EXPERTS_ONLY.get(text.model_type)
    is_mxfp4 = bool(published) or method in ("mxfp4", "quark", "compressed-tensors")
    calls: dict[Problem, list[str]] = {}
    try:
        if published and method != published:
            raise ValueError(
                f"its quant_method is {method!r}, and the layers of {text.model_type} in vLLM are known "
                f"only for {published!r}. {MISSES_ADVICE}"
            )
        if is_mxfp4:
            setting_of = _stated(quantization, precision, getattr(config, ROUNDING_KEY, None))
        else:
            setting_of = _converted(precision or _CONVERTED_PRECISION)
        for layer in layers_of(text, Sharding(ranks, expert_parallel, dtype)):
            if setting := setting_of(_spellings(layer.stored)):
                if layer.name == "kv_b_proj":  # as the plugin runs it
                    setting = setting._replace(precision="a16w4")
                for call in layer.calls():
                    names = calls.setdefault(replace(call, dtype=dtype, **setting._asdict()), [])
                    names += [layer.name] * (layer.name not in names)
    except (ValueError, ZeroDivisionError) as error:
        raise ValueError(f"{source} cannot be tuned: {error}") from None
    if not calls:
        raise ValueError(f"{source} cannot be tuned: its quantization_config leaves no layer in MXFP4")
    return ModelCalls(calls, is_mxfp4)


def _read(source: str) -> tuple[Any, dict[str, Any]]:
    if not (path := Path(source).expanduser()).is_file():
        path = locate(source, None, weights=False) / CONFIG
    entries = read_json(path)
    # transformers lacks this type, but has that of its text model.
    if is_kimi_k3 := entries.get("model_type") == "kimi_k3" and isinstance(entries.get("text_config"), dict):
        entries |= entries.pop("text_config") | {"model_type": "kimi_linear"}
    if entries.get("model_type") == "deepseek_v4":
        entries.setdefault("expert_dtype", "fp4")  # as vLLM does
    config, quantization = parse_config(entries, path)
    if is_kimi_k3:
        config.model_type = "kimi_k3"
    return config, quantization


def _spellings(stored: str) -> list[str]:
    """As a text model has it and as multimodal ones do, and for an expert as the whole layer's name too."""
    names = [stored, f"language_model.{stored}", stored.replace("model.", "model.language_model.", 1)]
    return names + [name.rpartition(".0.")[0] for name in names if ".experts.0." in name]


def _converted(precision: str) -> SettingOf:
    return lambda names: None if names[0] == "lm_head" else Setting(precision)


def _stated(quantization: Json, precision: str | None, rounding: Json | None) -> SettingOf:
    scheme = read_scheme(quantization, precision, rounding)
    ignored, excluded = targeted(quantization.get("ignore") or ()), quantization.get("exclude") or ()
    excluded_by_pattern = targeted(excluded)

    def setting_of(names: Names) -> Setting | None:
        if (
            (scheme.format == "gpt-oss" and ".experts." not in names[0])
            or ignored(names)
            or excluded_by_pattern(names)
            or any(fnmatchcase(name, pattern) for name in names for pattern in excluded)
            or not _has_mxfp4_entry(quantization, names)
        ):
            return None
        activations = scheme.activations_of(names)
        return Setting(activations.precision, scheme.rotation_of(names), activations.rounding)

    return setting_of


def _has_mxfp4_entry(quantization: Json, names: Names) -> bool:
    """Some checkpoints hold attention in FP8, and some list only the layers that they quantise."""
    if groups := quantization.get("config_groups"):
        bits = {
            target: group["weights"]["num_bits"] for group in groups.values() for target in group["targets"]
        }
        return bits.get(targeted(bits)(names)) == 4
    entries = quantization.get("layer_quant_config") or {}
    own = (entries[pattern] for pattern in entries if any(fnmatchcase(name, pattern) for name in names))
    entry = next(own, quantization.get("global_quant_config") or {})
    return "fp8" not in str(entry.get("weight"))
