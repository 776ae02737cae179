"""Builds a transformers model from an MXFP4 checkpoint.

We take the quantised layers out of the checkpoint. `from_pretrained` loads all the rest, and for those
layers is given stand-ins that take no memory, which are then swapped for MXFP4 modules.
"""

import copy
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from fp4gemm.format.rounding import DEFAULT_ROUNDING, Rounding
from fp4gemm.nn.checkpoints.folders import CONFIG, locate, read_tensors
from fp4gemm.nn.checkpoints.schemes import ROUNDING_KEY, Activations, Scheme, read_scheme
from fp4gemm.nn.checkpoints.stored_layers import Parts, Reader
from fp4gemm.nn.conversion import guard_save_pretrained
from fp4gemm.nn.fused_experts import activation_of, banks_of, is_fused_experts, why_unsupported
from fp4gemm.nn.modules import MXFP4Experts, MXFP4Linear
from fp4gemm.nn.packed import PackedModule
from fp4gemm.ops.checks import check_options
from fp4gemm.problem import ACTIVATION_DTYPES

# Calibration for activations or the KV cache. It has no part in the precision that the caller chose.
_ACTIVATION_SCALES = tuple(
    f".{what}_{kind}"
    for what in ("input", "output", "q", "k", "v", "prob_output")
    for kind in ("scale", "zero_point")
)


def load(
    source: str | os.PathLike[str],
    *,
    device: torch.device | str | int = "cpu",
    dtype: torch.dtype | None = None,
    precision: str | None = None,
    revision: str | None = None,
    attn_implementation: str | None = None,
) -> Any:
    """A transformers model, in eval mode, from a GPT-OSS, Quark or compressed-tensors MXFP4 checkpoint.

    The stored bytes are used as they are. No pickle is read and no code from the checkpoint is run.

    Args:
        source: a folder, or the name of a repository on the Hugging Face hub.
        device: where the model goes.
        dtype: of the activations and the weights that are not MXFP4. By default, the checkpoint's.
        precision: "a4w4" or "a16w4" for every layer, whatever the checkpoint does to its activations.
        revision: the hub's branch, tag or commit.
        attn_implementation: as in `from_pretrained`.
    """
    if precision is not None:
        check_options(precision, DEFAULT_ROUNDING, None)
    if dtype not in (None, torch.float32, *ACTIVATION_DTYPES):
        raise TypeError(f"dtype is {dtype!r}; it must be torch.bfloat16, float16, float32 or None")
    folder = locate(source, revision, weights=False)
    config = _read_config(folder)
    scheme = _take_scheme(config, folder, precision)
    tensors = read_tensors(locate(source, revision, weights=True))
    if precision is not None:
        tensors = {key: tensor for key, tensor in tensors.items() if not key.endswith(_ACTIVATION_SCALES)}
    try:
        dtype = dtype or config.dtype or torch.bfloat16
        model = _build(config, scheme, tensors, torch.device(device), dtype, attn_implementation)
    except ValueError as error:
        raise ValueError(f"cannot load {source}: {error}") from None
    model.name_or_path = model.config.name_or_path = os.fspath(source)
    return _with_generation_config(model, folder)


def load_unquantized(source: str, revision: str | None) -> Any:
    """A model to convert, read as strictly as an MXFP4 one."""
    folder = locate(source, revision, weights=False)
    config = _read_config(folder)
    if scheme := _pop_quantization_config(config):
        raise ValueError(f"{source} is already quantised, with quant_method {scheme.get('quant_method')!r}")
    tensors = read_tensors(locate(source, revision, weights=True))
    try:
        return _with_generation_config(_from_tensors(config, tensors, {}, dtype="auto"), folder)
    except ValueError as error:
        raise ValueError(f"cannot load {source}: {error}") from None


def _with_generation_config(model: Any, folder: Path) -> Any:
    if model.can_generate() and (folder / "generation_config.json").is_file():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model


def _read_config(folder: Path) -> Any:
    if "model_type" not in transformers.PreTrainedConfig.get_config_dict(folder)[0]:
        raise ValueError(
            f"{folder / CONFIG} has no model_type, so it is not in transformers' layout. "
            "For GPT-OSS, give the repository's top folder and not original/"
        )
    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _model_class(config: Any) -> Any:
    name = (config.architectures or [None])[0]
    if not isinstance(name, str) or not hasattr(transformers, name):
        raise ValueError(f"its architecture is {name!r}, which transformers {transformers.__version__} lacks")
    return getattr(transformers, name)


def _pop_quantization_config(config: Any) -> Any:
    """Left in the config, it would make transformers look for its owner's package."""
    outer, text = (vars(each).pop("quantization_config", None) for each in (config, config.get_text_config()))
    return outer or text


