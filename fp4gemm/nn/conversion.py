"""Swaps a model's linear layers and experts for MXFP4 ones, one layer at a time."""

import difflib
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from fp4gemm.format.layouts import row_chunks
from fp4gemm.format.rounding import BLOCK, DEFAULT_ROUNDING, Rounding, decode_blocks
from fp4gemm.format.tensor import QUANTIZABLE_DTYPES, MXFP4Tensor, describe, quantize
from fp4gemm.nn.fused_experts import activation_of, banks_of, deinterleave, is_fused_experts, why_unsupported
from fp4gemm.nn.modules import MXFP4Experts, MXFP4Linear
from fp4gemm.nn.packed import PackedModule
from fp4gemm.ops.checks import check_options

_READ_THEIR_CHILDRENS_WEIGHTS = (nn.MultiheadAttention, nn.TransformerEncoderLayer)


@dataclass(frozen=True)
class ConvertedLayer:
    """`error` is the relative L2 distance from the layer's weights to their MXFP4 values."""

    name: str
    bytes_before: int
    bytes_after: int
    error: float


@dataclass
class ConversionReport:
    """The layers that `convert` replaced, and for each that it left alone, the reason."""

    converted: list[ConvertedLayer] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        before = sum(layer.bytes_before for layer in self.converted) / 1e6
        after = sum(layer.bytes_after for layer in self.converted) / 1e6
        summary = f"converted {len(self.converted)} layers from {before:,.1f} MB to {after:,.1f} MB"
        return "\n".join([summary, *_reason_lines(self.skipped)])


