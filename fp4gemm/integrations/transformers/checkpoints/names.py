"""Between a model's keys and a checkpoint's, by transformers' own renamings and converters.

A converter splits, joins or reorders tensors. One that moves whole rows works on MXFP4 bytes as it does on
floats, so a quantised matrix goes through as if it were that layer's `weight`.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Size, Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

_MOVE_ROWS = ("Chunk", "Split", "Concatenate", "Interleave", "PermuteForRope")


class Route(NamedTuple):
    """Where a checkpoint's key goes."""

    renamed: str  # after the renamings alone
    target: str | None  # the model's key, the first of them for a converter that splits
    converter: Any = None
    pattern: str | None = None  # which of the converter's sources the key is


def routes_into(
    own: Mapping[str, object], prefix: str, conversions: list[Any], keys: Iterable[str]
) -> dict[str, Route]:
    """As `from_pretrained` decides it, for a model with that state dict and `base_model_prefix`."""
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    # Copies, as some renamings remember the keys that they have seen.
    renamings = copy.deepcopy([each for each in conversions if not isinstance(each, WeightConverter)])
    converter_of = {pattern: each for each in converters for pattern in each.source_patterns}
    routes = {}
    for key in sorted(keys, key=dot_natural_key):
        renamed = rename_source_key(key, renamings, [])[0]
        target, pattern = rename_source_key(renamed, [], converters, prefix, own)
        if target not in own and key in own:
            target, pattern = key, None
        routes[key] = Route(renamed, target if target in own else None, converter_of.get(pattern), pattern)
    return routes


def run_converter(
    config: Any, shapes: Mapping[str, Size], tensors: Mapping[str, Tensor], routes: Mapping[str, Route]
) -> dict[str, Tensor]:
    """The model's tensors that are made of these, which all have one target. `shapes` has the float ones'."""
    first = routes[next(iter(tensors))]
    converter = copy.deepcopy(first.converter)
    for key, tensor in tensors.items():
        converter.add_tensor(first.target, key, routes[key].pattern, tensor)
    # Converters ask the model how many rows a parameter has, and by now it may have lost that parameter.
    outline = SimpleNamespace(get_parameter=lambda key: tensor.new_empty(shapes[key], device="meta"))
    results = converter.convert(first.target, model=outline, config=config)
    return {key: value[0] if isinstance(value, list) else value for key, value in results.items()}


class DiskNames(NamedTuple):
    rename: Callable[
        [Mapping[str, Tensor]], dict[str, Tensor]
    ]  # names and fuses more tensors in the same way
    tensors: dict[str, Tensor]
    origins: dict[str, str]  # for each key on disk, one of the model's keys that it was made of


def to_disk(
    model: Any, conversions: list[Any] | None, tensors: dict[str, Tensor], settings: Mapping[str, object]
) -> DiskNames:
    """The tensors as `save_pretrained` would name and fuse them, given the conversions that loaded the model.

    `settings` has an entry for each quantised key. What cannot be fused, such as a quantised layer with a
    float one, keeps the model's own names, which `from_pretrained` also accepts. So does everything, if the
    usual names would not lead back.
    """
    if conversions is None:
        mapping = get_model_conversion_mapping(model, add_legacy=False)
        conversions = [each for each in mapping if not isinstance(each, PrefixChange)]
    shell = copy.copy(model)
    shell._weight_conversions = [
        each
        for each in conversions
        if not isinstance(each, WeightConverter) or _can_undo(each, tensors, settings)
    ]
    on_disk, origins = dict(revert_weight_conversion(shell, tensors)), {}
    prefix = model.base_model_prefix
    for key, route in routes_into(tensors, prefix, get_model_conversion_mapping(model), on_disk).items():
        # Experts' converters lead to a bank, which is stored here as its separate matrices.
        spellings = (route.renamed, f"{prefix}.{route.renamed}", route.renamed.removeprefix(f"{prefix}."))
        back = route.target or next((each for each in spellings if each in tensors), None)
        if back is None or (back in settings and not key.endswith(".weight")):
            return DiskNames(dict, dict(tensors), {key: key for key in tensors})
        origins[key] = back
    return DiskNames(partial(revert_weight_conversion, shell), on_disk, origins)


def _can_undo(converter: Any, keys: Iterable[str], settings: Mapping[str, object]) -> bool:
    reverse, fused = converter.reverse_transform(), defaultdict(set)
    for key in keys:
        on_disk, pattern = reverse.rename_source_key(key)
        if pattern is not None:
            fused[on_disk].add(settings.get(key))
    moves_rows = all(
        type(op).__name__ in _MOVE_ROWS and not getattr(op, "dim", 0) for op in reverse.operations
    )
    return all(
        found == {None} or (len(found) == 1 and moves_rows and on_disk.endswith(".weight"))
        for on_disk, found in fused.items()
    )
