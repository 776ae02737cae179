"""Which layers of a model are converted, and for every other weight, why not."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from fp4gemm.format.rounding import BLOCK
from fp4gemm.format.tensor import QUANTIZABLE_DTYPES
from fp4gemm.nn.exclusion import excluded_modules, matches
from fp4gemm.nn.float_layers import is_plain_linear, k_last, weight_names
from fp4gemm.nn.fused_experts import is_fused_experts, why_unsupported
from fp4gemm.nn.packed import PackedModule

_READ_THEIR_CHILDRENS_WEIGHTS = (nn.MultiheadAttention, nn.TransformerEncoderLayer)
_ROUTER_CLASS = re.compile(r"(Router|Gating|(Moe|MoE|TopK)\w*Gate)$")
_ROUTER = "it is a router, where a small error picks other experts"

Modules = dict[str, Any]


class Selection(NamedTuple):
    """It holds names and no modules, so that each old weight is freed as soon as its layer is replaced."""

    layers: list[list[str]]  # every name of each layer to convert
    excluded: dict[str, str]
    refused: dict[str, str]
    other_weights: dict[str, str]  # modules that hold a matrix, but are no linear layer or experts


def select(model: nn.Module, exclude: str | Iterable[str], *, include_head: bool = False) -> Selection:
    modules = dict(model.named_modules(remove_duplicate=False))
    patterns = excluded_modules(modules, [exclude] if isinstance(exclude, str) else exclude)
    heads = () if include_head else tuple(f"{name}." for name in head_names(model))
    names_of: dict[nn.Module, list[str]] = defaultdict(list)
    owners: dict[int, dict[nn.Module, str]] = defaultdict(dict)
    for name, module in modules.items():
        names_of[module].append(name)
        for parameter in module.parameters(recurse=False):
            owners[id(parameter)].setdefault(module, name)
    # A model that is still being loaded has yet to tie its weights.
    for pair in getattr(model, "all_tied_weights_keys", {}).items():
        tied = [(modules.get(name), name, leaf) for name, _, leaf in (key.rpartition(".") for key in pair)]
        weights = [getattr(module, leaf, None) for module, _, leaf in tied]
        if all(isinstance(weight, Tensor) and weight.is_meta for weight in weights):
            for weight in weights:
                owners[id(weight)] |= {module: name for module, name, _ in tied if module is not None}

    found = Selection([], {}, {}, {})
    for module, names in names_of.items():
        name, matrices = names[0], [each for each in module.parameters(recurse=False) if each.dim() > 1]
        is_layer = isinstance(module, nn.Linear) or is_plain_linear(module) or is_fused_experts(module)
        if isinstance(module, PackedModule) or not (is_layer or matrices):
            continue
        if not is_layer and (kind := _other_kind(name, modules, matrices)):
            found.other_weights[name] = kind
        elif hits := [patterns[each] for each in names if each in patterns]:
            found.excluded[name] = f"excluded by {hits[0]!r}"
        elif any(f"{each}.".startswith(heads) for each in names):
            found.excluded[name] = "excluded as the output layer, which include_head converts"
        elif not is_layer:
            found.refused[name] = f"it is a {type(module).__name__}, which has no MXFP4 counterpart"
        elif reason := _why_not_here(name, modules) or _why_not(module, owners):
            found.refused[name] = reason
        else:
            found.layers.append(names)
    return found


def head_names(model: nn.Module) -> list[str]:
    """The output layers: a language model's for its vocabulary, or else all that a task adds to its base."""
    heads: list[Any] = []
    for module in model.modules():
        if not hasattr(type(module), "get_output_embeddings"):
            heads.append(module._modules.get("lm_head"))
            continue
        task: Any = module
        if (head := task.get_output_embeddings()) is not None:
            heads += head if isinstance(head, list | tuple) else [head]
        elif task.base_model is not task:
            heads += [child for child in task.children() if child is not task.base_model]
    return [name for name, module in model.named_modules() if any(module is head for head in heads)]


def why_no_counterpart(module: nn.Module) -> str | None:
    if is_fused_experts(module):
        return why_unsupported(module)
    return None if is_plain_linear(module) else f"it is a {type(module).__name__}, not a plain nn.Linear"


def _other_kind(name: str, modules: Modules, matrices: list[Any]) -> str | None:
    module = modules[name]
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return "embedding"
    if isinstance(module, nn.modules.conv._ConvNd):
        return "convolution"
    if _is_router(name, modules):
        return "router"
    if isinstance(module, nn.MultiheadAttention) or all(min(each.shape[-2:]) < BLOCK for each in matrices):
        return type(module).__name__
    return None


def _ancestors(name: str, modules: Modules) -> Iterator[tuple[Any, str]]:
    """Each module around this one, outermost first, with the rest of the name."""
    parts = name.split(".")
    return ((modules[".".join(parts[:depth])], ".".join(parts[depth:])) for depth in range(len(parts)))


def _is_router(name: str, modules: Modules) -> bool:
    parent_name, _, leaf = name.rpartition(".")
    parent = modules[parent_name]
    by_class = any(_ROUTER_CLASS.search(type(each).__name__) for each in (modules[name], parent))
    return by_class or (leaf in ("gate", "router") and hasattr(parent, "experts"))


def _why_not_here(name: str, modules: Modules) -> str | None:
    parent = modules[name.rpartition(".")[0]]
    if isinstance(parent, _READ_THEIR_CHILDRENS_WEIGHTS):
        return f"its {type(parent).__name__} reads the weight itself"
    if _is_router(name, modules):
        return _ROUTER
    if hasattr(parent, "adapter_layer_names") and not _is_unmerged_lora(parent):
        return f"the adapter around it, a {type(parent).__name__}, needs its weight in floats"
    for around, rest in _ancestors(name, modules):
        if rest.partition(".")[0] in getattr(around, "adapter_layer_names", ()):
            return "it is part of an adapter, which is there to be trained"
        for attribute in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"):
            if any(matches(f"{rest}.weight", each) for each in getattr(around, attribute, None) or ()):
                return f"the model lists it in {attribute}"
    return None


def _is_unmerged_lora(wrapper: Any) -> bool:
    is_lora = (type(wrapper).__module__, type(wrapper).__name__) == ("peft.tuners.lora.layer", "Linear")
    return is_lora and not wrapper.merged and not wrapper.lora_variant


def _why_not(module: Any, owners: dict[int, dict[nn.Module, str]]) -> str | None:
    if reason := why_no_counterpart(module):
        return reason
    if module._forward_hooks or module._forward_pre_hooks:
        return "it has forward hooks, which a new module would lose"
    if getattr(getattr(module, "_hf_hook", None), "offload", False):
        return "its weight is offloaded"
    for weight in (getattr(module, name) for name in weight_names(module)):
        if type(weight) not in (Tensor, nn.Parameter):
            return f"its weight is a {type(weight).__name__}"
        if weight.dtype not in QUANTIZABLE_DTYPES:
            return f"its weight is {weight.dtype}"
        if weight.numel() == 0:
            return "it is empty"
        if (k := k_last(module, weight).shape[-1]) % BLOCK:
            return f"K = {k} is not a multiple of {BLOCK}"
        if others := [name for owner, name in owners[id(weight)].items() if owner is not module]:
            return f"it shares its weight with {others[0]}, so an MXFP4 copy would only add memory"
    return None
