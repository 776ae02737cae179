"""Puts a row into a table's text, and leaves every other byte as its author wrote it."""

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import yaml

from fp4gemm.files import write_atomically
from fp4gemm.format.tensor import prepared_layout
from fp4gemm.routing.table.checks import row_problems
from fp4gemm.routing.table.files import LARGEST_TABLE, parse_rows, read_table_bytes
from fp4gemm.routing.table.format import BOM, VERSIONS, TableError, TableReader, compose_table
from fp4gemm.routing.table.ranges import shared_sizes, sizes_outside
from fp4gemm.routing.table.row import Row
from fp4gemm.routing.table.writing import LONGEST_LINE, Machine, machine_lines, new_machines, row_lines

NEW_TABLE = b"version: 1\n"
# Replace the text from one index to another.
Splice = tuple[int, int, str]
# An item's lines, given the width that there is for them.
Item = Callable[[int], list[str]]
_REST_OF_LINE = re.compile(r"[^\r\n]*")
_COMMA = re.compile(r"(\s*,)?")


def save_row(path: Path, row: Row) -> None:
    """Adds the row to a table file, made if need be. Older rows keep whatever it does not cover."""
    content = read_table_bytes(path) if path.exists() else NEW_TABLE
    write_atomically(path, with_row(content, str(path), row))


def with_row(content: bytes, name: str, row: Row) -> bytes:
    root, text, encoding = compose_table(content, name)
    table = TableReader(root, name)
    if table.faults:
        raise TableError(table.faults)
    kept = [other for other, _ in table.rows if not shared_sizes(other, row)]
    displaced = [(node, _remainders(other, row)) for other, node in table.rows if shared_sizes(other, row)]
    added = [row, *(piece for _, pieces in displaced for piece in pieces)]
    unnamed = new_machines(added, table.machines)
    machines = table.machines | unnamed

    def item(row: Row) -> Item:
        return functools.partial(row_lines, row, machines)

    splices = list(_naming(text, root, unnamed))
    for place, (node, pieces) in enumerate(displaced):
        rows = sorted([*pieces, row] if place == 0 else pieces, key=lambda piece: piece.sizes["m"])
        splices.append(_replacement(text, node, list(map(item, rows))))
    if not displaced:
        kin = [node for other, node in table.rows if _comes_before(other, row)]
        splices.append(
            _insertion(text, root, [row.arch, row.op], [item(row)], "[]", kin[-1] if kin else None)
        )
    bom = BOM if content.startswith(BOM.encode(encoding)) else ""
    edited = (bom + _spliced(text, splices)).encode(encoding)

    if len(edited) > LARGEST_TABLE:
        raise ValueError(
            f"{name} is unchanged: with this row it would pass a table's {LARGEST_TABLE:,} bytes"
        )
    try:
        intact = _essence(parse_rows(edited, name, check=False)) == _essence(kept + added)
    except TableError:
        intact = False
    if not intact:
        by_hand = "".join(row_lines(replace(row, measurement={}), {}, LARGEST_TABLE))
        raise ValueError(
            f"{name} is unchanged: its YAML (an anchor, perhaps) does not let this row be added safely. "
            f"Add it by hand under {row.arch}, {row.op}: {by_hand}"
        )
    return edited


def _spliced(text: str, splices: list[Splice]) -> str:
    newline = "\r\n" if "\r\n" in text else "\n"
    parts, done = [], 0
    for start, end, new in sorted(splices, key=lambda splice: splice[0]):
        parts += [text[done:start], new.replace("\n", newline)]
        done = end
    return "".join([*parts, text[done:]])


def _essence(rows: list[Row]) -> list[str]:
    return sorted(
        repr(replace(row, origin="", measurement=dict(sorted(row.measurement.items())))) for row in rows
    )


def _remainders(old: Row, new: Row) -> list[Row]:
    """Rows that cover what `old` did, less what `new` does."""
    pieces = [replace(old, sizes=sizes) for sizes in sizes_outside(old.sizes, new.sizes)]
    if not old.layout and new.layout not in (None, prepared := prepared_layout(old.arch)):
        pieces.append(replace(old, sizes=shared_sizes(old, new) or old.sizes, layout=prepared))
    return [piece for piece in pieces if row_problems(piece)]


def _naming(text: str, root: yaml.Node, machines: dict[str, Machine]) -> Iterator[Splice]:
    """Lists the machines under the version, which becomes one that has them."""
    if machines:
        values = {key.value: value for key, value in root.value}
        version = values["version"]
        yield version.start_mark.index, version.end_mark.index, str(VERSIONS[-1])
        items: list[Item] = [functools.partial(machine_lines, *entry) for entry in machines.items()]
        yield _insertion(text, root, ["machines"], items, "{}", None if "machines" in values else version)


