"""`fp4gemm tune`."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from fp4gemm.backends.registry import backends_for, named_target
from fp4gemm.bench.report import RESULTS_VERSION, figure, geomean, shape_of
from fp4gemm.cli.common import (
    Jobs,
    Load,
    Precision,
    Tokens,
    check_writable,
    progress_bars,
    save_json,
    show,
    with_each_m,
)
from fp4gemm.format.rounding import Rounding
from fp4gemm.problem import Problem
from fp4gemm.routing.table.files import overlay_path, table_paths
from fp4gemm.routing.table.format import check_architecture, describe_choice, label, unknown_name
from fp4gemm.target import Target
from fp4gemm.testing.machine import describe_machine, gpu_target
from fp4gemm.testing.shapes import SUITES, named_problems
from fp4gemm.testing.workers import DEFAULT_JOBS
from fp4gemm.tune.run import TuningRun
from fp4gemm.tune.search import tunable_routes
from fp4gemm.tune.trials import TrialRunner


def tune(
    shapes: Annotated[
        list[str],
        typer.Argument(
            help=f"Shapes (MxNxK, or MxNxKxEXPERTSxTOP_K), suites ({', '.join(SUITES)}), or CSV files: "
            "aiter's untuned ones, or the misses in FP4GEMM_MISSES."
        ),
    ],
    table: Annotated[
        Path | None, typer.Option(help="The table to change. Default: FP4GEMM_ROUTES, or ./routes.yaml.")
    ] = None,
    precision: Annotated[list[Precision] | None, typer.Option(help="Repeatable. Default: a4w4.")] = None,
    route: Annotated[list[str] | None, typer.Option(help="Try only this route. Repeatable.")] = None,
    tokens: Tokens = None,
    cover: Annotated[bool, typer.Option("--cover", help="Let a row cover M down to half its own.")] = False,
    bucket: Annotated[
        bool, typer.Option("--bucket", help="Round M up to a power of two, and --cover.")
    ] = False,
    load: Annotated[Load, typer.Option(help="Experts' load.")] = Load.even,
    rounds: Annotated[int, typer.Option(min=0, help="Rounds of variations on the fastest configs.")] = 2,
    budget: Annotated[
        float, typer.Option(min=0, help="Start no such round after this many seconds.")
    ] = math.inf,
    min_gain: Annotated[float, typer.Option(min=0, max=99, help="Percent that a new row must gain.")] = 2,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Measure, and change no table.")] = False,
    fresh: Annotated[bool, typer.Option("--fresh", help="Do not resume a stopped run.")] = False,
    count: Annotated[
        str | None,
        typer.Option(metavar="ARCH", help="Only count that architecture's candidates. Needs no GPU."),
    ] = None,
    jobs: Jobs = None,
    timeout: Annotated[float, typer.Option(min=0.1, help="Seconds before a candidate counts as hung.")] = 10,
    json_file: Annotated[
        Path | None, typer.Option("--json", help="Save every candidate's time here.")
    ] = None,
) -> None:
    """Find the fastest right route and config for each shape, and write them as rows."""
    table = table or Path(overlay_path() or "routes.yaml")
    check_writable(table, json_file)
    problems = with_each_m([problem for name in shapes for problem in named_problems(name)], tokens)
    if precision:
        problems = [replace(problem, precision=str(each)) for problem in problems for each in precision]
    if bucket:
        problems = [replace(problem, m=1 << (problem.m - 1).bit_length()) for problem in problems]
    target = _target(count)
    problems = _for_routes(problems, route or [], target)
    runner = TrialRunner(target, load=str(load), jobs=jobs or DEFAULT_JOBS, timeout=timeout)
    machine = {} if count else describe_machine()
    run = TuningRun(
        table, target, machine, runner, route or (), min_gain / 100, cover or bucket, dry_run, rounds, budget
    )
    if count:
        for search in run.plan(problems):
            shape = f"{label(search.problem)} {search.problem.precision}"
            show(f"{shape}: {len(search.candidates)} candidates to start with")
        return
    if fresh:
        run.journal.unlink(missing_ok=True)

    records = []
    with progress_bars() as progress:
        for record in run.results(problems, progress):
            records.append(record)
            if json_file:
                save_json(
                    json_file, {"kind": "tune", "version": RESULTS_VERSION, **machine, "results": records}
                )
            _show_record(record)
    _show_summary(records, run)
    if any(record["chosen"] is None for record in records):
        raise typer.Exit(1)


def _target(arch: str | None) -> Target:
    if arch:
        check_architecture(arch)
        return named_target(arch)
    target = gpu_target("tune")
    for need in {need for route in backends_for(target.arch)[0].routes for need in route.needs}:
        if reason := need.why_missing():
            target = target.lacking(need.name, reason)
    return target


def _for_routes(problems: list[Problem], routes: list[str], target: Target) -> list[Problem]:
    known = sorted({route.name for problem in problems for route in tunable_routes(problem.op, target.arch)})
    for name in routes:
        if name not in known:
            raise ValueError(unknown_name(f"{target.arch} route", name, known))
    if "aiter_ck" in routes:  # It rounds in one way only.
        return [replace(p, rounding=Rounding(ties="away")) if p.op == "moe" else p for p in problems]
    return problems


def _show_record(record: dict[str, Any]) -> None:
    chosen, candidates = record["chosen"], record["candidates"]
    line = f"{shape_of(record)} {record['precision']}: {record['verdict']}" + " earlier" * (
        "resumed" in record
    )
    if chosen:
        times = ", ".join(f"{name} {figure(record[name]['us'])}" for name in ("before", "rule", "best"))
        line += f", {figure(chosen['us'])} us ({times}; {len(candidates)} tried)"
        line += f": {describe_choice(chosen['route'], chosen['config'])}"
    show(line)
    failed = [candidate for candidate in candidates if "failure" in candidate]
    for candidate in failed[:3]:
        cause = " ".join(candidate["failure"].split())[:300]
        show(f"  {describe_choice(candidate['route'], candidate['config'])} lost: {cause}")
    if failed[3:]:
        show(f"  and {len(failed) - 3} more failed; --json lists them")


def _show_summary(records: list[dict[str, Any]], run: TuningRun) -> None:
    for op, precision in dict.fromkeys((record["op"], record["precision"]) for record in records):
        these = [record for record in records if (record["op"], record["precision"]) == (op, precision)]
        ratios = [r["rule"]["us"] and r["rule"]["us"] / r["best"]["us"] for r in these]
        if mean := geomean(ratios):
            show(f"{op} {precision}: rule / best is {mean:.3f} in geomean, and {max(ratios):.2f} at most")
    written = sum(record["verdict"] in ("added", "replaced") for record in records)
    show(f"rows {'that a real run would write' if run.dry_run else 'written'} to {run.table}: {written}")
    in_use = {path.resolve() for path in table_paths()}
    if written and not run.dry_run and run.table.resolve() not in in_use:
        show(f"To use them, set FP4GEMM_ROUTES to {run.table.resolve()}")
