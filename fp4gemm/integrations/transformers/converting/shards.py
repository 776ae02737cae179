"""What each file of the result holds: one block's tensors, under the source's names."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fp4gemm.format.rounding import BLOCK
from fp4gemm.format.tensor import MXFP4Tensor
from fp4gemm.integrations.transformers.checkpoints.rotations import rotation_tensors
from fp4gemm.integrations.transformers.checkpoints.schemes import Setting
from fp4gemm.integrations.transformers.checkpoints.stored_layers import CODES_KEY
from fp4gemm.integrations.transformers.checkpoints.writing import expert_naming, stored_parts
from fp4gemm.integrations.transformers.converting.placement import Group, Placement
from fp4gemm.nn.calibration.blocks import block_of
from fp4gemm.nn.float_layers import counterpart, weight_names
from fp4gemm.nn.fused_experts import is_fused_experts
from fp4gemm.nn.selection import Selection

_LARGEST_FLOAT_SHARD = 5 * 10**9


@dataclass
class Shard:
    title: str  # the block's name, if it has layers to convert
    layers: list[str] = field(default_factory=list)
    converted: list[str] = field(default_factory=list)  # the source's keys that those layers replace
    kept: list[str] = field(default_factory=list)
    file: str = ""

    def bytes_in_floats(self, placement: Placement) -> int:
        return sum(placement.source.outlines[key].nbytes for key in (*self.converted, *self.kept))

    def expected_bytes(self, placement: Placement) -> int:
        outlines = placement.source.outlines
        values = sum(outlines[key].numel() for key in self.converted)
        # Each matrix may have a rotation of 2 kB beside it, and each tensor has a line in the header.
        small = 2500 * sum(outlines[key].shape[:-2].numel() for key in self.converted) + 250 * len(self.kept)
        return values // 2 + values // BLOCK + small + sum(outlines[key].nbytes for key in self.kept)


def storable(selection: Selection, placement: Placement) -> Selection:
    """Without the layers that cannot be stored in MXFP4 under the source's names."""
    model, layers, refused = placement.model, {names[0]: names for names in selection.layers}, {}
    for name in layers:
        if reason := _why_not_storable(placement, name):
            refused[name] = reason
    while True:
        chosen = {name for first, names in layers.items() if first not in refused for name in names}
        shared = {
            name: f"it is stored in one tensor with {other}, which is not converted with it"
            for name in layers.keys() - refused
            for group in _groups_of(placement, [name])
            for other in (key.rpartition(".")[0] for key in group.targets)
            if other not in chosen or block_of(model, other) != block_of(model, name)
        }
        if not shared:
            break
        refused |= dict(sorted(shared.items()))
    remaining = [names for name, names in layers.items() if name not in refused]
    return selection._replace(layers=remaining, refused=selection.refused | refused)


def _groups_of(placement: Placement, layers: Sequence[str]) -> list[Group]:
    keys = (f"{name}.{each}" for name in layers for each in weight_names(placement.model.get_submodule(name)))
    return list(dict.fromkeys(placement.groups[key] for key in keys if key in placement.groups))


def _is_banked(placement: Placement, name: str) -> bool:
    """Whether the source keeps these experts together, where most formats store them one by one."""
    stored = (key for group in _groups_of(placement, [name]) for key in group.stored)
    return any(placement.source.outlines[key].dim() == 3 for key in stored)


def _why_not_storable(placement: Placement, name: str) -> str | None:
    module = placement.model.get_submodule(name)
    if any(f"{name}.{each}" not in placement.groups for each in weight_names(module)):
        return "the source does not store it under a name of its own"
    if is_fused_experts(module) and _is_banked(placement, name):
        return None
    for group in _groups_of(placement, [name]):
        if not all(key.endswith(".weight") for key in group.stored):
            return "its name in the source has no MXFP4 spelling"
        if not placement.is_direct(group) and placement.rows_of(group) is None:
            return "the source does not store it as whole rows"
    return None


