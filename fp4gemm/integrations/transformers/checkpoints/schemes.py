"""The `quantization_config` of each checkpoint format: reading one into settings, and writing one."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from glob import escape
from typing import Any, NamedTuple

from fp4gemm.format.rounding import DEFAULT_ROUNDING, Rounding
from fp4gemm.integrations.transformers.checkpoints.rotations import Names, read_rotations, targeted

Json = Mapping[str, Any]
FORMATS = ("compressed-tensors", "quark", "gpt-oss")
# A key of config.json, beside the format's own, for a rounding of activations that is not the usual one.
ROUNDING_KEY = "fp4gemm_activation_rounding"

_COMPRESSED_FORMAT = "mxfp4-pack-quantized"
_COMPRESSED_MXFP4 = {"num_bits": 4, "type": "float", "group_size": 32, "strategy": "group", "symmetric": True}
_QUARK_MXFP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
OVERRIDE_ADVICE = "; to run its weights anyway, pass precision='a16w4', 'a8w4' or 'a4w4'"


class Activations(NamedTuple):
    precision: str
    rounding: Rounding = DEFAULT_ROUNDING


class Scheme(NamedTuple):
    format: str
    # What the config says of a linear layer, or of one expert's projection.
    activations_of: Callable[[Names], Activations]
    rotation_of: Callable[[Names], int | None] = lambda names: None
    # The rows and columns that share a scale in its FP8 weights, if it has any in blocks.
    fp8_block: Sequence[int] | None = None


def read_scheme(config: Json, precision: str | None, rounding: Json | None) -> Scheme:
    """With a `precision`, only what the config says of the weights matters."""
    method, override = config.get("quant_method"), Activations(precision) if precision else None
    if method == "mxfp4":
        scheme = Scheme("gpt-oss", lambda names: override or Activations("a16w4"))
    elif method == "quark":
        scheme = Scheme("quark", _read_quark(config, override))
    elif method == "compressed-tensors":
        activations_of = _read_compressed(config, override)
        weights = (group["weights"] for group in (config.get("config_groups") or {}).values())
        block = next(filter(None, (each.get("block_structure") for each in weights)), None)
        scheme = Scheme(method, activations_of, read_rotations(config.get("transform_config")), block)
    elif method == "fp8" and config.get("expert_dtype") == "fp4":
        block = config.get("weight_block_size")
        scheme = Scheme("deepseek", lambda names: override or Activations("a8w4"), fp8_block=block)
    else:
        raise ValueError(
            f"its quant_method is {method!r}; fp4gemm reads 'mxfp4' (GPT-OSS), 'quark', "
            "'compressed-tensors', and 'fp8' with expert_dtype 'fp4'"
        )
    if not rounding:
        return scheme
    stated = Rounding(**rounding)
    return scheme._replace(
        activations_of=lambda names: scheme.activations_of(names)._replace(rounding=stated)
    )


def _is_fp8(spec: object) -> bool:
    """Whatever the scales that it comes with. As activations, they all run as MXFP8."""
    return isinstance(spec, Mapping) and (
        (spec.get("num_bits"), spec.get("type")) == (8, "float") or str(spec.get("dtype")).startswith("fp8")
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


def _read_compressed(config: Json, override: Activations | None) -> Callable[[Names], Activations]:
    _refuse("quantization_config", config, ["sparsity_config"])
    if override is None:
        _refuse("quantization_config", config, ["kv_cache_scheme"], OVERRIDE_ADVICE)
    targets: dict[str, Activations] = {}
    for label, group in (config.get("config_groups") or {}).items():
        if _is_fp8(group.get("weights")):
            continue
        where, format = f"config_groups.{label}", group.get("format") or config.get("format")
        _require(where, {"format": format}, {"format": _COMPRESSED_FORMAT})
        _require(f"{where}.weights", group.get("weights"), _COMPRESSED_MXFP4)
        inputs = group.get("input_activations")
        precision = "a8w4" if _is_fp8(inputs) else "a4w4" if inputs else "a16w4"
        if override is None:
            _refuse(where, group, ["output_activations"], OVERRIDE_ADVICE)
            if precision == "a4w4":
                expected = {**_COMPRESSED_MXFP4, "dynamic": True}
                _require(f"{where}.input_activations", inputs, expected, OVERRIDE_ADVICE)
        targets |= dict.fromkeys(group.get("targets") or (), override or Activations(precision))
    target_of = targeted(targets)

    def activations_of(names: Names) -> Activations:
        if target := target_of(names):
            return targets[target]
        # Targets may also name a model's own classes, which one answer for all layers makes moot.
        if len(answers := set(targets.values())) == 1:
            return answers.pop()
        raise ValueError(f"{names[0]} is quantised, but no entry of config_groups targets it")

    return activations_of


def _read_quark(config: Json, override: Activations | None) -> Callable[[Names], Activations]:
    export = config.get("export") or {}
    _require("export", {"weight_format": "real_quantized", **export}, {"weight_format": "real_quantized"})
    for algorithm in config.get("algo_config") or ():
        if algorithm.get("name") == "quarot" or any(
            algorithm.get(key) for key in ("online_r1_rotation", "r3", "r4")
        ):
            raise ValueError("algo_config rotates activations at run time, which fp4gemm does not do")
    if override is None:
        _refuse(
            "quantization_config", config, ["kv_cache_quant_config", "softmax_quant_spec"], OVERRIDE_ADVICE
        )

    def read(where: str, layer: Json) -> Activations | None:
        if _is_fp8(layer.get("weight")):
            return None
        _require(f"{where}.weight", layer.get("weight"), _QUARK_MXFP4)
        _refuse(where, layer, ["bias"])
        if override is not None:
            return override
        _refuse(where, layer, ["output_tensors"], OVERRIDE_ADVICE)
        if not (inputs := layer.get("input_tensors")):
            return Activations("a16w4")
        if _is_fp8(inputs):
            return Activations("a8w4")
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
        _require(f"{where}.input_tensors", inputs, expected, OVERRIDE_ADVICE)
        return Activations("a4w4", Rounding(scale=rule))

    by_name, by_type = (
        {label: read(f"{key}.{label}", layer) for label, layer in (config.get(key) or {}).items()}
        for key in ("layer_quant_config", "layer_type_quant_config")
    )

    def usual() -> Activations | None:
        return read("global_quant_config", config.get("global_quant_config") or {})

    def activations_of(names: Names) -> Activations:
        exact = (by_name[name] for name in names if name in by_name)
        matching = (by_name[each] for each in by_name if any(fnmatchcase(name, each) for name in names))
        if found := next(exact, None) or next(matching, None) or by_type.get("Linear") or usual():
            return found
        raise ValueError(f"{names[0]} is stored in MXFP4, but the config says FP8")

    if not by_name and not by_type:
        usual()
    return activations_of


class Dense(NamedTuple):
    """The names of what a checkpoint leaves in floats."""

    matrices: list[str]
    experts: list[str]

    def as_targets(self) -> list[str]:
        return self.matrices + [rf"re:{re.escape(name)}\..*" for name in self.experts]


def write_scheme(format: str, precisions: dict[str, str], dense: Dense) -> dict[str, Any]:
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
        "format": _COMPRESSED_FORMAT,
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": dense.as_targets(),
    }


def _compressed_group(targets: list[str], precision: str) -> Json:
    weights = {**_COMPRESSED_MXFP4, "scale_dtype": "torch.uint8", "dynamic": False}
    bits = {"a4w4": 4, "a8w4": 8}.get(precision)
    inputs = {**weights, "num_bits": bits, "dynamic": True} if bits else None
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
    dtype = {"a4w4": "fp4", "a8w4": "fp8_e4m3"}.get(precision)
    inputs = {**weight, "dtype": dtype, "is_dynamic": True} if dtype else None
    return {
        "weight": weight,
        "input_tensors": inputs,
        "output_tensors": None,
        "bias": None,
        "target_device": None,
    }
