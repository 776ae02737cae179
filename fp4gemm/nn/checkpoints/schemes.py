"""The `quantization_config` of each checkpoint format: reading one into precisions, and writing one."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from glob import escape
from typing import Any, NamedTuple

from fp4gemm.format.rounding import DEFAULT_ROUNDING, Rounding

Json = Mapping[str, Any]
FORMATS = ("compressed-tensors", "quark", "gpt-oss")
# A key of config.json, beside the format's own, for a rounding of activations that is not the usual one.
ROUNDING_KEY = "fp4gemm_activation_rounding"

_COMPRESSED_FORMAT = "mxfp4-pack-quantized"
_COMPRESSED_MXFP4 = {"num_bits": 4, "type": "float", "group_size": 32, "strategy": "group", "symmetric": True}
_QUARK_MXFP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
_OVERRIDE = "; to run its weights anyway, pass precision='a16w4' or 'a4w4'"


class Activations(NamedTuple):
    precision: str
    rounding: Rounding = DEFAULT_ROUNDING


class Scheme(NamedTuple):
    format: str
    # What the config says of the linear layer, or one expert's projection, with that name.
    activations_of: Callable[[str], Activations]


def read_scheme(config: Json, override: Activations | None) -> Scheme:
    """With `override`, only what the config says of the weights matters."""
    method = config.get("quant_method")
    if method == "mxfp4":
        return Scheme("gpt-oss", lambda name: override or Activations("a16w4"))
    if method == "quark":
        return Scheme("quark", _read_quark(config, override))
    if method == "compressed-tensors":
        return Scheme("compressed-tensors", _read_compressed(config, override))
    raise ValueError(
        f"its quant_method is {method!r}; fp4gemm reads 'mxfp4' (GPT-OSS), 'quark' and 'compressed-tensors'"
    )


def _require(where: str, found: object, expected: Json, advice: str = "") -> None:
    if not isinstance(found, Mapping):
        raise ValueError(f"{where} is {found!r}, which is not MXFP4{advice}")
    if wrong := [key for key in expected if found.get(key) != expected[key]]:
        has = ", ".join(f"{key}={found.get(key)!r}" for key in wrong)
        needs = ", ".join(f"{key}={expected[key]!r}" for key in wrong)
        raise ValueError(f"{where} has {has}, where MXFP4 has {needs}{advice}")


def _refuse(where: str, config: Json, keys: list[str], advice: str = "") -> None:
    for key in keys:
        if config.get(key):
            raise ValueError(f"{where} has a {key} entry, which fp4gemm does not apply{advice}")


def _read_compressed(config: Json, override: Activations | None) -> Callable[[str], Activations]:
    _refuse("quantization_config", config, ["transform_config", "sparsity_config"])
    if override is None:
        _refuse("quantization_config", config, ["kv_cache_scheme"], _OVERRIDE)
    targets: dict[str, Activations] = {}
    for label, group in (config.get("config_groups") or {}).items():
        where = f"config_groups.{label}"
        _require(
            where, {"format": group.get("format") or config.get("format")}, {"format": _COMPRESSED_FORMAT}
        )
        _require(f"{where}.weights", group.get("weights"), _COMPRESSED_MXFP4)
        inputs = group.get("input_activations")
        if override is None:
            _refuse(where, group, ["output_activations"], _OVERRIDE)
            if inputs:
                _require(
                    f"{where}.input_activations", inputs, {**_COMPRESSED_MXFP4, "dynamic": True}, _OVERRIDE
                )
        activations = override or Activations("a4w4" if inputs else "a16w4")
        targets |= dict.fromkeys(group.get("targets") or (), activations)
    patterns = [target for target in targets if target.startswith("re:")]

    def activations_of(name: str) -> Activations:
        matching = (target for target in patterns if re.match(target[3:], name))
        target = name if name in targets else next(matching, "Linear")
        if target in targets:
            return targets[target]
        # Targets may also name a model's own classes, which one answer for all layers makes moot.
        if len(answers := set(targets.values())) == 1:
            return answers.pop()
        raise ValueError(f"{name} is quantised, but no entry of config_groups targets it")

    return activations_of


def _read_quark(config: Json, override: Activations | None) -> Callable[[str], Activations]:
    export = config.get("export") or {}
    _require("export", {"weight_format": "real_quantized", **export}, {"weight_format": "real_quantized"})
    for algorithm in config.get("algo_config") or ():
        if algorithm.get("name") == "quarot" or any(
            algorithm.get(key) for key in ("online_r1_rotation", "r3", "r4")
        ):
            raise ValueError("algo_config rotates activations at run time, which fp4gemm does not do")
    if override is None:
        _refuse("quantization_config", config, ["kv_cache_quant_config", "softmax_quant_spec"], _OVERRIDE)

    def read(where: str, layer: Json) -> Activations:
        _require(f"{where}.weight", layer.get("weight"), _QUARK_MXFP4)
        _refuse(where, layer, ["bias"])
        if override is not None:
            return override
        _refuse(where, layer, ["output_tensors"], _OVERRIDE)
        if not (inputs := layer.get("input_tensors")):
            return Activations("a16w4")
        rule = (
            "floor"
            if isinstance(inputs, Mapping) and inputs.get("scale_calculation_mode") == "floor"
            else "even"
        )
        expected = {
            **_QUARK_MXFP4,
            "is_dynamic": True,
            "round_method": "half_even",
            "scale_calculation_mode": rule,
        }
        _require(f"{where}.input_tensors", inputs, expected, _OVERRIDE)
        return Activations("a4w4", Rounding(scale=rule))

    by_name, by_type = (
        {label: read(f"{key}.{label}", layer) for label, layer in (config.get(key) or {}).items()}
        for key in ("layer_quant_config", "layer_type_quant_config")
    )

    def activations_of(name: str) -> Activations:
        matching = (by_name[pattern] for pattern in by_name if fnmatchcase(name, pattern))
        found = by_name.get(name) or next(matching, None) or by_type.get("Linear")
        return found or read("global_quant_config", config.get("global_quant_config") or {})

    if not by_name and not by_type:
        activations_of("")
    return activations_of


def write_scheme(format: str, precisions: dict[str, str], dense: list[str], dense_experts: list[str]) -> Json:
    """`precisions` has each stored projection. The lists name the modules left in floats."""
    if format == "gpt-oss":
        return {"quant_method": "mxfp4", "modules_to_not_convert": dense + dense_experts}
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
            "exclude": dense + [f"{name}.*" for name in dense_experts],
            "export": {"weight_format": "real_quantized", "pack_method": "reorder", "kv_cache_group": []},
        }
    groups = [_compressed_group(["Linear"], usual)]
    groups += [_compressed_group(list(others), precision) for precision in set(others.values())]
    return {
        "quant_method": "compressed-tensors",
        "format": _COMPRESSED_FORMAT,
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": dense + [rf"re:{re.escape(name)}\..*" for name in dense_experts],
    }


def _compressed_group(targets: list[str], precision: str) -> Json:
    weights = {**_COMPRESSED_MXFP4, "scale_dtype": "torch.uint8", "dynamic": False}
    inputs = {**weights, "dynamic": True} if precision == "a4w4" else None
    return {"targets": targets, "format": _COMPRESSED_FORMAT, "weights": weights, "input_activations": inputs}


def _quark_layer(precision: str) -> Json:
    weight = {
        **_QUARK_MXFP4,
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
    inputs = {**weight, "is_dynamic": True} if precision == "a4w4" else None
    return {
        "weight": weight,
        "input_tensors": inputs,
        "output_tensors": None,
        "bias": None,
        "target_device": None,
    }
