"""`fp4gemm report`."""

import time
from pathlib import Path
from typing import Annotated, Any

import typer

from fp4gemm.cli.common import Jobs, check_writable, counted, printable, save_json, show
from fp4gemm.tools.bench.report import figure, plain_table
from fp4gemm.tools.harness.machine import default_device, describe_machine, gpu_target
from fp4gemm.tools.harness.workers import DEFAULT_JOBS
from fp4gemm.tools.report.running import heading, load_report, run_steps
from fp4gemm.tools.report.steps import SLOW_FACTOR, plan_steps


def report(
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to keep.")] = Path(
        "gpu-report.json"
    ),
    only: Annotated[
        list[str] | None, typer.Option(help="Run the steps whose names start so, such as time. Repeatable.")
    ] = None,
    timeout: Annotated[
        float,
        typer.Option(min=0.1, help=f"Seconds for a step; {SLOW_FACTOR} times that for entries and aiter."),
    ] = 120,
    jobs: Jobs = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Replace the file, and do not add to it.")] = False,
    saved: Annotated[Path | None, typer.Option("--from", help="Show a saved report. Needs no GPU.")] = None,
) -> None:
    """Time and check fp4gemm on this GPU, most valuable steps first, into one file that can be shared."""
    results = (
        load_report(saved) if saved else _run(output, only or [""], timeout, jobs or DEFAULT_JOBS, fresh)
    )
    _show_report(results)
    if not saved:
        show(f"The report is in {output}. It names no host or user.")
    raise typer.Exit(int(any("failure" in result for result in results["steps"].values())))


def _run(output: Path, prefixes: list[str], timeout: float, jobs: int, fresh: bool) -> dict[str, Any]:
    check_writable(output)
    target, device = gpu_target("report"), default_device().type
    steps = list(plan_steps(target, device, timeout))
    for prefix in prefixes:
        if not any(step.name.startswith(prefix) for step in steps):
            kinds = ", ".join(dict.fromkeys(step.name.split()[0] for step in steps))
            raise ValueError(f"no step's name starts with {prefix!r}; here they start with {kinds}")
    results: dict[str, Any] = heading(target, describe_machine()["gpu"]) | {"steps": {}}
    if output.exists() and not fresh:
        earlier = load_report(output)
        if earlier | {"steps": {}} != results:
            raise ValueError(
                f"{output} is of another GPU or other versions; name another file, or pass --fresh"
            )
        results = earlier
    done = {name for name, result in results["steps"].items() if not {"failure", "not_run"} & result.keys()}
    steps = [step for step in steps if step.name.startswith(tuple(prefixes)) and step.name not in done]
    save_json(output, results)
    began, ended = time.monotonic(), set()
    for step, result in run_steps(steps, target, device, timeout, jobs):
        results["steps"][step.name] = result
        save_json(output, results)
        name = step.name + ", again and alone" * (step.name in ended)
        ended.add(step.name)
        show(f"[{len(ended)}/{len(steps)}, {time.monotonic() - began:.0f} s] {name}: {_outcome(result)}")
    return results


def _outcome(result: dict[str, Any]) -> str:
    if "failure" in result:
        return f"FAILED, {printable(result['failure'][-300:])}"
    if "not_run" in result:
        return f"not run, as {printable(result['not_run'])}"
    return f"{figure(result['us'])} us" if "us" in result else "passed"


def _show_report(results: dict[str, Any]) -> None:
    steps, versions = results["steps"], (f"{name} {v}" for name, v in results["versions"].items() if v)
    show(printable(f"{results['gpu']}; {', '.join(versions)}; commit {results['commit'] or 'unknown'}"))
    beside = [kind for kind in ("estimate", "aiter") if any(name.startswith(kind) for name in steps)]
    table = plain_table("The boards' shapes (us, cold cache)", "shape", "route", "measured", *beside)
    for shape in (name.removeprefix("time ") for name in steps if name.startswith("time ")):
        times = (figure(steps.get(f"{kind} {shape}", {}).get("us")) for kind in ("time", *beside))
        table.add_row(printable(shape), printable(steps[f"time {shape}"].get("route", "-")), *times)
    if table.row_count:
        show(table)
    failed, not_run = ([name for name in steps if key in steps[name]] for key in ("failure", "not_run"))
    for name in not_run + failed:
        show(f"{printable(name)}: {_outcome(steps[name])}")
    show(f"{counted(len(steps), 'step')}: {len(failed)} failed, and {len(not_run)} not run")
