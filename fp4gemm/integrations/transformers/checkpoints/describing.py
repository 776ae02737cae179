"""What config.json says of a checkpoint's tensors, so that any reader knows which are quantised, and how."""

import re
from dataclasses import asdict
from typing import Any

from torch import Tensor, nn

from fp4gemm.format.rounding import DEFAULT_ROUNDING
from fp4gemm.integrations.transformers.checkpoints.rotations import (
    OUR_MATRIX,
    TRANSFORMERS_GUARD,
    write_rotations,
)
from fp4gemm.integrations.transformers.checkpoints.schemes import ROUNDING_KEY, Dense, write_scheme
from fp4gemm.integrations.transformers.checkpoints.writing import Layers, Setting
from fp4gemm.nn.modules import MXFP4Linear

_IN_EXPERTS = re.compile(r"(.*\bexperts)\.(\d+\.\w+\.weight\w*|\w+_proj)")


def dense_names(model: Any, on_disk: dict[str, Tensor], tied: dict[str, Tensor]) -> Dense:
    """By their names on disk. Routers count, as other libraries build them as linear layers."""
    modules = dict(model.named_modules(remove_duplicate=False))
    tables = {each.weight.data_ptr() for each in modules.values() if isinstance(each, nn.Embedding)}
    bank_of = {key: found[1] for key in on_disk if (found := _IN_EXPERTS.fullmatch(key))}
    quantised = {bank for key, bank in bank_of.items() if not on_disk[key].is_floating_point()}
    # Experts that are all in floats are named together.
    bank_of = {key: bank for key, bank in bank_of.items() if bank not in quantised}
    matrices = [
        key.removesuffix(".weight")
        for key, tensor in (on_disk | tied).items()
        if tensor.is_floating_point() and tensor.dim() == 2 and key.endswith(".weight")
        if key not in bank_of and not key.endswith(OUR_MATRIX)
        if key in tied or tensor.data_ptr() not in tables
    ]
    # transformers' own reader goes by the names of the linear layers that it builds.
    linear = (name for name, each in modules.items() if isinstance(each, nn.Linear))
    matrices += [name for name in linear if not isinstance(modules[name], MXFP4Linear)]
    return Dense(list(dict.fromkeys(matrices)), list(dict.fromkeys(bank_of.values())))


def config_entries(format: str, layers: Layers, stored: dict[str, Setting], dense: Dense) -> dict[str, Any]:
    scheme = write_scheme(format, {name: precision for name, (precision, _) in stored.items()}, dense)
    entries: dict[str, Any] = {"quantization_config": scheme}
    if len(plain := [name for name, (_, rotation) in stored.items() if not rotation]) < len(stored):
        scheme["transform_config"] = write_rotations(dense.as_targets() + plain)
        entries |= TRANSFORMERS_GUARD

    roundings = {layer.rounding for layer in layers.values() if layer.precision == "a4w4"}
    if len(roundings) > 1:
        raise ValueError("the a4w4 layers round activations in different ways; a checkpoint holds one way")
    if roundings - {DEFAULT_ROUNDING}:
        entries[ROUNDING_KEY] = asdict(roundings.pop())
    return entries
