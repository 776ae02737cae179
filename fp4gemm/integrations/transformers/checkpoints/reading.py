"""Finds the parameters of a model that transformers cannot read from a checkpoint, and how to make each.

They are the MXFP4 weights, and the few that must first become plain floats: FP8 ones and rotated ones.
Everything is checked here, but no weight is read until it is asked for.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp4gemm.format.rotation import rotate_blocks
from fp4gemm.format.rounding import BLOCK
from fp4gemm.format.tensor import describe
from fp4gemm.integrations.transformers.checkpoints.names import routes_into, run_converter
from fp4gemm.integrations.transformers.checkpoints.rotations import MATRIX_KEY, hadamard_matrix
from fp4gemm.integrations.transformers.checkpoints.schemes import Activations, Scheme, Setting
from fp4gemm.integrations.transformers.checkpoints.stored_layers import (
    FUSED,
    UNGATED,
    StoredMatrix,
    Unused,
    find_matrices,
    matrix_named,
)
from fp4gemm.nn.float_layers import k_last, weight_names
from fp4gemm.nn.fused_experts import EXPERT_NAMINGS, bank_names, interleave, is_fused_experts, is_interleaved
from fp4gemm.nn.selection import why_no_counterpart

# Calibration for activations or the KV cache. Our precisions find their scales as they run.
_ACTIVATION_SCALES = tuple(
    f".{what}{joint}{kind}"
    for what in ("input", "output", "q", "k", "v", "prob_output")
    for joint in ("_", "_quantizer.")
    for kind in ("scale", "zero_point")
)
Parts = tuple[Tensor, ...]  # codes and scales, or one tensor of floats


class Settings(NamedTuple):
    activations: Activations
    rotation: int | None


@dataclass
class Supply:
    read: Callable[[], Parts]
    settings: Settings | None = None  # None for floats


class Reader:
    """`supplies` has the model's keys, and `taken` the checkpoint's keys that transformers must pass over."""

    def __init__(
        self, model: Any, conversions: list[Any], scheme: Scheme, tensors: dict[str, Tensor]
    ) -> None:
        self.model, self.scheme, self.tensors = model, scheme, tensors
        self.shapes = {key: each.shape for key, each in model.state_dict().items()}
        self.matrices = find_matrices(scheme.format, tensors)
        self.routes = routes_into(
            self.shapes, model.base_model_prefix, conversions, tensors.keys() | self.matrices.keys()
        )
        self.supplies: dict[str, Supply] = {}
        self.taken = self._needless_keys()
        self.expanded: list[str] = []

        self._on_disk = {route.renamed: key for key, route in self.routes.items()}
        self._left = {key for key in self.routes if key in self.matrices or self._is_rotated_float(key)}
        for name, module in model.named_modules():
            if is_fused_experts(module):
                self._take_experts(name, module)
        groups = defaultdict(list)
        for key, route in self.routes.items():
            if route.target and key not in self.taken and (key in self.tensors or key in self._left):
                groups[route.target].append(key)
        for target, keys in groups.items():
            if self._left.intersection(keys):
                self._take_group(target, keys)

    def layers(self) -> Iterator[tuple[str, Settings]]:
        """Each MXFP4 layer, checked to be one that we can run."""
        for name in dict.fromkeys(
            key.rpartition(".")[0] for key, each in self.supplies.items() if each.settings
        ):
            module = self.model.get_submodule(name)
            if reason := why_no_counterpart(module):
                raise ValueError(f"{name} is quantised, but cannot run in MXFP4: {reason}")
            supplies = [self.supplies.get(f"{name}.{each}") for each in weight_names(module)]
            settings = _agreed(name, [each.settings if each else None for each in supplies])
            assert settings is not None
            yield name, settings

    def take_unused(self) -> Unused:
        """The tensors of modules that the model lacks. A stray one in a module that it has is a fault."""
        unused, modules = Unused({}, {}), dict(self.model.named_modules(remove_duplicate=False))
        layers = {key.rpartition(".")[0] for key in self.supplies}

        def is_unused(key: str) -> bool:
            route = self.routes[key]
            owners = [route.renamed[: dot.start()] for dot in re.finditer(r"\.", route.renamed)] or [""]
            return not (route.target or key in self.taken or owners[-1] in modules or layers & set(owners))

        for key in filter(is_unused, [key for key in self.matrices if key.endswith(".weight")]):
            supply = self._supply(key, None)
            if supply.settings is None:
                unused.floats[key] = supply.read()[0].bfloat16()
            else:
                (precision, rounding), rotation = supply.settings
                codes, scales = supply.read()
                unused.matrices[self.matrices[key].name] = (
                    Setting(precision, rotation, rounding),
                    codes,
                    scales,
                )
        unused.floats.update({key: self.tensors[key] for key in filter(is_unused, self.tensors)})
        self.taken |= unused.floats.keys()
        return unused

    def _needless_keys(self) -> set[str]:
        strangers = [key for key in self.tensors if self.routes[key].target is None]
        rotations = [key for key in strangers if MATRIX_KEY.search(key)]
        for key in rotations:
            if not self.scheme.rotation_of(
                [MATRIX_KEY.sub("", each) for each in (key, self.routes[key].renamed)]
            ):
                raise ValueError(f"it has a rotation, {key}, that its quantization_config does not describe")
            if not torch.equal(self.tensors[key].float(), hadamard_matrix()):
                raise ValueError(
                    f"{key} is not Sylvester's Hadamard matrix of size {BLOCK}, our one rotation"
                )
        return {*rotations, *(key for key in strangers if key.endswith(_ACTIVATION_SCALES))}

    def _names(self, key: str) -> list[str]:
        route = self.routes[key]
        return [each.rpartition(".")[0] for each in (key, route.renamed, route.target or key)]

    def _is_rotated_float(self, key: str) -> bool:
        target = self.routes[key].target
        if not (target and key.endswith(".weight") and self.scheme.rotation_of(self._names(key))):
            return False
        module = self.model.get_submodule(target.rpartition(".")[0])
        return isinstance(module, nn.Linear) or is_fused_experts(module)

    def _supply(self, key: str, shape: Sequence[int] | None) -> Supply:
        """One stored matrix. `shape` is its [..., N, K], where that is known."""
        self._left.discard(key)
        matrix, rotation = self.matrices.get(key), self.scheme.rotation_of(self._names(key))
        self.taken |= {key} if matrix is None else {key, matrix.codes, matrix.scales}
        if matrix is not None and not matrix.is_fp8:
            parts = matrix.packed(self.tensors, shape)
            self._refuse_strays(matrix)
            return Supply(lambda: parts, Settings(self.scheme.activations_of(self._names(key)), rotation))
        if shape is not None and list(self.tensors[key].shape) != list(shape):
            raise ValueError(
                f"{key} has shape {list(self.tensors[key].shape)}; this model needs {list(shape)}"
            )
        if matrix is None:
            return Supply(lambda: (rotate_blocks(self.tensors[key].float(), rotation),))
        if matrix.scales not in self.tensors:
            raise ValueError(f"the tensor {matrix.scales} is missing")
        self.expanded.append(matrix.name)
        self._refuse_strays(matrix)
        block = self.scheme.fp8_block_of(self._names(key))
        return Supply(lambda: (rotate_blocks(matrix.expanded(self.tensors, block), rotation),))

    def _refuse_strays(self, matrix: StoredMatrix) -> None:
        for part in ("weight_global_scale", "weight_scale_2", "weight_zero_point", "weight_g_idx"):
            if (key := f"{matrix.name}.{part}") in self.tensors:
                raise ValueError(f"it has a tensor {key}, for which this model in MXFP4 has no place")

    def _take_group(self, target: str, keys: list[str]) -> None:
        """Keys that make one of the model's parameters or, through a converter, perhaps several."""
        if self.routes[keys[0]].converter is None:
            self.supplies[target] = self._supply(keys[0], self._shape_of(target, self._is_packed(keys[0])))
            return
        sources = {key: self._supply(key, None) for key in keys}
        settings = _agreed(target, [each.settings for each in sources.values()])

        def convert(parts: list[Parts]) -> dict[str, Parts]:
            tensors = (dict(zip(keys, each, strict=True)) for each in zip(*parts, strict=True))
            results = [run_converter(self.model.config, self.shapes, each, self.routes) for each in tensors]
            return {key: tuple(each[key] for each in results) for key in results[0]}

        stored = [each.read()[-1] if settings else self.tensors[key] for key, each in sources.items()]
        try:
            outlines = convert([(torch.empty(each.shape, device="meta"),) for each in stored])
        except RuntimeError as error:
            raise ValueError(f"{keys[0]} and its fellows do not make {target}: {error}") from None
        for key, (outline,) in outlines.items():
            *rows, k = self._shape_of(key, settings is not None)
            if list(outline.shape) != [*rows, k // BLOCK if settings else k]:
                raise ValueError(f"{keys[0]} and its fellows do not make {key}, of shape {[*rows, k]}")
            read = partial(lambda key: convert([each.read() for each in sources.values()])[key], key)
            self.supplies[key] = Supply(read, settings)

    def _is_packed(self, key: str) -> bool:
        return key in self.matrices and not self.matrices[key].is_fp8

    def _shape_of(self, key: str, packed: bool) -> Sequence[int]:
        name, _, leaf = key.rpartition(".")
        module = self.model.get_submodule(name)
        return k_last(module, getattr(module, leaf)).shape if packed else getattr(module, leaf).shape

    def _stored_key(self, key: str) -> str | None:
        prefix = f"{self.model.base_model_prefix}."
        spellings = (key, key.removeprefix(prefix), prefix + key)
        return next((self._on_disk[each] for each in spellings if each in self._on_disk), None)

    def _take_experts(self, name: str, module: Any) -> None:
        """Experts that are stored one by one, as most formats do whatever the float checkpoint did."""
        experts = range(len(module.down_proj))
        for naming in (FUSED, *EXPERT_NAMINGS) if getattr(module, "has_gate", True) else (UNGATED,):
            telling = naming[:1] if naming is FUSED else naming
            keys = (self._stored_key(f"{name}.{e}.{each}.weight") for e in experts for each in telling)
            if any(key is not None and self._is_packed(key) for key in keys):
                break
        else:
            return
        if reason := why_no_counterpart(module):
            raise ValueError(f"{name} is quantised, but cannot run in MXFP4: {reason}")
        for bank, projections in zip(bank_names(module), (naming[:-1], naming[-1:]), strict=True):
            _, n, k = self._shape_of(f"{name}.{bank}", True)
            names, n = [f"{name}.{e}.{each}" for e in experts for each in projections], n // len(projections)
            join = partial(_join, len(experts), is_interleaved(module) and len(projections) == 2)
            sources = [self._supply(self._packed_key(each), (n, k)) for each in names]
            settings = _agreed(name, [each.settings for each in sources])
            self.supplies[f"{name}.{bank}"] = Supply(
                partial(join, [each.read() for each in sources]), settings
            )
            if getattr(module, f"{bank}_bias", None) is not None:
                self.supplies[f"{name}.{bank}_bias"] = Supply(
                    partial(join, [self._bias(each, n) for each in names])
                )

    def _packed_key(self, name: str) -> str:
        key = self._stored_key(f"{name}.weight")
        if key is None or not self._is_packed(key):
            missing = matrix_named(self.scheme.format, (key or name).removesuffix(".weight"), {})
            raise ValueError(f"the tensor {missing.scales if key else missing.codes} is missing")
        return key

    def _bias(self, name: str, n: int) -> Parts:
        if (key := self._stored_key(f"{name}.bias")) is None:
            raise ValueError(f"the tensor {name}.bias is missing")
        if not (bias := self.tensors[key]).is_floating_point() or bias.shape != (n,):
            raise ValueError(f"{key} is {describe(bias)}; this model needs floats of shape {[n]}")
        self.taken.add(key)
        return (bias,)


def _agreed(name: str, settings: list[Settings | None]) -> Settings | None:
    first, *others = set(settings)
    if None in settings and others:
        raise ValueError(f"only part of {name} is stored in MXFP4")
    if len({each.rotation for each in settings if each}) > 1:
        raise ValueError(f"only part of {name} is rotated")
    if others:
        raise ValueError(f"the parts of {name} differ in precision; pass precision= to give them one")
    return first


def _join(experts: int, interleaved: bool, matrices: list[Parts]) -> Parts:
    banks = (torch.cat(parts).unflatten(0, (experts, -1)) for parts in zip(*matrices, strict=True))
    return tuple(map(interleave, banks) if interleaved else banks)
