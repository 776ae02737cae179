"""CSV files with a line for each shape, as aiter, fp4gemm or a spreadsheet writes them."""

import contextlib
import csv
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from fp4gemm.routing.table.format import clipped

Parsed = TypeVar("Parsed")
_COMMENT = r"#(?![A-Z]{1,5}[/!?])"  # but not a spreadsheet's #N/A or #REF!
# aiter's names for the sizes of a MoE layer.
_CSV_ALIASES = {"token": "m", "inter_dim": "n", "model_dim": "k", "expert": "experts", "topk": "top_k"}


def read_csv(path: Path, parse: Callable[[int, list[str], list[str]], Parsed], columns: str) -> list[Parsed]:
    """`parse` gets each line's number, the header's names in lower case, and the line's cells.

    Its ValueErrors are given the file and line. `columns` is what to ask for if there is no header.
    """
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = file.readlines()
    except UnicodeDecodeError:
        raise ValueError(f"{path}: this is not UTF-8 text; save it as 'CSV UTF-8'") from None
    starts = [(start, delimiter) for delimiter in ",;\t" for start in _header_line(lines, delimiter)]
    if not starts:
        raise ValueError(f"{path}: no header names the columns {columns}")
    start, delimiter = min(starts)
    # Strict, or a stray quote would swallow the shapes below it.
    records = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    header: list[str] = []
    number, parsed = start + 1, []
    try:
        for record in records:
            cells = [cell.strip() for cell in record]
            if names := _column_names(cells):
                header = names
            elif any(cells) and not re.match(_COMMENT, cells[0]):
                if any(cells[len(header) :]):
                    raise ValueError(f"this line has {len(cells)} values, and the header names {len(header)}")
                parsed.append(parse(number, header, cells))
            number = start + records.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{path}:{number}: a quoted value does not end where its cell does ({error})"
        ) from None
    except ValueError as error:
        raise ValueError(f"{path}:{number}: {clipped(error)}") from None
    if not parsed:
        raise ValueError(f"{path}: there are no shapes under the header")
    return parsed


def _header_line(lines: list[str], delimiter: str) -> Iterator[int]:
    """The index of the header's first line, if one with this delimiter comes before any shape."""
    records, start = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 0
    with contextlib.suppress(csv.Error):
        for cells in records:
            if _column_names(cells):
                yield start
                return
            if len(cells) > 1 and all(cell.strip().isdigit() for cell in cells):
                return
            start = records.line_num


def _column_names(cells: list[str]) -> list[str] | None:
    """The cells as the names of columns, if they are a header."""
    words = (re.sub(r"[\s-]+", "_", cell.strip().lower()) for cell in cells)
    names = [_CSV_ALIASES.get(word, word) for word in words]
    return names if {"m", "n", "k"} <= {*names} else None


def whole_number(header: list[str], values: dict[str, str], name: str) -> int:
    if header.count(name) > 1:
        raise ValueError(f"the header has two columns for {name.upper()}")
    # As a spreadsheet may write it. 2.000 is refused, since some write two thousand so.
    text = values.get(name, "")
    if not re.fullmatch(r"[0-9]{1,15}(\.00?|(\.[0-9]+)?[eE]\+?0?[0-9])?", text) or float(text) % 1:
        raise ValueError(f"{name.upper()} is {text!r}; it must be a whole number, with no separators")
    return int(float(text))
