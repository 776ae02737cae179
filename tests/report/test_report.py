"""`fp4gemm report`. Its steps run on the GPU, or else on the CPU with a stand-in for the timer."""

import json
import platform
from importlib import import_module
from pathlib import Path

import pytest
import torch

import fp4gemm
from fp4gemm import Rounding
from fp4gemm.backends.registry import named_target
from fp4gemm.format.rounding import encode_blocks
from fp4gemm.tools.harness.cases import WrongResultError
from fp4gemm.tools.report import assumptions, running, steps
from scripts.clock.reports import report_timings
from tests.cli.invoke import invoke
from tests.docs.reading import find_subcommand
from tests.report.planted import plant

FILE = Path("gpu-report.json")
FIRST = "time 4x2880x512"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    plant(monkeypatch.setattr)
    monkeypatch.chdir(tmp_path)
    return import_module("fp4gemm.cli.report")


def saved():
    return json.loads(FILE.read_bytes())


@pytest.mark.slow
def test_a_hanging_route_and_a_wrong_one_are_named_and_cost_nothing_else(machine):
    invoke(f"report --only '{FIRST}'")
    routes = [f"route linear {name}" for name in ("hangs", "wrong", "sound")]
    invoke(f"report --only '{routes[0]}' --timeout 4", 1)
    output = invoke(f"report --only '{FIRST}' --only '{routes[1]}' --only '{routes[2]}' --jobs 2", 1)
    timed, hung, wrong, sound = (saved()["steps"][name] for name in (FIRST, *routes))
    assert timed["us"] > 0 and len(sound["checked"]) == 6
    assert hung["failure"] == "hang: no result in 4 s" and wrong["failure"].startswith("wrong: on 3x512x1024")
    assert "route linear hangs: FAILED" in output and "route linear wrong: FAILED" in output
    assert "[2/2" in output and f"] {FIRST}" not in output  # the timing was kept, and not made again
    assert "4 steps: 2 failed" in invoke(f"report --from {FILE}", 1)


@pytest.mark.parametrize(
    ("failures", "again"),
    [
        ({"a": "hang: ", "b": "crash: "}, {"b"}),
        ({"a": "hang: ", "b": "hang: "}, {"a", "b"}),
        ({"t": "crash: "}, set()),
    ],
)
def test_a_step_that_failed_beside_others_is_tried_alone(monkeypatch, failures, again):
    def run_step(step, timeout, setup):
        return step, {"failure": failures[step.name]} if step.name in failures else {}

    monkeypatch.setattr(running, "_run_step", run_step)
    timed = steps.Step("t", print, (), True, steps.board_problems("cpu")[0])
    planned = [timed, *(steps.Step(name, print, ()) for name in "abc")]
    names = [step.name for step, _ in running.run_steps(planned, named_target("cpu"), "cpu", 1, jobs=3)]
    assert names[0] == "t" and set(names[1:4]) == set("abc") and sorted(names[4:]) == sorted(again)


def test_it_is_saved_as_it_goes_and_never_replaces_another_machines(machine, monkeypatch):
    def run_steps(planned, *settings):
        yield planned[0], {"us": 1.0, "seconds": 0}
        raise KeyboardInterrupt

    monkeypatch.setattr(machine, "run_steps", run_steps)
    invoke("report", 130)
    assert list(saved()["steps"]) == [FIRST] and saved()["versions"]["torch"] == torch.__version__
    FILE.write_text(other := json.dumps(saved() | {"gpu": "another"}))
    assert "pass --fresh" in invoke("report", 1) and FILE.read_text() == other
    assert "here they start with time" in invoke("report --only tim3", 1)


def test_messages_lose_their_host_user_and_folders(monkeypatch):
    monkeypatch.setattr(platform, "node", lambda: "node7.lab.example")
    monkeypatch.setenv("LOGNAME", "jo")
    text = "jo@node7: '/scratch/jo_2/cache/k.hsaco' failed on node7.lab.example; gate/up is major"
    assert running.anonymous(text) == "USER@HOST: '.../k.hsaco' failed on HOST; gate/up is major"


def test_an_mi355x_gets_every_kind_of_step_in_order_of_worth():
    planned = list(steps.plan_steps(named_target("gfx950"), "cuda", 1))
    names, builds_aiter = [step.name for step in planned], [step.slow for step in planned[:13]]
    kinds = list(dict.fromkeys(name.split()[0] for name in names))
    assert kinds == ["time", "estimate", "entry", "route", "assumption", "launches", "aiter"]
    assert {"route linear hip_asm", "route moe aiter_ck", "route linear blas portable"} <= set(names)
    assert len(set(names)) == len(names) and builds_aiter == sorted(builds_aiter)
    for words in steps.entry_commands("gemm", Path("entry.py"), 1):
        command, arguments = find_subcommand(words)
        command.make_context("fp4gemm", arguments)


@pytest.mark.sim
@pytest.mark.parametrize(
    "name", [name for name in assumptions.ASSUMPTIONS if "FP8 c" in name or "LDS" in name]
)
def test_the_simulator_meets_an_assumption(name):
    """The others are run below, and by tests/gfx950/test_primitives.py."""
    with fp4gemm.sim.gfx950():
        assumptions.ASSUMPTIONS[name]("cpu")


@pytest.mark.sim
def test_a_chip_that_rounds_ties_otherwise_is_caught(monkeypatch):
    monkeypatch.setattr(assumptions, "encode_blocks", lambda x, _: encode_blocks(x, Rounding(ties="away")))
    with fp4gemm.sim.gfx950():
        assumptions.ASSUMPTIONS["FP4 conversion, ties away"]("cpu")
        with pytest.raises(WrongResultError, match=r"blocks of torch\.bfloat16 differ"):
            assumptions.ASSUMPTIONS["FP4 conversion, ties to even"]("cpu")


@pytest.mark.sim
def test_the_clocks_fit_reads_a_report(tmp_path):
    target, [_, problem, *_] = named_target("gfx950"), steps.board_problems("gfx950")
    choice, path = fp4gemm.resolve(problem, "gfx950"), tmp_path / "r.json"
    results = {
        "time 16x2112x7168": {"route": choice.route, "config": choice.config},
        "launches 16x2112x7168": {"launches": [{"kernel": "gemm", "us": 5.0}, {"kernel": "sum", "us": 3.0}]},
    }
    path.write_text(json.dumps(running.heading(target, "MI355X") | {"steps": results}))
    assert [(each.kernel, each.us, len(each.traces)) for each in report_timings(path)] == [
        ("gemm", 5.0, 1),
        ("sum", 3.0, 1),
    ]
    assert steps._estimate(problem, target)["us"] == round(fp4gemm.estimate(problem).us, 2)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"kernels_sha256": "0"}))
    with pytest.raises(ValueError, match="timed other kernels"):
        list(report_timings(path))
