"""Reads the `quantization_config` of each checkpoint format."""

import re
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from fp4gemm.format.rounding import DEFAULT_ROUNDING, Rounding
from fp4gemm.integrations.transformers.checkpoints.rotations import (
    Names,
    read_quark_rotations,
    read_rotations,
    targeted,
)

Json = Mapping[str, Any]
FORMATS = ("compressed-tensors", "quark", "gpt-oss")
# A key of config.json, beside the format's own, for a rounding of activations that is not the usual one.
ROUNDING_KEY = "fp4gemm_activation_rounding"

COMPRESSED_FORMAT = "mxfp4-pack-quantized"
COMPRESSED_MXFP4 = {"num_bits": 4, "type": "float", "group_size": 32, "strategy": "group", "symmetric": True}
QUARK_MXFP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
OVERRIDE_ADVICE = "; to run its weights anyway, pass precision='a16w4', 'a8w4' or 'a4w4'"


class Activations(NamedTuple):
    precision: str
    rounding: Rounding = DEFAULT_ROUNDING


class Setting(NamedTuple):
    """How a layer, or one stored matrix, is quantised."""

    precision: str
    rotation: int | None = None
    rounding: Rounding = DEFAULT_ROUNDING


class Scheme(NamedTuple):
    format: str
    # What the config says of a linear layer, or of one expert's projection.
    activations_of: Callable[[Names], Activations]
    rotation_of: Callable[[Names], int | None] = lambda names: None
    # The rows and columns that share a scale in an FP8 matrix, where the config says.
    fp8_block_of: Callable[[Names], Sequence[int] | None] = lambda names: None


