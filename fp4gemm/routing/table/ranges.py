"""A row's ranges as a box of sizes: what two share, what a cut leaves, and which rows a box meets."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fp4gemm.format.layouts import round_up
from fp4gemm.format.rounding import BLOCK
from fp4gemm.problem import chunk_tokens
from fp4gemm.routing.table.row import Row

Sizes = dict[str, tuple[int, int]]


def size_step(op: str, name: str) -> int:
    """Sizes that lie along a quantised axis are whole blocks."""
    return BLOCK if name == "k" or (op, name) == ("moe", "n") else 1


def reachable_sizes(op: str, sizes: Sizes) -> Sizes | None:
    """The ranges, narrowed to the sizes that the router can be asked for, or None if there are none."""
    steps = {name: size_step(op, name) for name in sizes}
    narrowed = {
        name: (round_up(low, steps[name]), high - high % steps[name]) for name, (low, high) in sizes.items()
    }
    if op == "moe":
        narrowed["m"] = sizes["m"][0], min(sizes["m"][1], chunk_tokens(sizes["top_k"][0]))
    return narrowed if all(low <= high for low, high in narrowed.values()) else None


def sizes_meet(first: Sizes, second: Sizes) -> bool:
    return all(low <= second[name][1] and second[name][0] <= high for name, (low, high) in first.items())


def shared_sizes(first: Row, second: Row) -> Sizes | None:
    """The ranges of the problems that both rows match, or None."""
    if first.section != second.section or not sizes_meet(first.sizes, second.sizes):
        return None
    if first.layout and second.layout and first.layout != second.layout:
        return None
    both = {
        name: (max(low, second.sizes[name][0]), min(high, second.sizes[name][1]))
        for name, (low, high) in first.sizes.items()
    }
    return reachable_sizes(first.op, both)


def sizes_outside(sizes: Sizes, cut: Sizes) -> Iterator[Sizes]:
    """Disjoint ranges that hold all of `sizes` but its part in `cut`. M is cut last, to leave few rows."""
    rest = dict(sizes)
    for name in reversed(sizes):
        (low, high), (cut_low, cut_high) = rest[name], cut[name]
        for side in (low, min(high, cut_low - 1)), (max(low, cut_high + 1), high):
            if side[0] <= side[1]:
                yield rest | {name: side}
        rest[name] = max(low, cut_low), min(high, cut_high)
        if rest[name][0] > rest[name][1]:
            return


def describe_sizes(sizes: Sizes) -> str:
    return " ".join(f"{name}={low}" + f"..{high}" * (low != high) for name, (low, high) in sizes.items())


class _Branch(NamedTuple):
    """The box round some rows, and the place of the earliest. A branch with no halves is one row."""

    bounds: Sizes
    earliest: int
    halves: tuple["_Branch", ...] = ()


class RowIndex:
    """A bounding-volume tree for each section, so that a long table is not compared pair by pair."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = rows
        leaves: dict[tuple[str, str, str], list[_Branch]] = {}
        for place, row in enumerate(rows):
            if sizes := reachable_sizes(row.op, row.sizes):
                leaves.setdefault(row.section, []).append(_Branch(sizes, place))
        self._roots = {section: _tree(found) for section, found in leaves.items()}

    def overlaps(self, row: Row, before: float = math.inf) -> Iterator[tuple[Row, Sizes]]:
        """Each row, of those before a place, that shares problems with this one, and their ranges."""
        waiting = [self._roots[row.section]] if row.section in self._roots else []
        while waiting:
            branch = waiting.pop()
            if branch.earliest < before and sizes_meet(row.sizes, branch.bounds):
                waiting += branch.halves
                if not branch.halves and (shared := shared_sizes(self.rows[branch.earliest], row)):
                    yield self.rows[branch.earliest], shared


def _tree(leaves: list[_Branch]) -> _Branch:
    """Halves the rows along the size that leaves the fewest reaching across the cut."""
    if len(leaves) == 1:
        return leaves[0]
    middle = len(leaves) // 2

    def crossing(name: str) -> int:
        spans = sorted(leaf.bounds[name] for leaf in leaves)
        return sum(high >= spans[middle][0] for _, high in spans[:middle])

    axis = min(leaves[0].bounds, key=crossing)
    ordered = sorted(leaves, key=lambda leaf: leaf.bounds[axis])
    left, right = _tree(ordered[:middle]), _tree(ordered[middle:])
    bounds = {
        name: (min(low, right.bounds[name][0]), max(high, right.bounds[name][1]))
        for name, (low, high) in left.bounds.items()
    }
    later, earlier = (left, right) if left.earliest > right.earliest else (right, left)
    return _Branch(bounds, earlier.earliest, (later, earlier))