def _take_scheme(config: Any, folder: Path, precision: str | None) -> Scheme:
    found, stated = _pop_quantization_config(config), vars(config).pop(ROUNDING_KEY, None)
    if not found:
        raise ValueError(
            f"{folder / CONFIG} has no quantization_config. Quantise a model with fp4gemm.nn.convert, "
            "and write it with fp4gemm.nn.save"
        )
    try:
        scheme = read_scheme(found, Activations(precision) if precision else None)
        rounding = Rounding(**stated) if stated else None
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"cannot use the quantization_config of {folder / CONFIG}: {error}") from None
    if rounding is None:
        return scheme
    return Scheme(scheme.format, lambda name: scheme.activations_of(name)._replace(rounding=rounding))


def _build(
    config: Any,
    scheme: Scheme,
    tensors: dict[str, Tensor],
    device: torch.device,
    dtype: torch.dtype,
    attention: str | None,
) -> Any:
    with torch.device("meta"):
        skeleton = _model_class(config)(copy.deepcopy(config))
    renamings = [each for each in get_model_conversion_mapping(skeleton) if isinstance(each, WeightRenaming)]
    reader = Reader(
        scheme.format, tensors, {rename_source_key(key, renamings, [])[0]: key for key in tensors}
    )

    def bias_of(parts: Parts) -> Tensor | None:
        if parts.bias is None:
            return None
        return parts.bias.to(device, torch.float32 if parts.bias.dtype == torch.float32 else dtype)

    layers = {}
    for name, module in skeleton.named_modules(remove_duplicate=False):
        if layer := _read_layer(reader, scheme, name, module, device, bias_of):
            layers[name] = layer
            for key, parameter in module.named_parameters(name):
                tensors[key] = torch.zeros((), dtype=dtype).expand(parameter.shape)
            if module is skeleton.get_output_embeddings():
                config.tie_word_embeddings = False
    if not layers:
        raise ValueError("it holds no MXFP4 layer")

    model = _from_tensors(config, tensors, layers, dtype=dtype, attn_implementation=attention)
    for name, layer in layers.items():
        model.set_submodule(name, layer)
    guard_save_pretrained(model)
    return model.to(device).eval()


def _read_layer(
    reader: Reader,
    scheme: Scheme,
    name: str,
    module: Any,
    device: torch.device,
    bias_of: Callable[[Parts], Tensor | None],
) -> PackedModule | None:
    if reader.holds(name):
        if type(module) is not nn.Linear:
            raise ValueError(f"{name} is quantised, but it is a {type(module).__name__} and not an nn.Linear")
        parts = reader.linear(name, module.out_features, module.in_features, module.bias is not None)
        return MXFP4Linear(parts.weight(device), bias_of(parts), **scheme.activations_of(name)._asdict())
    if not is_fused_experts(module) or not (projections := reader.projections(name, len(module.down_proj))):
        return None

    if reason := why_unsupported(module):
        raise ValueError(f"{name} cannot run in MXFP4: {reason}")
    activations, *others = {scheme.activations_of(projection) for projection in projections}
    if others:
        raise ValueError(f"the experts of {name} differ in precision; pass precision= to give them one")
    shape, activation = banks_of(module)[1].shape, activation_of(module)
    assert activation is not None
    gate_up, down = reader.experts(projections, shape, module.has_bias, not module.is_concatenated)
    return MXFP4Experts(
        gate_up.weight(device),
        down.weight(device),
        gate_up_bias=bias_of(gate_up),
        down_bias=bias_of(down),
        activation=activation,
        **activations._asdict(),
    )


def _from_tensors(config: Any, tensors: dict[str, Tensor], layers: Iterable[str], **options: Any) -> Any:
    """`from_pretrained`, but with errors where that only warns and fills the gap with random numbers."""
    model, found = _model_class(config).from_pretrained(
        None,
        config=config,
        state_dict=tensors,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        **options,
    )
    if missing := sorted(found["missing_keys"]):
        others = f", and {len(missing) - 1} more" if missing[1:] else ""
        raise ValueError(f"the tensor {missing[0]} is missing{others}")
    for key, stored, needed in sorted(found["mismatched_keys"]):
        raise ValueError(f"{key} has shape {list(stored)}; this model needs {list(needed)}")
    inside_layers = tuple(f"{name}." for name in layers)
    for key in sorted(found["unexpected_keys"]):
        if key.startswith(inside_layers) or "weight_scale" in key:
            raise ValueError(f"it has a tensor {key}, for which this model in MXFP4 has no place")
    return model