def plan_shards(placement: Placement, layers: list[str], blocks: list[str]) -> list[Shard]:
    """Those in floats alone come first."""
    model, by_block = placement.model, {block: Shard(block) for block in blocks}
    for name in layers:
        by_block[block_of(model, name)].layers.append(name)
    by_block = {block: shard for block, shard in by_block.items() if shard.layers}
    for shard in by_block.values():
        shard.converted = [key for group in _groups_of(placement, shard.layers) for key in group.stored]
        banked = (name for name in shard.layers if _is_banked(placement, name))
        biases = (
            f"{name}.{key}" for name in banked for key, _ in model.get_submodule(name).named_parameters()
        )
        shard.converted += [
            key for each in biases if each.endswith("_bias") for key in placement.groups[each].stored
        ]

    converted = {key for shard in by_block.values() for key in shard.converted}
    floats: dict[str, list[str]] = defaultdict(list)
    for key, route in placement.routes.items():
        if key not in converted:
            block = block_of(model, route.target.rpartition(".")[0]) if route.target else None
            numbered = re.match(r"[\w.]*?\.\d+(?=\.)", key)
            (by_block[block].kept if block in by_block else floats[numbered[0] if numbered else ""]).append(
                key
            )
    shards = [
        Shard(title or "embeddings and the rest", kept=keys)
        for title, each in floats.items()
        for keys in _cut(placement, each)
    ]
    shards += by_block.values()
    for number, shard in enumerate(shards, 1):
        shard.file = f"model-{number:05}-of-{len(shards):05}.safetensors"
    return shards


def _cut(placement: Placement, keys: list[str]) -> Iterator[list[str]]:
    run, size = list[str](), 0
    for key in keys:
        if run and size + placement.source.outlines[key].nbytes > _LARGEST_FLOAT_SHARD:
            yield run
            run, size = [], 0
        run.append(key)
        size += placement.source.outlines[key].nbytes
    yield run


def stored_layers(
    placement: Placement, format: str, setting: Setting, layers: dict[str, list[MXFP4Tensor]]
) -> dict[str, Tensor]:
    """The tensors on disk for one block's layers, given on the CPU. The block must be loaded."""
    model, tensors = placement.model, dict[str, Tensor]()
    matrices: dict[str, Sequence[Tensor]] = {}
    banked = [name for name in layers if _is_banked(placement, name)]
    for name in banked:
        layer = counterpart(model.get_submodule(name), layers[name], setting.precision, setting.rounding)
        stored = placement.stored_name(name, _groups_of(placement, [name])[0].stored[0])
        for key, parts in stored_parts(format, expert_naming(format, model), stored, layer):  # type: ignore[arg-type]
            if len(parts) == 2:
                matrices[key] = [each.clone(memory_format=torch.contiguous_format) for each in parts]
            else:
                tensors[key] = parts[0].clone(memory_format=torch.contiguous_format)

    packed = {
        f"{name}.{leaf}": weight.to_packed()
        for name, weights in layers.items()
        for leaf, weight in zip(weight_names(model.get_submodule(name)), weights, strict=True)
    }
    for group in _groups_of(placement, [name for name in layers if name not in banked]):
        if placement.is_direct(group):
            matrices[group.stored[0]] = packed[group.targets[0]]
            continue
        joined = [_end_to_end(parts) for parts in zip(*map(packed.__getitem__, group.targets), strict=True)]
        for key, places in (placement.rows_of(group) or {}).items():
            matrices[key] = [part[places] for part in joined]

    names = [key.removesuffix(".weight") for key in matrices]
    for name, (codes, scales) in zip(names, matrices.values(), strict=True):
        tensors[f"{name}.{CODES_KEY[format]}"], tensors[f"{name}.weight_scale"] = codes, scales
    return tensors | rotation_tensors(format, names if setting.rotation else ())


def _end_to_end(parts: Sequence[Tensor]) -> Tensor:
    return parts[0].flatten(0, -2) if len(parts) == 1 else torch.cat([each.flatten(0, -2) for each in parts])
