"""Rows and machines as the text of a table, in lines short enough to edit."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from fp4gemm.routing.table.format import MACHINE_KEYS, flow_text
from fp4gemm.routing.table.row import Row

LONGEST_LINE = 130
Machine = dict[str, Any]


def machine_of(row: Row) -> Machine:
    return {key: row.measurement[key] for key in MACHINE_KEYS if key in row.measurement}


def new_machines(rows: Sequence[Row], known: Mapping[str, Machine]) -> dict[str, Machine]:
    """The rows' machines that have no name yet, each named for its GPU: h100, h100-2 and so on."""
    named = dict(known)
    for machine in filter(None, map(machine_of, rows)):
        if machine not in named.values():
            word = re.search(r"[a-z]{1,8}[0-9]{1,8}[a-z]?", machine.get("gpu", "").lower())
            stem = word[0] if word else "gpu"
            names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
            named[next(name for name in names if name not in named)] = machine
    return {name: machine for name, machine in named.items() if name not in known}


def machine_lines(name: str, machine: Machine, width: int) -> list[str]:
    return _wrapped(f"{name}: {{", _pairs(machine), "}", width)


def row_lines(row: Row, machines: Mapping[str, Machine], width: int) -> list[str]:
    """One line if the row fits on it. Otherwise its config comes last, on lines of its own."""
    match: dict[str, Any] = {
        name: low if low == high else [low, high] for name, (low, high) in row.sizes.items()
    }
    optional = {"precision": row.precision != "a4w4" and row.precision, "layout": row.layout}
    head = _pairs(match | {name: value for name, value in optional.items() if value} | {"route": row.route})
    evidence: dict[str, Any] = {"source": row.source}
    if "us" in row.measurement:
        evidence["us"] = row.measurement["us"]
    if machine := machine_of(row):
        evidence["machine"] = next(name for name, known in machines.items() if known == machine)
    source = ", ".join(_pairs(evidence))

    one_line = ", ".join([*head, *_pairs({"config": dict(row.config)} if row.config else {}), source])
    if len(one_line) + 2 <= width:
        return [f"{{{one_line}}}"]
    if not row.config:
        return _wrapped("{", [*head, source], "}", width)
    return _wrapped("{", [*head, source], ",", width) + _wrapped(
        " config: {", _pairs(row.config), "}}", width
    )


def _pairs(fields: Mapping[str, Any]) -> list[str]:
    return [flow_text({name: value})[1:-1] for name, value in fields.items()]


def _wrapped(opening: str, items: list[str], closing: str, width: int) -> list[str]:
    first, *rest = [f"{item}," for item in items[:-1]] + [items[-1] + closing]
    lines = [opening + first]
    for item in rest:
        if len(lines[-1]) + 1 + len(item) <= width:
            lines[-1] += f" {item}"
        else:
            lines.append(" " * len(opening) + item)
    return lines
