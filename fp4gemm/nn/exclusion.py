"""What the patterns in `exclude` name."""

import difflib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from functools import cache
from itertools import product
from typing import Any

from torch import nn

from fp4gemm.format.tensor import describe
from fp4gemm.nn.fused_experts import EXPERT_NAMINGS, is_fused_experts

# Checkpoints name each expert, or each of its projections, where the model has one module for them all.
_SINGLE_EXPERT = re.compile(r"(.*experts)\.([^.]+)(?:\.([^.]+))?")


def matches(name: str, pattern: str) -> bool:
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def excluded_modules(modules: dict[str, nn.Module], patterns: Iterable[str]) -> dict[str, str]:
    """For the name of each module that is excluded, the first pattern that does it."""
    matching = cache(lambda pattern: [name for name in modules if name and matches(name, pattern)])
    in_memory = _renamer(modules[""])
    excluded: dict[str, str] = {}
    singles: dict[str, dict[tuple[int, str], str]] = defaultdict(dict)
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"exclude holds {describe(pattern)}; each pattern must be a string")
        for spelling in in_memory(pattern):
            found = False
            if single := _SINGLE_EXPERT.fullmatch(spelling):
                for bank in matching(single[1]):
                    for part in _parts_of(modules[bank], single[2], single[3] or "*"):
                        singles[bank][part], found = pattern, True
            # A long list of single experts would otherwise be tried on every module.
            if not (found and single and single[2].isdecimal()):
                for name in matching(spelling):
                    excluded.setdefault(name, pattern)
                    found = True
            if found:
                break
        else:
            close = difflib.get_close_matches(pattern, {*modules, *(n.split(".")[-1] for n in modules)}, 1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise ValueError(f"the exclude pattern {pattern!r} matches no module of this model{hint}")

    for bank, parts in singles.items():
        pattern, left = next(iter(parts.values())), _parts_of(modules[bank], "*", "*") - parts.keys()
        if left and bank not in excluded:
            raise ValueError(
                f"exclude names part of {bank}, as {pattern!r} does, but not "
                f"{'.'.join(map(str, min(left)))}; its experts run in one kernel, so exclude them all or none"
            )
        excluded.setdefault(bank, pattern)
    return excluded


def _parts_of(module: Any, expert: str, projection: str) -> set[tuple[int, str]]:
    """The experts and projections of a fused module that these two patterns name."""
    if not is_fused_experts(module):
        return set()
    count, gated = len(module.down_proj), getattr(module, "has_gate", True)
    numbers = (
        [int(expert)] if expert.isdecimal() else [e for e in range(count) if fnmatchcase(str(e), expert)]
    )
    usual = EXPERT_NAMINGS[0]
    roles = {usual[i] for names in EXPERT_NAMINGS for i in range(3) if fnmatchcase(names[i], projection)}
    if projection == "gate_up_proj":
        roles = set(usual[:2])
    return set(product((e for e in numbers if e < count), roles if gated else roles - {usual[0]}))


def _renamer(model: nn.Module) -> Callable[[str], Iterable[str]]:
    """Gives a pattern, and then what the model calls a module that has that name on disk."""

    @cache
    def renamings() -> Any:
        from transformers.conversion_mapping import get_model_conversion_mapping

        return [each for each in get_model_conversion_mapping(model) if not hasattr(each, "operations")]

    def spellings(pattern: str) -> Iterable[str]:
        yield pattern
        if hasattr(model, "base_model_prefix"):
            key = f".{pattern}.weight" if pattern.count(".") < 2 else f"{pattern}.weight"
            for renaming in renamings():
                key = renaming.rename_source_key(key)[0]
            yield key.removesuffix(".weight").lstrip(".")

    return spellings
