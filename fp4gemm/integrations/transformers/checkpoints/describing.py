"""What config.json says of a checkpoint, so that another reader either runs it as it was saved or stops.

Here `model` may be the quantised model or its float outline on the meta device. `layers` has the quantised
modules by their names in it, and `stored` the quantised matrices by their names on disk.
"""

import copy
import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import asdict
from glob import escape
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping

from fp4gemm.format.rounding import DEFAULT_ROUNDING
from fp4gemm.integrations.transformers.checkpoints.names import routes_into
from fp4gemm.integrations.transformers.checkpoints.rotations import (
    MATRIX_KEY,
    write_quark_rotations,
    write_rotations,
)
from fp4gemm.integrations.transformers.checkpoints.schemes import (
    COMPRESSED_FORMAT,
    COMPRESSED_MXFP4,
    FORMATS,
    QUARK_MXFP4,
    ROUNDING_KEY,
    Json,
    Setting,
)
from fp4gemm.nn.calibration.smoothed import SMOOTHED_GUARD, SMOOTHED_KEY

Settings = Mapping[str, Setting]
# transformers rejects a field that it does not know in two places, where vLLM passes over it, and quotes it.
GUARD = (
    "transformers' own loader would not run this checkpoint as it was saved. Open it with "
    "model = fp4gemm.nn.load(folder), and give pipeline that model with tokenizer=folder"
)
# transformers' loaders swap an `nn.Linear` that is only ever called, as these are. They fill experts, GPT-2's
# layers and fused ones with random numbers, and give packed bytes to model code that reads a weight.
_PLAIN_PROJECTION = re.compile(r"(self_attn|mlp)\.(q|k|v|o|qkv|gate|up|gate_up|down)_proj$|^lm_head$")
_IN_EXPERTS = re.compile(r"(.*\bexperts)\.(\d+\.\w+\.weight\w*|\w+_proj)")


class Dense(NamedTuple):
    """The names of what a checkpoint leaves in floats."""

    matrices: list[str]
    experts: list[str]

    def as_targets(self) -> list[str]:
        return self.matrices + [rf"re:{re.escape(name)}\..*" for name in self.experts]


def choose_format(format: str | None, model: Any, layers: Settings) -> str:
    """Quark's is the default. Given compressed-tensors, vLLM rounds activations to MXFP4 whatever it says."""
    rotated = any(each.rotation for each in layers.values())
    experts = {name for name, _ in model.named_modules() if name.endswith(".experts")}
    native = (
        model.config.model_type == "gpt_oss"
        and layers.keys() <= experts
        and all(each.precision == "a16w4" for each in layers.values())
    )
    if format is None:
        return "gpt-oss" if native and layers.keys() == experts and not rotated else "quark"
    if format not in FORMATS:
        raise ValueError(f"format is {format!r}; it must be 'compressed-tensors', 'quark' or 'gpt-oss'")
    if format == "gpt-oss" and rotated:
        raise ValueError("the gpt-oss format cannot hold a rotation; use 'quark'")
    if format == "gpt-oss" and not native:
        raise ValueError("the gpt-oss format holds only a GPT-OSS model's experts, in a16w4; use 'quark'")
    return format


def dense_names(
    model: Any, layers: Collection[str], on_disk: Mapping[str, Tensor], tied: Mapping[str, Tensor]
) -> Dense:
    """By their names on disk. Routers count, as other libraries build them as linear layers."""
    modules = dict(model.named_modules(remove_duplicate=False))
    bank_of = {key: found[1] for key in on_disk if (found := _IN_EXPERTS.fullmatch(key))}
    quantised = {bank for key, bank in bank_of.items() if not on_disk[key].is_floating_point()}
    # Experts that are all in floats are named together.
    bank_of = {key: bank for key, bank in bank_of.items() if bank not in quantised}
    keys = [
        key
        for key, tensor in {**on_disk, **tied}.items()
        if tensor.is_floating_point() and tensor.dim() == 2 and key.endswith(".weight")
        if key not in bank_of and not MATRIX_KEY.search(key)
    ]
    tables = {f"{name}.weight": each for name, each in modules.items() if isinstance(each, nn.Embedding)}
    routes = routes_into(tables, model.base_model_prefix, get_model_conversion_mapping(model), keys)
    matrices = [key.removesuffix(".weight") for key in keys if routes[key].target is None]
    # transformers' own reader goes by the names of the linear layers that it builds.
    matrices += [name for name, each in modules.items() if isinstance(each, nn.Linear) and name not in layers]
    return Dense(list(dict.fromkeys(matrices)), list(dict.fromkeys(bank_of.values())))


