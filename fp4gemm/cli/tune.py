"""`fp4gemm tune`."""

import importlib.util
import math
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

import fp4gemm
from fp4gemm.backends.registry import NATIVE_BACKENDS, backends_for, named_target
from fp4gemm.cli.common import (
    Jobs,
    Load,
    Portable,
    Precision,
    Tokens,
    check_writable,
    printable,
    progress_bars,
    save_json,
    show,
    timed_layout,
    with_each_m,
)
from fp4gemm.cli.review import Layers, describe_layer, show_coverage, show_review
from fp4gemm.format.rounding import Rounding
from fp4gemm.problem import MoeProblem, Problem, chunk_tokens
from fp4gemm.routing.cells import option_cells
from fp4gemm.routing.table.files import overlay_path, table_paths
from fp4gemm.routing.table.format import check_architecture, describe_choice, label, sizes_of, unknown_name
from fp4gemm.target import Target
from fp4gemm.tools.bench.report import RESULTS_VERSION, figure, geomean, plain_table, shape_of
from fp4gemm.tools.estimate.calls import ARCH, why_no_estimate
from fp4gemm.tools.estimate.simulator import require_tools, simulator
from fp4gemm.tools.harness.machine import describe_machine, gpu_target
from fp4gemm.tools.harness.shapes import SUITES, checked_problem, named_problems
from fp4gemm.tools.harness.workers import DEFAULT_JOBS
from fp4gemm.tools.tune.estimated import EstimatedRun, EstimatingRunner
from fp4gemm.tools.tune.run import TuningRun
from fp4gemm.tools.tune.search import tunable_routes
from fp4gemm.tools.tune.trials import TrialRunner

_CANDIDATES_SHOWN = 5
_SERVED_TOKENS = ",".join(str(1 << power) for power in range(14))


