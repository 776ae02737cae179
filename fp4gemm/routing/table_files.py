"""Finds and reads the shipped table and the user's overlay."""

import functools
import os
from pathlib import Path

import yaml

from fp4gemm.routing.table import Row

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the table inside the package, a checkout beside it.
SHIPPED_TABLE = (_PACKAGE if (_PACKAGE / "routes.yaml").exists() else _PACKAGE.parent) / "routes.yaml"


def overlay_path() -> str | None:
    return os.environ.get("FP4GEMM_ROUTES") or None


@functools.cache
def active_rows(overlay: str | None) -> tuple[Row, ...]:
    """The overlay's rows, which win, then the shipped ones."""
    return (*(read_rows(Path(overlay)) if overlay else ()), *read_rows(SHIPPED_TABLE))


def read_rows(path: Path) -> list[Row]:
    rows = []
    for arch, ops in yaml.safe_load(path.read_bytes()).items():
        for op, entries in ops.items() if arch != "version" else ():
            for entry in entries:
                sizes = {name: entry[name] for name in ("m", "n", "k", "experts", "top_k") if name in entry}
                ranges = {name: (s, s) if isinstance(s, int) else (s[0], s[1]) for name, s in sizes.items()}
                rest = {
                    key: entry[key] for key in ("config", "precision", "layout", "source") if key in entry
                }
                rows.append(Row(arch, op, ranges, entry["route"], origin=str(path), **rest))
    return rows
