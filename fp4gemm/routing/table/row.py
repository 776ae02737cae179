"""The rows of a route table, and the problems that each matches."""

from dataclasses import dataclass, field

from fp4gemm.backends.route import Config
from fp4gemm.problem import Problem


@dataclass(frozen=True)
class Row:
    arch: str
    op: str
    # An inclusive range for each of m, n and k, and in a MoE row experts and top_k.
    sizes: dict[str, tuple[int, int]]
    route: str
    config: Config = field(default_factory=dict)
    precision: str = "a4w4"
    layout: str | None = None
    source: str = "estimated"
    # Where the row was read, as "file:line".
    origin: str = ""
    # What a measured row was measured on: its time in `us`, the `gpu` and the `versions`.
    measurement: dict[str, str | float] = field(default_factory=dict)

    @property
    def section(self) -> tuple[str, str, str]:
        """Rows of different sections never match the same problem."""
        return self.arch, self.op, self.precision

    def matches(self, problem: Problem, arch: str) -> bool:
        return (
            self.section == (arch, problem.op, problem.precision)
            and self.layout in (None, problem.layout)
            and all(low <= getattr(problem, name) <= high for name, (low, high) in self.sizes.items())
        )
