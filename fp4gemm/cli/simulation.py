"""What the simulator knows of a call's launches, as the commands show it."""

from typing import Any

from fp4gemm.backends.route import Choice
from fp4gemm.estimation.calls import dry_run
from fp4gemm.problem import Problem


def compiled_launches(problem: Problem, choice: Choice) -> list[dict[str, Any]]:
    """What each kernel of a gfx950 choice compiles to. Nothing is executed."""
    return [_launch_record(launch) for launch in dry_run(problem, choice).launches]


def _launch_record(launch: Any) -> dict[str, Any]:
    resources, loop = launch.resources, launch.resources.k_loop
    names = "vgprs", "sgprs", "spills", "lds_bytes", "workgroups", "waves_per_workgroup"
    return {
        "kernel": launch.name,
        **{name: getattr(resources, name) for name in names},
        "k_loop": loop and _counts(loop),
        "whole_kernel": _counts(resources.instructions),
    }


def _counts(instructions: Any) -> dict[str, int]:
    kinds = {kind: getattr(instructions, kind) for kind in ("mfma", "valu", "loads", "lds")}
    return {"total": instructions.total(), **kinds}