def _replacement(text: str, node: yaml.Node, items: list[Item]) -> Splice:
    start, end = node.start_mark.index, _end_of(node)
    dash = start
    while dash and text[dash - 1].isspace():
        dash -= 1
    if text[dash - 1] != "-":  # an item of a [...] list
        comma = 0 if items else len(_COMMA.match(text, end)[0])  # type: ignore[index]
        return start, end + comma, _flow_items(node.start_mark.column, items, node.start_mark.column)
    line_start = dash - 1
    while line_start and text[line_start - 1] in " \t":
        line_start -= 1
    indent = text[line_start : dash - 1]
    lines = [f"{indent}{comment}" for comment in _comments_in(text, node)]
    # The comment that ended the row's line still does.
    return line_start, end, "\n".join(lines + _block_items(indent, items, "- "))


def _insertion(
    text: str, root: yaml.Node, path: list[str], items: list[Item], brackets: str, after: yaml.Node | None
) -> Splice:
    """Adds items to the list or mapping at `path`, last or `after` a node, with any keys that are missing."""
    key, node, missing, inside_flow = None, root, path, False
    while missing and isinstance(node, yaml.MappingNode):
        if not (entry := next((pair for pair in node.value if pair[0].value == missing[0]), None)):
            break
        inside_flow |= bool(node.flow_style)
        (key, node), missing = entry, missing[1:]

    if getattr(node, "flow_style", False) and (node.value or inside_flow):
        last = max(_children(node), key=_end_of, default=None)
        end = _end_of(last) if last else node.start_mark.index + 1
        openers, closers = "{" * (len(missing) - 1) + brackets[0], brackets[1] + "}" * (len(missing) - 1)
        lead = ", " * bool(node.value) + "".join(f"{a}: {b}" for a, b in zip(missing, openers, strict=False))
        column = end - text.rfind("\n", 0, end) + len(lead)
        return end, end, lead + _flow_items(column, items, node.start_mark.column) + closers * bool(missing)
    if isinstance(node, yaml.ScalarNode) or not node.value:  # nothing, null, [] or {}
        assert key is not None
        start, column = key.end_mark.index, key.start_mark.column + 2
        end = _end_of_line(text, node.end_mark.index)
        kept = ":" + text[node.end_mark.index : end]
    else:
        start = end = _end_of_line(text, _end_of(after or node))
        column, kept = node.start_mark.column, ""
    keys = [f"{' ' * (column + 2 * depth)}{name}:" for depth, name in enumerate(missing)]
    lines = _block_items(" " * (column + 2 * len(missing)), items, "- " if brackets == "[]" else "")
    return start, end, "\n".join([kept, *keys, *lines])


def _block_items(indent: str, items: list[Item], dash: str) -> list[str]:
    width = LONGEST_LINE - len(indent + dash)
    return [indent + dash + f"\n{indent}{' ' * len(dash)}".join(item(width)) for item in items]


def _flow_items(column: int, items: list[Item], depth: int) -> str:
    """On the line so far if they fit there, with room for closing brackets. Else on lines of their own."""
    width = LONGEST_LINE - len("]}},")
    inline = ", ".join("".join(item(LARGEST_TABLE)) for item in items)
    if not items or column + len(inline) <= width:
        return inline
    indent = " " * min(depth + 2, 24)
    return ",".join(f"\n{indent}" + f"\n{indent}".join(item(width - len(indent))) for item in items)


def _comes_before(other: Row, row: Row) -> bool:
    same_weight = other.section == row.section and other.sizes | {"m": row.sizes["m"]} == row.sizes
    return same_weight and other.sizes["m"] < row.sizes["m"]


def _end_of(node: yaml.Node) -> int:
    """Where a node's text ends. A block's own end mark lies past the comments that follow it."""
    if isinstance(node, yaml.ScalarNode) or node.flow_style:  # type: ignore[attr-defined]
        return node.end_mark.index
    return max(map(_end_of, _children(node)))


def _children(node: yaml.Node) -> list[yaml.Node]:
    return (
        [part for pair in node.value for part in pair] if isinstance(node, yaml.MappingNode) else node.value
    )


def _end_of_line(text: str, index: int) -> int:
    return _REST_OF_LINE.match(text, index).end()  # type: ignore[union-attr]


def _comments_in(text: str, node: yaml.Node) -> list[str]:
    quoted_or_comment = r"""(?<![^\s,\[{])(?:"(?:\\.|[^"\\])*"|'[^']*'|(#[^\r\n]*))"""
    return [
        found for found in re.findall(quoted_or_comment, text[node.start_mark.index : _end_of(node)]) if found
    ]