def config_entries(
    format: str, model: Any, layers: Settings, stored: Settings, dense: Dense, smoothed: bool
) -> dict[str, Any]:
    """`quantization_config`, and beside it any smoothing, or unusual rounding of activations."""
    scheme = _write_scheme(format, {name: each.precision for name, each in stored.items()}, dense)
    rotated = [name for name, each in stored.items() if each.rotation]
    if rotated and format == "quark":
        scheme["algo_config"] = write_quark_rotations(rotated)
    elif rotated:
        plain = [name for name, each in stored.items() if not each.rotation]
        scheme["transform_config"] = write_rotations(dense.as_targets() + plain)

    roundings = {each.rounding for each in layers.values() if each.precision == "a4w4"}
    if len(roundings) > 1:
        raise ValueError("the a4w4 layers round activations in different ways; a checkpoint holds one way")
    unusual: dict[str, Any] = {ROUNDING_KEY: asdict(*roundings)} if roundings - {DEFAULT_ROUNDING} else {}
    unusual |= {SMOOTHED_KEY: True} if smoothed else {}
    plain_projections = all(name in stored and _PLAIN_PROJECTION.search(name) for name in layers)
    if rotated or unusual or not plain_projections:
        scheme = guarded(scheme)
    return {"quantization_config": scheme, **unusual}


def guard_tensors(smoothed: bool) -> dict[str, Tensor]:
    return {SMOOTHED_GUARD: torch.ones(1, device="cpu")} if smoothed else {}


def guarded(scheme: Json) -> dict[str, Any]:
    """The `quantization_config`, made to stop transformers. GPT-OSS's it always reads rightly."""
    result = copy.deepcopy(dict(scheme))
    if scheme["quant_method"] == "quark":
        result["export"][GUARD] = True
    elif scheme["quant_method"] == "compressed-tensors":
        next(iter(result["config_groups"].values()))[GUARD] = True
    return result


def _write_scheme(format: str, precisions: dict[str, str], dense: Dense) -> dict[str, Any]:
    """`precisions` has each stored projection."""
    if format == "gpt-oss":
        return {"quant_method": "mxfp4", "modules_to_not_convert": dense.matrices + dense.experts}
    usual = Counter(precisions.values()).most_common(1)[0][0]
    others = {name: precision for name, precision in precisions.items() if precision != usual}
    if format == "quark":
        return {
            "quant_method": "quark",
            "quant_mode": "eager_mode",
            "global_quant_config": _quark_layer(usual),
            "layer_quant_config": {
                escape(name): _quark_layer(precision) for name, precision in others.items()
            },
            "layer_type_quant_config": {},
            "algo_config": None,
            "exclude": dense.matrices + [f"{name}.*" for name in dense.experts],
            "export": {"weight_format": "real_quantized", "pack_method": "reorder", "kv_cache_group": []},
        }
    groups = [_compressed_group(["Linear"], usual)]
    for precision in sorted(set(others.values())):
        groups.append(_compressed_group([name for name in others if others[name] == precision], precision))
    return {
        "quant_method": "compressed-tensors",
        "format": COMPRESSED_FORMAT,
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": dense.as_targets(),
    }


def _compressed_group(targets: list[str], precision: str) -> Json:
    weights = {**COMPRESSED_MXFP4, "scale_dtype": "torch.uint8", "dynamic": False}
    bits = {"a4w4": 4, "a8w4": 8}.get(precision)
    inputs = {**weights, "num_bits": bits, "dynamic": True} if bits else None
    return {"targets": targets, "format": COMPRESSED_FORMAT, "weights": weights, "input_activations": inputs}


def _quark_layer(precision: str) -> Json:
    weight = {
        **QUARK_MXFP4,
        "ch_axis": -1,
        "is_dynamic": False,
        "is_scale_quant": False,
        "mx_element_dtype": None,
        "observer_cls": "PerBlockMXObserver",
        "round_method": "half_even",
        "scale_calculation_mode": "even",
        "scale_type": "float",
        "symmetric": None,
    }
    dtype = {"a4w4": "fp4", "a8w4": "fp8_e4m3"}.get(precision)
    inputs = {**weight, "dtype": dtype, "is_dynamic": True} if dtype else None
    return {
        "weight": weight,
        "input_tensors": inputs,
        "output_tensors": None,
        "bias": None,
        "target_device": None,
    }
