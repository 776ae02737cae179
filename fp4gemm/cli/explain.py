"""`fp4gemm routes explain`."""

import json
from dataclasses import replace
from enum import StrEnum
from typing import Annotated, Any

import typer

import fp4gemm
from fp4gemm.backends.registry import named_target
from fp4gemm.backends.route import Choice
from fp4gemm.cli.common import (
    AsJson,
    DType,
    Experts,
    Precision,
    SizeK,
    SizeM,
    SizeN,
    Ties,
    TopK,
    printable,
    show,
    typed_problem,
)
from fp4gemm.cli.simulation import compiled_call
from fp4gemm.format.tensor import prepared_layout
from fp4gemm.problem import MoeProblem, chunk_tokens
from fp4gemm.routing.explain import explain_decision
from fp4gemm.routing.table.files import active_rows, overlay_path
from fp4gemm.routing.table.format import check_architecture, describe_choice, label
from fp4gemm.routing.table.ranges import describe_sizes
from fp4gemm.target import target_of
from fp4gemm.tools.harness.machine import default_device

_MOST_NEARBY_ROWS = 8


class Layout(StrEnum):
    prepared = "prepared"
    plain = "plain"
    aiter = "aiter"


def explain(
    m: SizeM,
    n: SizeN,
    k: SizeK,
    experts: Experts = None,
    top_k: TopK = None,
    arch: Annotated[
        str | None, typer.Option(help="Such as gfx950 or sm_90. Default: this machine's.")
    ] = None,
    precision: Precision = Precision.a4w4,
    dtype: DType = DType.bf16,
    ties: Ties = Ties.even,
    layout: Layout = Layout.prepared,
    bias: Annotated[bool, typer.Option("--bias", help="The call has a bias.")] = False,
    aiter: Annotated[bool, typer.Option(help="Take aiter to be installed.")] = True,
    kernels: Annotated[
        bool, typer.Option(help="For gfx950, compile the kernels and show their size and estimate.")
    ] = True,
    as_json: AsJson = False,
) -> None:
    """Show the route that a shape takes, the row or rule behind it, and why the others lost."""
    if arch:
        check_architecture(arch)
    target = named_target(arch) if arch else target_of(default_device())
    target = target if aiter else target.lacking("aiter", "aiter is taken to be absent")
    problem = typed_problem(m, n, k, experts, top_k, precision, dtype, ties)
    problem = replace(problem, layout=prepared_layout(target.arch) if layout == "prepared" else str(layout))
    biases: dict[str, Any] = dict.fromkeys(
        ["gate_up_bias", "down_bias"] if experts else ["bias"], problem.dtype
    )
    problem = replace(problem, **biases) if bias else problem
    if isinstance(problem, MoeProblem):
        problem = replace(problem, m=min(m, chunk_tokens(problem.top_k)))

    answer = explain_decision(problem, target, active_rows(overlay_path()))
    if kernels and target.arch == "gfx950":
        answer |= compiled_call(problem, Choice(answer["route"], answer["config"], answer["form"]))
    if as_json:
        typer.echo(json.dumps(answer, indent=1))
        return
    chunk = f" (one chunk of the {m} tokens)" if problem.m < m else ""
    show(f"{problem.op} {label(problem)}{chunk}, {precision}, {problem.layout} layout, on {target.arch}")
    _show_decision(answer)
    _show_kernels(answer)


def _show_decision(answer: dict[str, Any]) -> None:
    form = " (portable form)" * (answer["form"] == "portable")
    show(f"route: {describe_choice(answer['route'], answer['config'])}{form}")
    if row := answer["row"]:
        evidence = [
            row["source"],
            *(f"{row[key]}{' us' * (key == 'us')}" for key in ("us", "gpu", "versions") if key in row),
        ]
        show(f"chosen by: the row at {_describe_row(row)}; {printable(', '.join(evidence))}")
        if answer["config_note"]:
            show(f"  its config is changed: {answer['config_note']}")
    else:
        show(f"chosen by: the rule, as no {'usable ' * bool(answer['passed_rows'])}row matches")
        nearest = sorted(answer["rows_for_other_m"], key=lambda row: abs(row["m"][0] - answer["m"]))
        for row in nearest[:_MOST_NEARBY_ROWS]:
            show(f"  a row for other M: {_describe_row(row)}, {row['route']}")
        if further := nearest[_MOST_NEARBY_ROWS:]:
            show(f"  and {len(further)} more; --json lists them")
    for row in answer["passed_rows"]:
        show(f"  passed over: {_describe_row(row)}: {row['why']}")
    if answer["other_routes"]:
        show("other routes:")
    for other in answer["other_routes"]:
        show(f"  {other['route']}: {other['why']}")


def _describe_row(row: dict[str, Any]) -> str:
    return f"{printable(row['file'])}:{row['line']} ({describe_sizes({'m': row['m']})})"


def _show_kernels(answer: dict[str, Any]) -> None:
    if "kernels" not in answer:
        return
    show("kernels, compiled here:" if answer["kernels"] else f"kernels not shown: {answer['why_no_kernels']}")
    units = named_target("gfx950").compute_units
    for kernel in answer["kernels"] or ():
        groups, counts = kernel["workgroups"], kernel["k_loop"] or kernel["whole_kernel"]
        timed = fp4gemm.sim.KernelEstimate(kernel["kernel"], kernel["estimate"]["causes"], kernel["resident"])
        show(
            f"  {kernel['kernel']}\n"
            f"    {kernel['vgprs']} VGPRs, {kernel['sgprs']} SGPRs, {kernel['spills']} spills, "
            f"{kernel['lds_bytes']} bytes of LDS\n"
            f"    {groups} workgroups of {kernel['waves_per_workgroup']} waves for {units} CUs "
            f"({groups / units:.2f} each, and {kernel['resident']} fit at once)\n"
            f"    {'K loop' if kernel['k_loop'] else 'no K loop; in all'}: {counts['total']} instructions, "
            f"{counts['mfma']} MFMA, {counts['valu']} VALU, {counts['loads']} loads, {counts['lds']} LDS\n"
            f"    {timed}"
        )
    if estimate := answer.get("estimate"):
        show(f"estimate: {estimate['us']:.1f} us ({fp4gemm.sim.ClockError(**estimate['error'])})")