def tune(
    shapes: Annotated[
        list[str] | None,
        typer.Argument(
            help=f"Shapes (MxNxK, or MxNxKxEXPERTSxTOP_K), suites ({', '.join(SUITES)}), or CSV files: "
            "aiter's untuned ones, or the misses in FP4GEMM_MISSES."
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(help="Tune the layers of this hub name, folder or config.json, as vLLM runs them."),
    ] = None,
    tp: Annotated[int, typer.Option(min=1, max=1024, help="With --model: tensor-parallel ranks.")] = 1,
    ep: Annotated[bool, typer.Option("--ep", help="With --model: deal the experts among the ranks.")] = False,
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
    estimate: Annotated[
        bool, typer.Option("--estimate", help="Tune gfx950 by the simulator's estimates. Needs no GPU.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Measure, and change no table.")] = False,
    portable: Portable = False,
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
    if estimate and count not in (None, ARCH):
        raise ValueError(f"--estimate is for {ARCH} alone, and --count names {count}")
    target = _target(ARCH if estimate else count)
    layout = timed_layout(target.arch, portable)
    if bool(shapes) == bool(model) or (not model and (tp > 1 or ep)):
        raise typer.BadParameter("give either shapes, or --model with any --tp and --ep")
    layers: Layers = {}
    if model:
        layers = _model_layers(model, tp, ep, precision or [None], layout)
        problems, cover = with_each_m(list(layers), tokens or _SERVED_TOKENS), True
    else:
        problems = with_each_m(
            [each for name in shapes or () for each in named_problems(name, layout)], tokens
        )
        if precision:
            problems = [replace(problem, precision=str(each)) for problem in problems for each in precision]
    if bucket:
        problems = [replace(problem, m=1 << (problem.m - 1).bit_length()) for problem in problems]
    # There a row names a native route, so it cannot hold what the portable ones find.
    dry_run |= portable and target.arch in NATIVE_BACKENDS
    problems = _for_routes(problems, route or [], target, layout)
    crew: dict[str, Any] = {
        "load": f"{load}/{tp}" if ep else str(load),
        "jobs": jobs or DEFAULT_JOBS,
        "timeout": timeout,
    }
    settings = route or (), min_gain / 100, cover or bucket, dry_run, rounds, budget
    run: TuningRun
    if estimate and not count:
        machine = _ready_clock(problems, route or [])
        run = EstimatedRun(table, target, machine, EstimatingRunner(target, **crew), *settings)
    else:
        machine = {} if count else describe_machine()
        run = TuningRun(table, target, machine, TrialRunner(target, **crew), *settings)
    if count:
        for search in run.plan(problems):
            shape = f"{label(search.problem)} {search.problem.precision}"
            show(f"{shape}: {len(search.candidates)} candidates to start with")
        return
    if fresh:
        run.journal.unlink(missing_ok=True)

    records, unit = [], "estimated us" if estimate else "us"
    with progress_bars() as progress:
        for record in run.results(problems, progress):
            records.append(record)
            if json_file:
                save_json(
                    json_file, {"kind": "tune", "version": RESULTS_VERSION, **machine, "results": records}
                )
            if estimate and not model:
                _show_estimated(record)
            else:
                _show_record(record, unit)
            if smaller := record.get("checked_only_on"):
                show(f"  checked only on {', '.join(smaller)}")
    _show_summary(records, run)
    if model:
        show_review(layers, records, unit)
        if estimate:
            show(f"The times are {machine['times']}.")
        if not dry_run:
            show_coverage(layers, table, target, max(problem.m for problem in problems))
    if any(record["chosen"] is None for record in records):
        raise typer.Exit(1)


def _model_layers(model: str, ranks: int, ep: bool, precisions: list[Any], layout: str) -> Layers:
    if not importlib.util.find_spec("transformers"):
        raise ImportError("--model needs the models extra: pip install 'fp4gemm[models]'")
    from fp4gemm.integrations.vllm.shapes import served_calls

    layers: dict[Problem, list[str]] = {}
    for precision in precisions:
        calls, is_mxfp4 = served_calls(model, ranks, ep, precision and str(precision))
        layers |= {replace(call, layout=layout): names for call, names in calls.items()}
    if not is_mxfp4:
        show(f"{printable(model)} is not in MXFP4. These are its layers once converted; see --precision.")
    for layer, names in layers.items():
        options = option_cells(replace(layer, layout="plain", precision="a4w4"))
        try:
            mapped: dict[str, Any] = {"expert_map": layer.expert_map} if isinstance(layer, MoeProblem) else {}
            checked_problem(sizes_of(layer), **mapped)
        except ValueError as error:
            raise ValueError(f"{model} cannot be tuned: in {names[0]}, {error}") from None
        show(", ".join([f"{' and '.join(names)}: {describe_layer(layer)}", *map(" ".join, options.items())]))
    return layers


def _target(arch: str | None) -> Target:
    if arch:
        check_architecture(arch)
        return named_target(arch)
    target = gpu_target("tune")
    for need in {need for route in backends_for(target.arch)[0].routes for need in route.needs}:
        if reason := need.why_missing():
            target = target.lacking(need.name, reason)
    return target


def _ready_clock(problems: list[Problem], routes: list[str]) -> dict[str, str]:
    """Fails now for what would fail every candidate. Returns what stands for the machine in the results."""
    for problem in problems:
        m = min(problem.m, chunk_tokens(problem.top_k)) if isinstance(problem, MoeProblem) else problem.m
        if reason := why_no_estimate(replace(problem, m=m), "aiter_ck" if "aiter_ck" in routes else None):
            raise ValueError(f"{label(problem)} has no estimate: {reason}")
    dense = any(problem.op == "linear" and problem.precision == "a4w4" for problem in problems)
    with simulator(fetch_aiter=dense):
        require_tools(hip=dense)
    errors = "; ".join(f"for {op}, {error}" for op, error in fp4gemm.sim.CLOCK_ERRORS.items())
    return {"times": f"estimates, not measurements; {errors}"}


def _for_routes(problems: list[Problem], routes: list[str], target: Target, layout: str) -> list[Problem]:
    known = sorted(
        {route.name for problem in problems for route in tunable_routes(problem.op, target.arch, layout)}
    )
    for name in routes:
        if name not in known:
            raise ValueError(unknown_name(f"{target.arch} route", name, known))
    if "aiter_ck" in routes:  # It rounds in one way only.
        return [replace(p, rounding=Rounding(ties="away")) if p.op == "moe" else p for p in problems]
    return problems


def _show_record(record: dict[str, Any], unit: str) -> None:
    chosen, candidates = record["chosen"], record["candidates"]
    line = f"{shape_of(record)} {record['precision']}: {record['verdict']}" + " earlier" * (
        "resumed" in record
    )
    if chosen:
        times = ", ".join(f"{name} {figure(record[name]['us'])}" for name in ("before", "rule", "best"))
        line += f", {figure(chosen['us'])} {unit} ({times}; {len(candidates)} tried)"
        line += f": {describe_choice(chosen['route'], chosen['config'])}"
    show(line)
    _show_failures(candidates)


def _show_estimated(record: dict[str, Any]) -> None:
    candidates, chosen = record["candidates"], record["chosen"]
    verdict = record["verdict"] + " earlier" * ("resumed" in record)
    reasons = {
        "measured": "an estimate never displaces a measured row",
        "published": "a published row gives way only to a gain beyond the clock's error at p90",
        "estimated": "no gain is past --min-gain",
    }
    verdict += f", as {reasons[record['kept_source']]}" if record["kept_source"] else ""
    columns = "", "estimate, us", "VGPRs", "LDS bytes", "bound by", "route"
    table = plain_table("", *columns, left=columns[-2:])
    for place, entry in enumerate(each for each in candidates if each["us"]):
        roles = [r for r in ("chosen", "before", "rule") if record[r] and record[r].items() <= entry.items()]
        if roles or place < _CANDIDATES_SHOWN:
            sizes = str(entry["vgprs"]), str(entry["lds_bytes"])
            route = describe_choice(entry["route"], entry["config"])
            table.add_row(", ".join(roles), figure(entry["us"]), *sizes, entry["bound"], route)
    error = fp4gemm.sim.CLOCK_ERRORS[record["op"]]
    show(f"{shape_of(record)} {record['precision']}: {verdict}; {len(candidates)} estimated ({error})")
    if chosen:
        show(table)
    _show_failures(candidates)


def _show_failures(candidates: list[dict[str, Any]]) -> None:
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
            how = ", by estimate" * isinstance(run, EstimatedRun)
            show(
                f"{op} {precision}{how}: rule / best is {mean:.3f} in geomean, and {max(ratios):.2f} at most"
            )
    written = sum(record["verdict"] in ("added", "replaced") for record in records)
    show(f"rows {'that a real run would write' if run.dry_run else 'written'} to {run.table}: {written}")
    in_use = {path.resolve() for path in table_paths()}
    if written and not run.dry_run and run.table.resolve() not in in_use:
        show(f"To use them, set FP4GEMM_ROUTES to {run.table.resolve()}")
