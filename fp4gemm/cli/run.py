"""`fp4gemm run`."""

import contextlib
import os
import time
from dataclasses import replace
from typing import Annotated, Any

import torch
import typer

import fp4gemm
from fp4gemm.cli.common import DType, Experts, Precision, SizeK, SizeM, SizeN, Ties, TopK, show, typed_problem
from fp4gemm.format.tensor import prepared_layout
from fp4gemm.ops.planning import decide_here
from fp4gemm.problem import Problem
from fp4gemm.routing.table.format import describe_choice, label
from fp4gemm.target import target_of
from fp4gemm.tools.estimate.calls import estimate_of
from fp4gemm.tools.estimate.simulator import simulator
from fp4gemm.tools.harness.cases import Case, WrongResultError, bytes_needed
from fp4gemm.tools.harness.machine import default_device
from fp4gemm.tools.harness.timing import time_cold


def run(
    m: SizeM,
    n: SizeN,
    k: SizeK,
    experts: Experts = None,
    top_k: TopK = None,
    precision: Precision = Precision.a4w4,
    dtype: DType = DType.bf16,
    ties: Ties = Ties.even,
    route: Annotated[str | None, typer.Option(help="Force this route.")] = None,
    simulate: Annotated[
        bool, typer.Option("--simulate", help="Take gfx950's route, and execute its code in the simulator.")
    ] = False,
) -> None:
    """Route, run and check one problem on random data, and print its route, error and time."""
    device = torch.device("cpu") if simulate else default_device()
    problem = typed_problem(m, n, k, experts, top_k, precision, dtype, ties)
    _check_fits(problem, device)
    arch = "gfx950" if simulate else target_of(device).arch
    problem = replace(problem, layout=prepared_layout(arch))
    wanted = fp4gemm.resolve(problem, arch, route=route).route
    if simulate and wanted == "aiter_ck":
        raise ValueError("the simulator cannot run aiter_ck, whose kernels aiter builds on the GPU's machine")

    block = simulator(clock=True, fetch_aiter=wanted == "hip_asm") if simulate else contextlib.nullcontext()
    with block as simulated:
        decision = decide_here(problem, target_of(device), route)
        where = (
            "gfx950, simulated"
            if simulate
            else torch.cuda.get_device_name()
            if device.type == "cuda"
            else "the CPU"
        )
        why = "--route" if route else decision.row.origin if decision.row else "the rule"
        show(f"{problem.op} {label(problem)}, {precision}, {dtype}, on {where}")
        show(f"route: {describe_choice(decision.route.name, decision.config)}, chosen by {why}")
        case = Case(problem, device.type)
        exact = case.expected(problem.precision)
        try:
            errors = case.check(problem.precision, route)
        except WrongResultError as error:
            typer.echo(f"error: the result is wrong: {error}", err=True)
            raise typer.Exit(1) from None
    rounding = (exact.to(problem.dtype).float() - exact).norm() / exact.norm()
    show(f"error: {errors.overall:.2e} against float64 (rounding to {dtype} alone gives {rounding:.2e}): ok")
    show(f"time: {_describe_run(simulated, problem.op) if simulate else _describe_time(case, route)}")


def _check_fits(problem: Problem, device: torch.device) -> None:
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    else:
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if (needed := bytes_needed(problem)) > memory:
        raise ValueError(
            f"running and checking {label(problem)} needs about {needed / 1e9:,.0f} GB, "
            f"and {device} has {memory / 1e9:.0f}"
        )


def _describe_time(case: Case, route: str | None) -> str:
    def call() -> torch.Tensor:
        return case.run(case.timed_x, case.problem.precision, route)

    if case.x.is_cuda:
        return f"{time_cold(call):.2f} us (cold cache, median)"
    began = time.perf_counter()
    call()
    return f"{(time.perf_counter() - began) * 1e3:.2f} ms (one call)"


def _describe_run(simulated: Any, op: str) -> str:
    lines = [
        f"  {launch.name}: {launch.instructions.total():,} wave instructions "
        f"({launch.instructions.mfma:,} MFMA, {launch.instructions.valu:,} VALU), "
        f"{launch.bytes_read():,} bytes read, {launch.bytes_written():,} written\n    {launch.estimate}"
        for launch in simulated.launches
    ]
    total = estimate_of(simulated, op)
    return "\n".join([f"none measured; the estimate is {total.us:.1f} us ({total.error})", *lines])
