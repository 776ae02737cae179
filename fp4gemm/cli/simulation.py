"""What the simulator knows of a call's launches, as the commands show it."""

from typing import Any

import fp4gemm
from fp4gemm.backends.route import Choice
from fp4gemm.problem import Problem
from fp4gemm.tools.estimate.calls import dry_run, estimate_of, why_no_estimate
from fp4gemm.tools.estimate.simulator import why_no_aiter_kernels


def compiled_call(problem: Problem, choice: Choice) -> dict[str, Any]:
    """What a gfx950 choice compiles to and its estimate, or why that is not known. Nothing is downloaded."""
    reason = why_no_estimate(problem, choice.route)
    if reason is None and choice.route == "hip_asm":
        reason = why_no_aiter_kernels()
    if reason is None:
        try:
            run = dry_run(problem, choice)
        except (ImportError, fp4gemm.sim.SimulationError) as error:
            reason = str(error)
        else:
            estimate = estimate_of(run, problem.op)
            return {
                "kernels": [_launch_record(launch) for launch in run.launches],
                "estimate": {"us": round(estimate.us, 2), "error": estimate.error._asdict()},
            }
    return {"kernels": None, "why_no_kernels": reason}


def _launch_record(launch: Any) -> dict[str, Any]:
    resources, loop, estimate = launch.resources, launch.resources.k_loop, launch.estimate
    names = "vgprs", "sgprs", "spills", "lds_bytes", "workgroups", "waves_per_workgroup"
    return {
        "kernel": launch.name,
        **{name: getattr(resources, name) for name in names},
        "resident": estimate.resident,
        "k_loop": loop and _counts(loop),
        "whole_kernel": _counts(resources.instructions),
        "estimate": {
            "us": round(estimate.us, 2),
            "bound": estimate.bound,
            "causes": {cause: round(us, 3) for cause, us in estimate.causes.items()},
        },
    }


def _counts(instructions: Any) -> dict[str, int]:
    kinds = {kind: getattr(instructions, kind) for kind in ("mfma", "valu", "loads", "lds")}
    return {"total": instructions.total(), **kinds}
