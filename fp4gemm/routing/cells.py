"""A call's options as cells of a CSV line: all that the choice of a row depends on besides the sizes."""

from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from typing import Any

import torch

from fp4gemm.activation import ACTIVATIONS
from fp4gemm.format.layouts import LAYOUTS
from fp4gemm.format.rotation import ROTATIONS
from fp4gemm.format.rounding import Rounding
from fp4gemm.precision import PRECISIONS
from fp4gemm.problem import ACTIVATION_DTYPES, LinearProblem, MoeProblem, Problem
from fp4gemm.routing.table.format import unknown_name

OPTION_NAMES = tuple(
    {
        each.name: 0
        for kind in (LinearProblem, MoeProblem)
        for each in fields(kind)
        if each.default is not MISSING and each.name not in ("batch_invariant", "sparsity", "padded")
    }
)
_FLOATS, _IDS = (*ACTIVATION_DTYPES, torch.float32), (torch.int32, torch.int64)
_VALUES: dict[str, Any] = {
    "precision": PRECISIONS,
    "dtype": ACTIVATION_DTYPES,
    "layout": LAYOUTS,
    "rotation": ROTATIONS,
    **dict.fromkeys(("bias", "gate_up_bias", "down_bias", "topk_weights"), _FLOATS),
    **dict.fromkeys(("topk_ids", "expert_map"), _IDS),
}
_RECORDS: dict[str, tuple[type, ...]] = {"rounding": (Rounding,), "activation": ACTIVATIONS}


def option_cells(problem: Problem) -> dict[str, str]:
    """Those that differ from their defaults, in cells such as `bfloat16` and `Rounding ties=away`."""
    return {name: _text(value) for name, value in _unusual(problem).items() if name in OPTION_NAMES}


def read_options(kind: type[Problem], cells: Mapping[str, str]) -> dict[str, Any]:
    """The inverse, from a line's cells by their columns' names. An empty cell leaves the default."""
    names = (each.name for each in fields(kind) if each.name in OPTION_NAMES and cells.get(each.name))
    return {name: _value(name, cells[name]) for name in names}


def _unusual(record: Any) -> dict[str, Any]:
    return {
        each.name: value for each in fields(record) if (value := getattr(record, each.name)) != each.default
    }


def _text(value: Any) -> str:
    if is_dataclass(value):
        return " ".join([type(value).__name__, *(f"{name}={each}" for name, each in _unusual(value).items())])
    return str(value).removeprefix("torch.")


def _value(name: str, text: str) -> Any:
    if name not in _RECORDS:
        known = {_text(value).lower(): value for value in _VALUES.get(name, (False, True))}
        if (word := text.lower().removeprefix("torch.")) not in known:
            raise ValueError(unknown_name(name, text, known))
        return known[word]
    kinds, (kind, *settings) = {kind.__name__: kind for kind in _RECORDS[name]}, text.split()
    if kind not in kinds:
        raise ValueError(unknown_name(name, kind, kinds))
    pairs = (setting.partition("=") for setting in settings)
    try:
        return kinds[kind](**{key: _number_or_word(each) for key, _, each in pairs})
    except TypeError as error:
        raise ValueError(f"{name} is {text!r}: {error}") from None


def _number_or_word(text: str) -> float | str | None:
    return None if text == "None" else text if text.isalpha() else float(text)
