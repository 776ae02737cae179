"""Puts a row into a table's text, and leaves every other byte as its author wrote it."""

import re
from dataclasses import replace
from pathlib import Path

import yaml

from fp4gemm.files import write_atomically
from fp4gemm.routing.table.checks import row_problems, shared_sizes, sizes_outside
from fp4gemm.routing.table.files import parse_rows, read_table_bytes
from fp4gemm.routing.table.format import VERSION, TableError, TableReader, compose_table, row_lines
from fp4gemm.routing.table.row import Row

NEW_TABLE = f"version: {VERSION}\n".encode()
# Replace the text from one index to another.
Splice = tuple[int, int, str]


def save_row(path: Path, row: Row) -> None:
    """Adds the row to a table file, made if need be. Older rows keep whatever it does not cover."""
    content = read_table_bytes(path) if path.exists() else NEW_TABLE
    write_atomically(path, with_row(content, str(path), row))


def with_row(content: bytes, name: str, row: Row) -> bytes:
    # libyaml's marks skip a byte order mark, so they do not index the text.
    root, text, encoding = compose_table(content, name, yaml.SafeLoader)
    table = TableReader(root, name)
    if table.faults:
        raise TableError(table.faults)
    old = table.rows
    displaced = [(other, node) for other, node in old if shared_sizes(other, row)]
    expected = [other for other, _ in old if not shared_sizes(other, row)]

    splices = [] if displaced else [_insertion(text, root, old, row)]
    added = [] if displaced else [row]
    for other, node in displaced:
        rows = [*_remainders(other, row), *([] if row in added else [row])]
        splices.append(_replacement(text, node, sorted(rows, key=lambda r: r.sizes["m"])))
        added += rows
    newline = "\r\n" if "\r\n" in text else "\n"
    for start, end, new in sorted(splices, reverse=True):
        text = text[:start] + new.replace("\n", newline) + text[end:]

    try:
        intact = _essence(parse_rows(text.encode(encoding), name, check=False)) == _essence(expected + added)
    except TableError:
        intact = False
    if not intact:
        raise ValueError(
            f"{name} is unchanged: its YAML (an anchor, perhaps) does not let this row be added safely. "
            f"Add it by hand under {row.arch}, {row.op}: {''.join(row_lines(row))}"
        )
    return text.encode(encoding)


def _essence(rows: list[Row]) -> list[str]:
    return sorted(repr(replace(row, origin="")) for row in rows)


def _remainders(old: Row, new: Row) -> list[Row]:
    """Rows that cover what `old` did, less what `new` does."""
    pieces = (replace(old, sizes=sizes) for sizes in sizes_outside(old.sizes, new.sizes))
    return [piece for piece in pieces if row_problems(piece)]


def _replacement(text: str, node: yaml.Node, rows: list[Row]) -> Splice:
    start, end = node.start_mark.index, _end_of(node)
    dash = re.search(r"^([ \t]*)-\s+\Z", text[:start], re.MULTILINE)
    if dash is None:  # an item of a [...] list
        comma = 0 if rows else len(re.match(r"(\s*,)?", text[end:])[0])  # type: ignore[index]
        return start, end + comma, ", ".join("".join(row_lines(row)) for row in rows)
    indent, line_start = dash[1], dash.start()
    line_end = _end_of_line(text, end)
    lines = [f"{indent}{comment}" for comment in _comments_in(text, node)]
    lines += [_item(row, indent) for row in rows]
    # The comment that ended the row's line still does.
    return line_start, line_end, "\n".join(lines) + text[end:line_end]


def _insertion(text: str, root: yaml.Node, old: list[tuple[Row, yaml.Node]], row: Row) -> Splice:
    """Adds the row beside those of the same weight, or else last, with any keys that are missing above it."""
    key, node, missing = None, root, [row.arch, row.op]
    while missing and isinstance(node, yaml.MappingNode):
        if not (entry := next((pair for pair in node.value if pair[0].value == missing[0]), None)):
            break
        (key, node), missing = entry, missing[1:]

    if getattr(node, "flow_style", False) and (node.value or getattr(root, "flow_style", False)):
        flow = f"[{''.join(row_lines(row))}]"
        for name in reversed(missing):
            flow = f"{{{name}: {flow}}}"
        end = _last_end(node) if node.value else node.start_mark.index + 1
        return end, end, ", " * bool(node.value) + flow[1:-1]
    if isinstance(node, yaml.ScalarNode) or not node.value:  # nothing, null, [] or {}
        assert key is not None
        start, column = key.end_mark.index, key.start_mark.column + 2
        end = _end_of_line(text, node.end_mark.index)
        kept = ":" + text[node.end_mark.index : end]
    else:
        kin = [item for other, item in old if _comes_before(other, row)]
        start = end = _end_of_line(text, _end_of(kin[-1] if kin else node))
        column, kept = node.start_mark.column, ""
    keys = [f"{' ' * (column + 2 * depth)}{name}:" for depth, name in enumerate(missing)]
    return start, end, "\n".join([kept, *keys, _item(row, " " * (column + 2 * len(missing)))])


def _comes_before(other: Row, row: Row) -> bool:
    same_table = (other.arch, other.op, other.precision) == (row.arch, row.op, row.precision)
    return (
        same_table and other.sizes | {"m": row.sizes["m"]} == row.sizes and other.sizes["m"] < row.sizes["m"]
    )


def _item(row: Row, indent: str) -> str:
    return f"{indent}- " + f"\n{indent}  ".join(row_lines(row))


def _end_of(node: yaml.Node) -> int:
    """Where a node's text ends. A block's own end mark lies past the comments that follow it."""
    if isinstance(node, yaml.ScalarNode) or node.flow_style:  # type: ignore[attr-defined]
        return node.end_mark.index
    return _last_end(node)


def _last_end(node: yaml.Node) -> int:
    return max(map(_end_of, _children(node)))


def _children(node: yaml.Node) -> list[yaml.Node]:
    return (
        [part for pair in node.value for part in pair] if isinstance(node, yaml.MappingNode) else node.value
    )


def _end_of_line(text: str, index: int) -> int:
    return index + len(re.split(r"[\r\n]", text[index:], maxsplit=1)[0])


def _comments_in(text: str, node: yaml.Node) -> list[str]:
    quoted_or_comment = r"""(?<![^\s,\[{])(?:"(?:\\.|[^"\\])*"|'[^']*'|(#[^\r\n]*))"""
    return [
        found for found in re.findall(quoted_or_comment, text[node.start_mark.index : _end_of(node)]) if found
    ]
