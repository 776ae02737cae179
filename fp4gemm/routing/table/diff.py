"""The shapes that two tables route differently."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from fp4gemm.backends.registry import named_target
from fp4gemm.backends.route import Choice
from fp4gemm.format.layouts import LAYOUTS
from fp4gemm.format.tensor import prepared_layout
from fp4gemm.routing.router import decide
from fp4gemm.routing.table.checks import Sizes, problem_at, reachable_sizes, shared_sizes, sizes_outside
from fp4gemm.routing.table.row import Row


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

    def rule_choices(self) -> list[Choice]:
        """What the rule picks for the smallest of these sizes, and for the largest."""
        row = replace(self.row, layout=self.layout or prepared_layout(self.row.arch))
        ends = ({name: span[end] for name, span in self.sizes.items()} for end in (0, 1))
        return [decide(problem_at(row, sizes), named_target(row.arch), ()).choice for sizes in ends]


def changes(old: Sequence[Row], new: Sequence[Row]) -> list[Change]:
    """Where a row's route or config takes over from, or gives way to, another's or the rule's."""
    found = []
    for section in dict.fromkeys((row.arch, row.op, row.precision) for row in (*new, *old)):
        tables = [
            [row for row in rows if (row.arch, row.op, row.precision) == section] for rows in (old, new)
        ]
        by_layout = {
            layout: list(_changes_in(_in_force(tables[0], layout), _in_force(tables[1], layout), layout))
            for layout in (LAYOUTS if any(row.layout for rows in tables for row in rows) else [None])
        }
        found += sorted(_joined(by_layout), key=lambda change: list(change.sizes.values())[::-1])
    return found


def _in_force(rows: list[Row], layout: str | None) -> list[Row]:
    """The rows for one layout, each cut back to what no earlier one has taken."""
    pieces: list[Row] = []
    for row in rows:
        if row.layout in (None, layout):
            pieces += [replace(row, sizes=sizes) for sizes in _uncovered(row, pieces)]
    return pieces


def _uncovered(row: Row, others: list[Row]) -> list[Sizes]:
    left = list(filter(None, [reachable_sizes(row.op, row.sizes)]))
    for other in others:
        if shared_sizes(row, other):
            cuts = (
                reachable_sizes(row.op, piece) for box in left for piece in sizes_outside(box, other.sizes)
            )
            left = list(filter(None, cuts))
    return left


def _changes_in(old: list[Row], new: list[Row], layout: str | None) -> Iterator[Change]:
    for before in old:
        yield from (Change(sizes, layout, before, None) for sizes in _uncovered(before, new))
        for after in new:
            if (before.route, before.config) != (after.route, after.config) and (
                both := shared_sizes(before, after)
            ):
                yield Change(both, layout, before, after)
    for after in new:
        yield from (Change(sizes, layout, None, after) for sizes in _uncovered(after, old))


def _joined(by_layout: dict[str | None, list[Change]]) -> Iterator[Change]:
    """A change that is the same for every layout is listed once."""
    for index, found in enumerate(by_layout.values()):
        for change in found:
            if not all(replace(change, layout=layout) in others for layout, others in by_layout.items()):
                yield change
            elif index == 0:
                yield replace(change, layout=None)
