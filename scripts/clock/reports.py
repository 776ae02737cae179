"""The launches that `fp4gemm report` timed on a gfx950, each beside its trace."""

from collections.abc import Iterator
from pathlib import Path

from fp4gemm.backends.route import Choice
from fp4gemm.routing.table.format import label, sizes_of
from fp4gemm.tools.estimate.calls import ARCH, dry_run
from fp4gemm.tools.report.running import kernels_digest, load_report
from fp4gemm.tools.report.steps import board_problems
from scripts.clock.published import Timing, take_traces


def report_timings(path: Path) -> Iterator[Timing]:
    report = load_report(path)
    if report["arch"] != ARCH:
        raise ValueError(f"{path} is of {report['arch']}, and the clock is {ARCH}'s")
    if report["kernels_sha256"] != kernels_digest():
        raise ValueError(f"{path} timed other kernels than this checkout's; its commit is {report['commit']}")
    for problem in board_problems(ARCH):
        timed, profiled = (
            report["steps"].get(f"{kind} {label(problem)}", {}) for kind in ("time", "launches")
        )
        if "route" in timed and (launches := profiled.get("launches")):
            traces = take_traces(dry_run(problem, Choice(timed["route"], timed["config"])))
            if len(traces) != len(launches):
                raise ValueError(
                    f"{path} has {len(launches)} launches for {label(problem)}, not {len(traces)}"
                )
            for launch, trace in zip(launches, traces, strict=True):
                yield Timing(tuple(sizes_of(problem).values()), launch["kernel"], launch["us"], [trace])
