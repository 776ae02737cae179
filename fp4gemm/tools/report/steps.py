"""A report's steps, most valuable first. Each function here runs in a process of its own."""

import importlib.util
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fp4gemm.backends.route import Choice
from fp4gemm.format.rounding import Rounding
from fp4gemm.format.tensor import prepared_layout
from fp4gemm.ops.planning import decide_here
from fp4gemm.problem import LinearProblem, MoeProblem, Problem
from fp4gemm.routing.router import decide, routes_for, why_unusable
from fp4gemm.routing.table.files import active_rows, overlay_path
from fp4gemm.routing.table.format import label
from fp4gemm.target import Target
from fp4gemm.tools.bench import comparison
from fp4gemm.tools.bench.comparison import Entry
from fp4gemm.tools.estimate.calls import ARCH, dry_run
from fp4gemm.tools.harness.cases import Case, WrongResultError
from fp4gemm.tools.harness.timing import REPEATS
from fp4gemm.tools.leaderboard.boards import BOARDS
from fp4gemm.tools.report.assumptions import ASSUMPTIONS

Result = dict[str, Any]
SLOW_FACTOR = 5
_AWAY = Rounding(ties="away")
# Few tokens, many in whole tiles, and many in ragged ones. A route gets the first and last that it takes.
_TRIALS: dict[str, list[Problem]] = {
    "linear": [
        LinearProblem(3, 512, 1024),
        LinearProblem(300, 1024, 2048),
        LinearProblem(200, 1000, 2880, bias=torch.bfloat16),
    ],
    "moe": [
        MoeProblem(5, 256, 512, 8, 2, rounding=_AWAY),
        MoeProblem(300, 256, 512, 9, 3, rounding=_AWAY),
        MoeProblem(300, 288, 608, 9, 3, gate_up_bias=torch.bfloat16, down_bias=torch.bfloat16),
    ],
}


class Step(NamedTuple):
    name: str  # its kind, and then what it is of
    function: Callable[..., Result | None]
    arguments: tuple[Any, ...]
    # It may have to build aiter, or a whole entry, so it gets SLOW_FACTOR times the timeout.
    slow: bool = False
    # The shape that it times. Such a step has the GPU to itself.
    timed: Problem | None = None


def board_problems(arch: str) -> list[Problem]:
    layout = prepared_layout(arch)
    return [replace(problem, layout=layout) for board in BOARDS.values() for problem in board.benchmarks]


def plan_steps(target: Target, device: str, timeout: float) -> Iterator[Step]:
    """This imports no aiter and compiles nothing, so it cannot hang."""
    rows, on_gfx950 = active_rows(overlay_path()), target.arch == ARCH
    needy = {p: bool(decide(p, target, rows).route.needs) for p in board_problems(target.arch)}
    problems = sorted(needy, key=needy.__getitem__)
    yield from (Step(f"time {label(p)}", _time, (p, target, device), needy[p], p) for p in problems)
    if on_gfx950:
        yield from (Step(f"estimate {label(p)}", _estimate, (p, target), needy[p]) for p in problems)
    yield from (Step(f"entry {key}", _check_entry, (key, timeout), slow=True) for key in BOARDS)
    for op in _TRIALS:
        for place, route in enumerate(routes_for(op, target.arch)):
            if route.name != "torch":
                name = f"route {op} {route.name}" + " portable" * (route.form == "portable")
                yield Step(name, _check_route, (op, place, target, device), bool(route.needs))
    if on_gfx950:
        yield from (Step(f"assumption {name}", check, (device,)) for name, check in ASSUMPTIONS.items())
        yield from (Step(f"launches {label(p)}", _launches, (p, device), needy[p], p) for p in problems)
        yield from (Step(f"aiter {label(p)}", _time_aiter, (p, device), True, p) for p in problems)


def _time(problem: Problem, target: Target, device: str) -> Result:
    us = comparison.time_entry(Entry(problem, "even", problem.precision), device, REPEATS)
    choice = decide_here(problem, target).choice
    return {"us": round(us, 3), "route": choice.route, "config": choice.config}


def _estimate(problem: Problem, target: Target) -> Result:
    try:
        run = dry_run(problem, decide_here(problem, target).choice)
    except ImportError as error:
        return {"not_run": str(error)}
    return {"us": round(run.estimate.us, 2)}


def _launches(problem: Problem, device: str) -> Result:
    return {"launches": comparison.profile_entry(Entry(problem, "even", problem.precision), device)}


def _time_aiter(problem: Problem, device: str) -> Result:
    if reason := comparison.peers_here()["aiter"].why_missing():
        return {"not_run": reason}
    return {"us": round(comparison.time_entry(Entry(problem, "even", "aiter"), device, REPEATS), 3)}


def entry_commands(board: str, file: Path, timeout: float) -> list[list[str]]:
    """The check's own limit comes before the step's, so that it ends a hanging kernel's process itself."""
    options = ["--time-limit", str(math.ceil(timeout * (SLOW_FACTOR - 1)))]
    options += [] if importlib.util.find_spec("kernelguard") else ["--no-kernelguard"]
    return [["submission", "build", board, "-o", str(file)], ["submission", "check", str(file), *options]]


def _check_entry(board: str, timeout: float) -> Result:
    """By the commands themselves, which start workers of their own."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryDirectory() as folder:
        for command in entry_commands(board, Path(folder, f"{board}.py"), timeout):
            ended = subprocess.run(
                [sys.executable, "-m", "fp4gemm", *command], env=environment, capture_output=True, text=True
            )
            if ended.returncode:
                raise WrongResultError(f"{ended.stdout[-4000:]}{ended.stderr[-1000:]}")
    return {"output": ended.stdout.splitlines()[-1]}  # the verdict alone: its times are of a shared GPU


def _check_route(op: str, place: int, target: Target, device: str) -> Result:
    route = routes_for(op, target.arch)[place]
    if reason := next(filter(None, (need.why_missing() for need in route.needs)), None):
        return {"not_run": reason}
    prepared = prepared_layout(target.arch)
    layout, checked = prepared if prepared in route.supports["layout"] else "plain", []
    for precision in route.supports["precision"]:
        trials = [replace(trial, precision=precision, layout=layout) for trial in _TRIALS[op]]
        taken = [trial for trial in trials if not why_unusable(route, {}, trial, target)]
        for trial in dict.fromkeys(taken[:1] + taken[-1:]):
            checked.append(f"{label(trial)} {precision}")
            try:
                Case(trial, device).check(precision, Choice(route.name, form=route.form))
            except WrongResultError as error:
                raise WrongResultError(f"on {checked[-1]}, {error}") from None
    return {"checked": checked} if checked else {"not_run": "it takes none of the trial shapes"}
