"""Finds and reads the shipped table and the user's overlay."""

import functools
import os
from pathlib import Path

from fp4gemm.routing.table.checks import row_faults
from fp4gemm.routing.table.format import TableError, TableReader, compose_table
from fp4gemm.routing.table.row import Row

_PACKAGE = Path(__file__).resolve().parents[2]
# A wheel holds the table inside the package, a checkout beside it.
SHIPPED_TABLE = (_PACKAGE if (_PACKAGE / "routes.yaml").exists() else _PACKAGE.parent) / "routes.yaml"
LARGEST_TABLE = 1 << 20


def overlay_path() -> str | None:
    return os.environ.get("FP4GEMM_ROUTES") or None


def table_paths() -> list[Path]:
    return [SHIPPED_TABLE, Path(overlay)] if (overlay := overlay_path()) else [SHIPPED_TABLE]


@functools.cache
def active_rows(overlay: str | None) -> tuple[Row, ...]:
    """The overlay's rows, which win, then the shipped ones."""
    try:
        own = read_rows(Path(overlay)) if overlay else []
    except OSError as error:
        raise ValueError(f"FP4GEMM_ROUTES names {overlay}, which cannot be read: {error.strerror}") from None
    return (*own, *shipped_rows())


def shipped_rows() -> list[Row]:
    """Every process pays for this, so it leaves the rows' checks to `routes check`."""
    return read_rows(SHIPPED_TABLE, check=False)


def read_rows(path: Path, *, check: bool = True) -> list[Row]:
    """A file's rows, or a TableError that lists its faults. `check=False` asks only for the right format."""
    return parse_rows(read_table_bytes(path), str(path), check=check)


def parse_rows(content: bytes, name: str, *, check: bool = True) -> list[Row]:
    table = TableReader(compose_table(content, name)[0], name)
    rows = [row for row, _ in table.rows]
    if faults := table.faults + (row_faults(rows) if check else []):
        raise TableError(sorted(faults, key=lambda fault: int(fault[len(name) + 1 :].split(":")[0])))
    return rows


def read_table_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        content = file.read(LARGEST_TABLE + 1)
    if len(content) > LARGEST_TABLE:
        raise ValueError(f"{path}: a route table may hold at most {LARGEST_TABLE:,} bytes")
    return content