def read_scheme(config: Json, precision: str | None, rounding: Json | None) -> Scheme:
    """With a `precision`, only what the config says of the weights matters."""
    method, override = config.get("quant_method"), Activations(precision) if precision else None
    if method == "mxfp4":
        scheme = Scheme("gpt-oss", lambda names: override or Activations("a16w4"))
    elif method == "quark":
        scheme = _read_quark(config, override)
    elif method == "compressed-tensors":
        scheme = _read_compressed(config, override)
    elif method == "auto-round":
        scheme = _read_auto_round(config, override)
    elif method == "fp8" and (config.get("expert_dtype") == "fp4" or config.get("store_dtype") == "mxfp4"):
        activations, block = override or Activations("a8w4"), config.get("weight_block_size")
        scheme = Scheme("deepseek", lambda names: activations, fp8_block_of=lambda names: block)
    else:
        raise ValueError(
            f"its quant_method is {method!r}; fp4gemm reads 'mxfp4' (GPT-OSS), 'quark', 'auto-round', "
            "'compressed-tensors', and 'fp8' with expert_dtype 'fp4' or store_dtype 'mxfp4'"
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


def _block_of(spec: Json) -> Sequence[int] | None:
    group = spec.get("group_size")
    return spec.get("block_structure") or spec.get("block_size") or ((1, group) if group else None)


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


def _read_compressed(config: Json, override: Activations | None) -> Scheme:
    _refuse("quantization_config", config, ["sparsity_config"])
    if override is None:
        _refuse("quantization_config", config, ["kv_cache_scheme"], OVERRIDE_ADVICE)
    targets: dict[str, Activations] = {}
    blocks: dict[str, Sequence[int] | None] = {}
    for label, group in (config.get("config_groups") or {}).items():
        if _is_fp8(group.get("weights")):
            blocks |= dict.fromkeys(group.get("targets") or (), _block_of(group["weights"]))
            continue
        where, format = f"config_groups.{label}", group.get("format") or config.get("format")
        _require(where, {"format": format}, {"format": COMPRESSED_FORMAT})
        _require(f"{where}.weights", group.get("weights"), COMPRESSED_MXFP4)
        inputs = group.get("input_activations")
        precision = "a8w4" if _is_fp8(inputs) else "a4w4" if inputs else "a16w4"
        if override is None:
            _refuse(where, group, ["output_activations"], OVERRIDE_ADVICE)
            if precision == "a4w4":
                expected = {**COMPRESSED_MXFP4, "dynamic": True}
                _require(f"{where}.input_activations", inputs, expected, OVERRIDE_ADVICE)
        targets |= dict.fromkeys(group.get("targets") or (), override or Activations(precision))
    target_of, fp8_target_of = targeted(targets), targeted(blocks)

    def activations_of(names: Names) -> Activations:
        if target := target_of(names):
            return targets[target]
        # Targets may also name a model's own classes, which one answer for all layers makes moot.
        if len(answers := set(targets.values())) == 1:
            return answers.pop()
        raise ValueError(f"{names[0]} is quantised, but no entry of config_groups targets it")

    def block_of(names: Names) -> Sequence[int] | None:
        target = fp8_target_of(names)
        return blocks[target] if target else next(filter(None, blocks.values()), None)

    rotation_of = read_rotations(config.get("transform_config"))
    return Scheme("compressed-tensors", activations_of, rotation_of, block_of)


def _read_quark(config: Json, override: Activations | None) -> Scheme:
    export = config.get("export") or {}
    _require("export", {"weight_format": "real_quantized", **export}, {"weight_format": "real_quantized"})
    if override is None:
        _refuse(
            "quantization_config", config, ["kv_cache_quant_config", "softmax_quant_spec"], OVERRIDE_ADVICE
        )

    def read(where: str, layer: Json) -> Activations | None:
        if _is_fp8(weight := _only(layer.get("weight"))):
            return None
        _require(f"{where}.weight", weight, QUARK_MXFP4)
        _refuse(where, layer, ["bias"])
        if override is not None:
            return override
        _refuse(where, layer, ["output_tensors"], OVERRIDE_ADVICE)
        if not (inputs := _only(layer.get("input_tensors"))):
            return Activations("a16w4")
        if _is_fp8(inputs):
            return Activations("a8w4")
        rule = (
            "floor"
            if isinstance(inputs, Mapping) and inputs.get("scale_calculation_mode") == "floor"
            else "even"
        )
        expected = {
            **QUARK_MXFP4,
            "is_dynamic": True,
            "round_method": "half_even",
            "scale_calculation_mode": rule,
        }
        _require(f"{where}.input_tensors", inputs, expected, OVERRIDE_ADVICE)
        return Activations("a4w4", Rounding(scale=rule))

    by_name, by_type = (config.get(key) or {} for key in ("layer_quant_config", "layer_type_quant_config"))
    for label, layer in (by_name | by_type).items():
        read(f"the entry {label}", layer)

    def entry_of(names: Names) -> Json:
        exact = (by_name[name] for name in names if name in by_name)
        matching = (by_name[each] for each in by_name if any(fnmatchcase(name, each) for name in names))
        usual = by_type.get("Linear") or config.get("global_quant_config") or {}
        return next(exact, None) or next(matching, None) or usual

    def activations_of(names: Names) -> Activations:
        if found := read("global_quant_config", entry_of(names)):
            return found
        raise ValueError(f"{names[0]} is stored in MXFP4, but the config says FP8")

    def block_of(names: Names) -> Sequence[int] | None:
        weight = _only(entry_of(names).get("weight"))
        return _block_of(weight) if _is_fp8(weight) else None

    if not by_name and not by_type:
        read("global_quant_config", entry_of([]))
    return Scheme("quark", activations_of, read_quark_rotations(config.get("algo_config")), block_of)


def _only(spec: Any) -> Any:
    """Quark lists the stages of a quantiser, and may list a single one."""
    return spec[0] if isinstance(spec, list) and len(spec) == 1 else spec


def _read_auto_round(config: Json, override: Activations | None) -> Scheme:
    """Its tensors are compressed-tensors'. `extra_config` has the fields in which some layers differ."""
    _require("quantization_config", config, {"packing_format": "auto_round:llm_compressor"})
    _refuse("quantization_config", config, ["rotation_config", "hadamard_config", "transform_config"])
    extra = config.get("extra_config") or {}

    def activations_of(names: Names) -> Activations:
        exact = (extra[name] for name in names if name in extra)
        matching = (extra[each] for each in extra if any(re.search(each, name) for name in names))
        own: Json = next(exact, {}) or next(matching, {})
        layer = {**config, **own}
        weights = layer | {"data_type": str(layer.get("data_type"))[: len("mx_fp")]}
        _require(names[0], weights, {"data_type": "mx_fp", "bits": 4, "group_size": 32})
        bits, kind = layer.get("act_bits") or 16, str(layer.get("act_data_type"))
        if override or bits == 16:
            return override or Activations("a16w4")
        if bits == 8 and "fp" in kind:
            return Activations("a8w4")
        inputs = layer | {"act_data_type": kind[: len("mx_fp")]}
        _require(names[0], inputs, {"act_data_type": "mx_fp", "act_bits": 4}, OVERRIDE_ADVICE)
        return Activations("a4w4", Rounding(scale="rceil" if "rceil" in kind else "floor"))

    return Scheme("compressed-tensors", activations_of)
