"""Asking the router without launching, and making it read its tables again."""

from fp4gemm.backends.registry import named_target
from fp4gemm.backends.route import Choice
from fp4gemm.ops.linear import plan_linear
from fp4gemm.ops.moe import plan_moe
from fp4gemm.problem import Problem
from fp4gemm.routing.router import decide
from fp4gemm.routing.table.files import active_rows, overlay_path


def resolve(problem: Problem, arch: str, *, route: str | Choice | None = None) -> Choice:
    """What the router picks on that architecture, if aiter is there. `route=` takes the result."""
    return decide(problem, named_target(arch), active_rows(overlay_path()), route).choice


def reload_routes() -> None:
    """Forgets the tables and the plans made from them. Compiled kernels are kept."""
    active_rows.cache_clear()
    plan_linear.cache_clear()
    plan_moe.cache_clear()
