"""The shapes that two tables route differently."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from fp4gemm.backends.registry import named_target
from fp4gemm.backends.route import Choice
from fp4gemm.format.layouts import LAYOUTS
from fp4gemm.format.tensor import prepared_layout
from fp4gemm.routing.router import decide, deciding_sizes
from fp4gemm.routing.table.checks import check_row, problem_at
from fp4gemm.routing.table.ranges import RowIndex, Sizes, reachable_sizes, sizes_meet, sizes_outside
from fp4gemm.routing.table.row import Row

# Rows that cross like the lines of a grid make a number of pieces that is the square of theirs.
MOST_OVERLAPS = 100_000


@dataclass(frozen=True)
class Change:
    """Ranges of sizes, and the row that routes them in each table. None stands for the rule."""

    sizes: Sizes
    layout: str | None
    old: Row | None
    new: Row | None

    @property
    def row(self) -> Row:
        row = self.new or self.old
        assert row is not None
        return row

    @property
    def is_real(self) -> bool:
        """False if a plain call gets the same config at every M, as where a row repeats the rule."""
        (low, high), others = self.sizes["m"], [span for name, span in self.sizes.items() if name != "m"]
        if any(first != last for first, last in others):
            return True
        row, target = replace(self.row, layout=self.layout), named_target(self.row.arch)
        largest = problem_at(row, {name: span[1] for name, span in self.sizes.items()})
        tokens = [low] if low == high else [low, *(m for m in deciding_sizes(largest, ()) if m > low)]
        sides = [[side] if side else [] for side in (self.old, self.new)]
        try:
            if self.old:
                check_row(self.old)
            return any(
                len({decide(replace(largest, m=m), target, rows).choice for rows in sides}) > 1
                for m in tokens
            )
        except ValueError:  # The change mends a broken row.
            return True

    def rule_choices(self) -> list[Choice]:
        """What the rule picks for the smallest of these sizes, and for the largest."""
        row = replace(self.row, layout=self.layout or prepared_layout(self.row.arch))
        ends = ({name: span[end] for name, span in self.sizes.items()} for end in (0, 1))
        return [decide(problem_at(row, sizes), named_target(row.arch), ()).choice for sizes in ends]


def changes(old: Sequence[Row], new: Sequence[Row]) -> list[Change]:
    """Where a row's route or config takes over from, or gives way to, another's or the rule's."""
    sections: dict[Hashable, tuple[list[Row], list[Row]]] = {row.section: ([], []) for row in (*new, *old)}
    for side, rows in enumerate((old, new)):
        for row in rows:
            sections[row.section][side].append(row)
    found = []
    for tables in sections.values():
        layouts: list[str | None] = (
            [*LAYOUTS] if any(row.layout for rows in tables for row in rows) else [None]
        )
        by_layout = [
            list(_changes_in(_in_force(tables[0], layout), _in_force(tables[1], layout), layout))
            for layout in layouts
        ]
        found += sorted(_joined(by_layout), key=lambda change: _cutting_order(change.sizes))
    return found


def _in_force(rows: list[Row], layout: str | None) -> list[Row]:
    """The rows for one layout, each cut back to what no earlier one has taken."""
    rows = [row for row in rows if row.layout in (None, layout)]
    return [
        replace(row, sizes=sizes)
        for row, earlier in _with_overlaps(rows, rows)
        for sizes in _uncovered(row, earlier)
    ]


def _with_overlaps(rows: list[Row], others: list[Row]) -> list[tuple[Row, list[tuple[Row, Sizes]]]]:
    """Each row with the others that it overlaps. Within one table, only the earlier ones count."""
    index, found, total = RowIndex(others), [], 0
    for place, row in enumerate(rows):
        overlaps = list(index.overlaps(row, before=place if rows is others else math.inf))
        found.append((row, overlaps))
        if (total := total + len(overlaps)) > MOST_OVERLAPS:
            raise ValueError(
                f"{row.origin}: diff compares at most {MOST_OVERLAPS:,} pairs of rows that overlap"
            )
    return found


def _uncovered(row: Row, overlaps: list[tuple[Row, Sizes]]) -> Iterator[Sizes]:
    """What is left of the row. Cutting at the middle overlap leaves each piece about half of the rest."""
    waiting = [(row.sizes, sorted((other.sizes for other, _ in overlaps), key=_cutting_order))]
    while waiting:
        piece, cuts = waiting.pop()
        if sizes := reachable_sizes(row.op, piece):
            if cuts := [cut for cut in cuts if sizes_meet(sizes, cut)]:
                waiting += [(rest, cuts) for rest in sizes_outside(sizes, cuts[len(cuts) // 2])]
            else:
                yield sizes


def _cutting_order(sizes: Sizes) -> list[tuple[int, int]]:
    return list(sizes.values())[::-1]


def _changes_in(old: list[Row], new: list[Row], layout: str | None) -> Iterator[Change]:
    for before, overlaps in _with_overlaps(old, new):
        yield from (Change(sizes, layout, before, None) for sizes in _uncovered(before, overlaps))
        for after, both in overlaps:
            if (before.route, before.config) != (after.route, after.config):
                yield Change(both, layout, before, after)
    for after, overlaps in _with_overlaps(new, old):
        yield from (Change(sizes, layout, None, after) for sizes in _uncovered(after, overlaps))


def _joined(by_layout: list[list[Change]]) -> Iterator[Change]:
    """A change that is the same for every layout is listed once."""

    def key(change: Change) -> str:
        return repr((change.sizes, change.old, change.new))

    layouts_with = Counter(key(change) for found in by_layout for change in found)
    for index, found in enumerate(by_layout):
        for change in found:
            if layouts_with[key(change)] < len(by_layout):
                yield change
            elif index == 0:
                yield replace(change, layout=None)
