"""Which stored tensors make each of a model's, so that the result can keep the source's names."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping

from fp4gemm.format.tensor import describe
from fp4gemm.integrations.transformers.checkpoints.names import routes_into, run_converter
from fp4gemm.integrations.transformers.converting.source import Source
from fp4gemm.nn.float_layers import k_last


class Group(NamedTuple):
    """Usually one of each. transformers' converters stack experts, and split or join projections."""

    stored: tuple[str, ...]
    targets: tuple[str, ...]


class Placement:
    def __init__(self, model: Any, source: Source, supplied: Collection[str] = ()) -> None:
        """Checks that the source has all of the model's tensors, but for those that are `supplied`."""
        self.model, self.source = model, source
        own = model.state_dict(keep_vars=True)
        self._shapes = {key: each.shape for key, each in own.items()}
        self._dtypes = {key: each.dtype for key, each in own.items()}
        self.conversions = get_model_conversion_mapping(model)
        self.routes = routes_into(own, model.base_model_prefix, self.conversions, source.outlines)
        by_target = defaultdict(list)
        for key, route in self.routes.items():
            by_target[route.target].append(key)
        # Tensors that the model's class has no place for, such as an MTP layer's.
        self.unused = by_target.pop(None, [])
        self.groups: dict[str, Group] = {}
        for target, keys in by_target.items():
            group = self._checked_group(str(target), keys)
            self.groups |= dict.fromkeys(group.targets, group)
        # For each tied tensor that is not stored, its twin that is.
        self.twins = _stored_twins(model, own, self.groups)
        missing = sorted(own.keys() - self.groups.keys() - self.twins.keys() - set(supplied))
        optional = model._keys_to_ignore_on_load_missing or ()
        if needed := [key for key in missing if not any(re.search(each, key) for each in optional)]:
            others = f", and {len(needed) - 1} more" if needed[1:] else ""
            raise ValueError(f"the tensor {needed[0]} is missing{others}")
        self.missing = missing

    def _checked_group(self, target: str, keys: list[str]) -> Group:
        outlines = {key: self.source.outlines[key] for key in keys}
        if self.routes[keys[0]].converter is None:
            if keys[1:]:
                raise ValueError(f"both {keys[0]} and {keys[1]} would be the model's {target}")
            made = {target: outlines[keys[0]]}
        else:
            try:
                made = self._converted(outlines)
            except RuntimeError as error:
                raise ValueError(f"{keys[0]} and its fellows do not make {target}: {error}") from None
        made = {key: each for key, each in made.items() if key in self._shapes}
        for key, each in made.items():
            where = f"{keys[0]}, with its fellows," if keys[1:] else keys[0]
            if each.shape != self._shapes[key]:
                needed = list(self._shapes[key])
                raise ValueError(f"{where} has shape {list(each.shape)}; this model needs {needed}")
            if self._dtypes[key].is_floating_point and each.dim() > 1 and not each.is_floating_point():
                raise ValueError(f"{where} is {describe(each)}; this model needs floats")
        return Group(tuple(keys), tuple(made))

    def _converted(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return run_converter(self.model.config, self._shapes, tensors, self.routes)

    def is_direct(self, group: Group) -> bool:
        return self.routes[group.stored[0]].converter is None

    def rows_of(self, group: Group) -> dict[str, Tensor] | None:
        """Where each stored matrix's rows lie among its targets' rows, if the converter only moves rows.

        Targets count as [..., N, K], end to end. The converter is run on the rows' numbers.
        """
        outlines = [self.source.outlines[key] for key in group.stored]
        if any(each.dim() != 2 for each in outlines):
            return None
        sizes = [len(each) for each in outlines]
        numbers = torch.arange(sum(sizes))
        try:
            made = self._converted(dict(zip(group.stored, numbers[:, None].split(sizes), strict=True)))
        except RuntimeError:
            return None
        for key in group.targets:
            outline = self._k_last(key, torch.empty(self._shapes[key], device="meta"))
            if self._k_last(key, made[key]).shape != (*outline.shape[:-1], 1):
                return None
        found, places = torch.cat([self._k_last(key, made[key]).flatten() for key in group.targets]).sort()
        if found.dtype != numbers.dtype or not torch.equal(found, numbers):
            return None
        return dict(zip(group.stored, places.split(sizes), strict=True))

    def _k_last(self, key: str, tensor: Tensor) -> Tensor:
        return (
            k_last(self.model.get_submodule(key.rpartition(".")[0]), tensor) if tensor.dim() > 1 else tensor
        )

    def read(self, keys: Iterable[str], device: torch.device) -> Iterator[tuple[str, Tensor]]:
        """These tensors of the model's, in its dtypes."""
        wanted = dict.fromkeys(keys)
        groups = list(dict.fromkeys(self.groups[key] for key in wanted))
        stored = self.source.read((key for group in groups for key in group.stored), device)
        for group in groups:
            tensors = (next(stored) for _ in group.stored)
            target = group.targets[0]
            if self.is_direct(group):
                made = {target: next(tensors)[1]}
            elif len(self._shapes[target]) == 3 and not group.targets[1:] and (rows := self.rows_of(group)):
                made = {target: self._bank(target, tensors, rows, device)}
            else:
                made = self._converted(dict(tensors))
            for key in made.keys() & wanted:
                yield key, made.pop(key).to(self._dtypes[key]).contiguous()

    def _bank(
        self,
        key: str,
        matrices: Iterable[tuple[str, Tensor]],
        rows: Mapping[str, Tensor],
        device: torch.device,
    ) -> Tensor:
        """The converter would hold three copies of the experts, which are nearly all of a block."""
        bank = torch.empty(self._shapes[key], dtype=self._dtypes[key], device=device)
        view = self._k_last(key, bank)
        for stored, matrix in matrices:
            places = rows[stored].to(device)
            view[places // view.shape[1], places % view.shape[1]] = matrix.to(bank.dtype)
        return bank

    def stored_name(self, experts: str, bank: str) -> str:
        """What the source calls these experts, given the key of a tensor that holds them all."""
        parent = bank.removesuffix(".weight").rpartition(".")[0]
        for name in (parent, f"{parent}.experts"):
            key, own = f"{name}.0.any.weight", {f"{experts}.0.any.weight": True}
            if routes_into(own, self.model.base_model_prefix, self.conversions, [key])[key].target:
                return name
        return experts


def _stored_twins(model: Any, own: Mapping[str, nn.Parameter], stored: Collection[str]) -> dict[str, str]:
    tied = getattr(model, "all_tied_weights_keys", {})
    sets = defaultdict(list)
    for key, tensor in own.items():
        sets[id(own.get(tied.get(key, key), tensor))].append(key)
    twins: dict[str, str] = {}
    for keys in sets.values():
        if present := [key for key in keys if key in stored]:
            twins |= {key: present[0] for key in keys if key not in stored}
    return twins
