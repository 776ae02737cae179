"""`fp4gemm bench`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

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
from fp4gemm.precision import PRECISIONS
from fp4gemm.problem import Problem
from fp4gemm.target import installed_version
from fp4gemm.tools.bench import report
from fp4gemm.tools.bench.comparison import FLOOR, OURS, Comparison
from fp4gemm.tools.bench.peers import peers_here
from fp4gemm.tools.bench.plots import check_plot_file, save_plot
from fp4gemm.tools.estimate.calls import ARCH
from fp4gemm.tools.harness.machine import describe_machine, gpu_target
from fp4gemm.tools.harness.shapes import SUITES, named_problems
from fp4gemm.tools.harness.timing import REPEATS
from fp4gemm.tools.harness.workers import DEFAULT_JOBS


def bench(
    suites: Annotated[
        list[str] | None,
        typer.Argument(help=f"Suites ({', '.join(SUITES)}), shapes (MxNxK) or CSV files. Default: contest."),
    ] = None,
    precision: Annotated[list[Precision] | None, typer.Option(help="Repeatable. Default: a4w4.")] = None,
    rotated: Annotated[bool, typer.Option("--rotated", help="Time rotated weights too.")] = False,
    invariant: Annotated[bool, typer.Option("--invariant", help="Time batch-invariant calls too.")] = False,
    portable: Portable = False,
    load: Annotated[list[Load] | None, typer.Option(help="Experts' load. Repeatable. Default: even.")] = None,
    tokens: Tokens = None,
    peers: Annotated[bool, typer.Option(help="Time the peers and the floor too.")] = True,
    stages: Annotated[bool, typer.Option("--stages", help="Also show the time of each launch.")] = False,
    hard_values: Annotated[
        bool, typer.Option("--hard-values", help="Also time ours on NaNs, dead rows and wide ranges.")
    ] = False,
    processes: Annotated[int, typer.Option(min=1, help="Take the median of this many processes.")] = 1,
    repeats: Annotated[int, typer.Option(min=1, max=1000, help="Timed calls in each process.")] = REPEATS,
    jobs: Jobs = None,
    timeout: Annotated[float, typer.Option(min=0.1, help="Seconds before a call counts as hung.")] = 60,
    json_file: Annotated[Path | None, typer.Option("--json", help="Save the results here.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the results in this .png, .svg or .pdf.")] = None,
    saved: Annotated[Path | None, typer.Option("--from", help="Show saved results. Needs no GPU.")] = None,
) -> None:
    """Time fp4gemm beside its peers and the floor, after checking every result."""
    check_writable(json_file, plot)
    if plot:
        check_plot_file(plot)
    if saved:
        results = _only(report.load_results(saved), suites)
    else:
        shapes = _shapes(suites or ["contest"], tokens, load or [Load.even])
        arch = gpu_target("bench").arch
        layout = timed_layout(arch, portable)
        found = (
            {name: peer.why_missing() for name, peer in peers_here().items()} | {FLOOR: None} if peers else {}
        )
        wanted = precision or [Precision.a4w4]
        variants = ["", *[" rotated"] * rotated, *[" invariant"] * invariant]
        ours = [each + variant for variant in variants for each in PRECISIONS if each in wanted]
        contenders = [*ours, *(name for name, why in found.items() if not why)]
        comparison = Comparison(
            contenders, repeats, processes, stages, jobs or DEFAULT_JOBS, timeout, arch == ARCH, hard_values
        )
        heading = _heading(comparison, {name: why for name, why in found.items() if why})

        def keep_so_far(records: list[report.Record]) -> None:
            if json_file:
                _save(_partial_file(json_file), heading | {"cut_short": True, "results": records})

        with progress_bars() as progress:
            prepared = [(suite, replace(problem, layout=layout), how) for suite, problem, how in shapes]
            results = heading | {"results": comparison.run(prepared, progress, keep_so_far)}
    if json_file:
        _save(json_file, results)
        if not saved:
            _partial_file(json_file).unlink()
    _show_results(results)
    if plot:
        save_plot(results, plot)
    if any(name in OURS for record in results["results"] for name in record["failures"]):
        raise typer.Exit(1)


def _shapes(names: list[str], tokens: str | None, loads: list[Load]) -> list[tuple[str, Problem, str]]:
    shapes = [
        (name if name in SUITES else f"{problem.op} shapes", replace(problem, precision="a4w4"), str(load))
        for name in names
        for problem in with_each_m(named_problems(name), tokens)
        for load in (loads if problem.op == "moe" else [Load.even])
    ]
    return list(dict.fromkeys(shapes))


def _partial_file(json_file: Path) -> Path:
    """A name of its own, so that a run which is stopped spoils no earlier results."""
    return json_file.with_name(f"{json_file.name}.partial")


def _save(path: Path, results: dict[str, Any]) -> None:
    save_json(path, results | {"summary": report.summarise(results)})


def _heading(comparison: Comparison, missing: dict[str, str]) -> dict[str, Any]:
    machine = describe_machine()
    for name in "fp4gemm", "humming-kernels", "amd-aiter":
        if version := installed_version(name):
            machine["versions"] += f" {name} {version}"
    return {
        "kind": "bench",
        "version": report.RESULTS_VERSION,
        **machine,
        "repeats": comparison.repeats,
        "processes": comparison.processes,
        "contenders": comparison.contenders,
        "missing": missing,
    }


def _only(results: dict[str, Any], suites: list[str] | None) -> dict[str, Any]:
    held = dict.fromkeys(record["suite"] for record in results["results"])
    for suite in suites or ():
        if suite not in held:
            raise ValueError(f"the saved results have no suite {suite!r}; they have {', '.join(held)}")
    return results | {
        "results": [record for record in results["results"] if record["suite"] in (suites or held)]
    }


def _show_results(results: dict[str, Any]) -> None:
    method = f"cold cache, median of {results['repeats']} calls"
    method += f", median of {results['processes']} processes" * (results["processes"] > 1)
    show(printable(f"{results['gpu']}; {results['versions']}; {method}") + "\n")
    for parts in (
        report.time_tables,
        report.hard_value_tables,
        report.stage_tables,
        report.estimate_tables,
        report.notes,
    ):
        for part in parts(results):
            show(part)