def convert(
    model: nn.Module,
    *,
    precision: str = "a16w4",
    rounding: Rounding = DEFAULT_ROUNDING,
    exclude: str | Iterable[str] = (),
    device: torch.device | str | int | None = None,
    progress: Callable[[ConvertedLayer, int], object] | None = None,
) -> nn.Module:
    """Replaces every `nn.Linear` and transformers expert module with its MXFP4 counterpart, in place.

    Returns the model, or the new module if the model is itself one layer. Its `conversion_report` says
    what was done. Layers that are left alone without being excluded are also named in a warning.

    Args:
        model: any module.
        precision: "a16w4" quantises the weights; "a4w4" also rounds activations to MXFP4 as it runs.
        rounding: how both are rounded.
        exclude: shell-style patterns of modules to leave alone, with all that they contain. A pattern
            matches a whole name or its last dotted parts. One that matches nothing is an error.
        device: where each layer is quantised and the model ends up, so that a model which fits a GPU only
            in MXFP4 can be converted there. By default every layer stays where it is.
        progress: called after each layer, with that layer and the number of layers to convert.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is {describe(model)}; it must be a torch.nn.Module")
    check_options(precision, rounding, None)
    patterns = [exclude] if isinstance(exclude, str) else list(exclude)
    layers, excluded, refused = _plan(model, patterns)
    if refused:
        warnings.warn("\n".join(["fp4gemm.nn.convert:", *_reason_lines(refused)]), stacklevel=2)

    report = ConversionReport(skipped=excluded | refused)
    for names in layers:
        replacement, converted = _convert_layer(
            names[0], model.get_submodule(names[0]).to(device), precision, rounding
        )
        for name in names:
            if name:
                model.set_submodule(name, replacement)
            else:
                model = replacement
        report.converted.append(converted)
        if progress is not None:
            progress(converted, len(layers))
    if layers:
        guard_save_pretrained(model)
    model.conversion_report = report  # type: ignore[assignment]
    return model if device is None else model.to(device)


def guard_save_pretrained(model: nn.Module) -> None:
    """transformers would write a checkpoint that it then loads with random weights in every MXFP4 layer."""
    if hasattr(model, "save_pretrained"):
        vars(model)["save_pretrained"] = _refuse_save_pretrained


def _refuse_save_pretrained(*arguments: object, **options: object) -> None:
    raise TypeError("save_pretrained cannot write MXFP4 layers; use fp4gemm.nn.save(model, folder)")


def _reason_lines(skipped: dict[str, str]) -> list[str]:
    names = defaultdict(list)
    for name, reason in skipped.items():
        names[reason].append(name or "the model")
    return [
        f"left {first}{f' and {len(others)} more' if others else ''} alone: {reason}"
        for reason, (first, *others) in names.items()
    ]


def _plan(model: nn.Module, patterns: list[str]) -> tuple[list[list[str]], dict[str, str], dict[str, str]]:
    """The names of each layer to convert, then the excluded layers and the refused ones, with reasons.

    It returns no modules, so that each old weight is freed as soon as its layer is replaced.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    _check_patterns(patterns, list(modules))
    names_of: dict[nn.Module, list[str]] = defaultdict(list)
    owners: dict[int, dict[nn.Module, str]] = defaultdict(dict)
    for name, module in modules.items():
        names_of[module].append(name)
        for parameter in module.parameters(recurse=False):
            owners[id(parameter)].setdefault(module, name)

    layers, excluded, refused = [], {}, {}
    for module, names in names_of.items():
        if not (isinstance(module, nn.Linear) or is_fused_experts(module) or _is_conv1d(module)):
            continue
        name = names[0]
        if hits := [pattern for pattern in patterns if any(_matches(each, pattern) for each in names)]:
            excluded[name] = f"excluded by {hits[0]!r}"
        elif reason := _why_not_here(name, modules) or _why_not(module, owners):
            refused[name] = reason
        else:
            layers.append(names)
    return layers, excluded, refused


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _check_patterns(patterns: list[str], names: list[str]) -> None:
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"exclude holds {describe(pattern)}; each pattern must be a string")
        if not any(_matches(name, pattern) for name in names if name):
            close = difflib.get_close_matches(pattern, {*names, *(name.split(".")[-1] for name in names)}, 1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise ValueError(f"the exclude pattern {pattern!r} matches no module of this model{hint}")


def _is_conv1d(module: nn.Module) -> bool:
    return type(module).__name__ == "Conv1D"


def _why_not_here(name: str, modules: dict[str, nn.Module]) -> str | None:
    parent_name, _, leaf = name.rpartition(".")
    parent = modules[parent_name]
    if isinstance(parent, _READ_THEIR_CHILDRENS_WEIGHTS):
        return f"its {type(parent).__name__} reads the weight itself"
    if leaf in ("gate", "router") and hasattr(parent, "experts"):
        return "it is a router, where a small error picks other experts"
    return None


def _why_not(module: Any, owners: dict[int, dict[nn.Module, str]]) -> str | None:
    if is_fused_experts(module):
        if reason := why_unsupported(module):
            return reason
        weights: tuple[Tensor, ...] = banks_of(module)
    elif type(module) is nn.Linear:
        weights = (module.weight,)
    else:
        return f"it is a {type(module).__name__}, not a plain nn.Linear"
    if module._forward_hooks or module._forward_pre_hooks:
        return "it has forward hooks, which a new module would lose"
    if getattr(getattr(module, "_hf_hook", None), "offload", False):
        return "its weight is offloaded"
    for weight in weights:
        if type(weight) not in (Tensor, nn.Parameter):
            return f"its weight is a {type(weight).__name__}"
        if weight.dtype not in QUANTIZABLE_DTYPES:
            return f"its weight is {weight.dtype}"
        if weight.numel() == 0 or weight.shape[-1] % BLOCK:
            return f"K = {weight.shape[-1]} is not a multiple of {BLOCK}" if weight.numel() else "it is empty"
        if others := [name for owner, name in owners[id(weight)].items() if owner is not module]:
            return f"it shares its weight with {others[0]}, so an MXFP4 copy would only add memory"
    return None


def _convert_layer(
    name: str, module: Any, precision: str, rounding: Rounding
) -> tuple[PackedModule, ConvertedLayer]:
    weights = [
        weight.detach() for weight in (banks_of(module) if is_fused_experts(module) else [module.weight])
    ]
    packed = [quantize(weight, rounding=rounding) for weight in weights]
    error = _relative_error(weights, packed)
    if is_fused_experts(module):
        replacement: PackedModule = _experts_like(module, packed[0], packed[1], precision, rounding)
    else:
        replacement = MXFP4Linear(packed[0], module.bias, precision=precision, rounding=rounding)
    replacement.train(module.training)
    if hook := getattr(module, "_hf_hook", None):
        # With a device_map, accelerate's hook brings the layer's input to its GPU.
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(replacement, hook)
    after = sum(weight.nbytes for weight in replacement.weights().values())
    return replacement, ConvertedLayer(name, sum(weight.nbytes for weight in weights), after, error)


def _experts_like(
    module: Any, gate_up: MXFP4Tensor, down: MXFP4Tensor, precision: str, rounding: Rounding
) -> MXFP4Experts:
    bias, activation = getattr(module, "gate_up_proj_bias", None), activation_of(module)
    assert activation is not None
    if not module.is_concatenated:
        gate_up = MXFP4Tensor.from_packed(*map(deinterleave, gate_up.to_packed()))
        bias = None if bias is None else nn.Parameter(deinterleave(bias.detach()), bias.requires_grad)
    return MXFP4Experts(
        gate_up,
        down,
        gate_up_bias=bias,
        down_bias=getattr(module, "down_proj_bias", None),
        activation=activation,
        precision=precision,
        rounding=rounding,
    )


def _relative_error(weights: list[Tensor], packed: list[MXFP4Tensor]) -> float:
    if weights[0].is_meta:
        return torch.nan
    squares = weights[0].new_zeros(2, dtype=torch.float64)
    for weight, rounded in zip(weights, packed, strict=True):
        for matrix, values in enumerate(weight if weight.dim() == 3 else [weight]):
            for rows in row_chunks(len(values), values.shape[1], 1 << 20 if weight.is_cpu else 1 << 26):
                exact = values[rows].float()
                missed = decode_blocks(*rounded.read_rows(matrix, rows), torch.float32).sub_(exact)
                squares += torch.stack([missed.norm(), exact.norm()]).double().square()
    lost, total = squares.tolist()
    return (lost / total) ** 0.5 if total else 0.0
