"""Tests made from routes.yaml: adding a row adds its tests.

Select one row's by the words of its name: `pytest tests/routing/test_rows.py --true-size -k n5120`.
"""

import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import fp4gemm
from fp4gemm.backends.registry import named_target
from fp4gemm.problem import chunk_tokens
from fp4gemm.routing.router import decide
from fp4gemm.routing.table.checks import route_of
from fp4gemm.routing.table.files import SHIPPED_TABLE, read_rows, shipped_rows
from fp4gemm.sim.hazards import has_reported_erratum
from fp4gemm.target import target_of
from fp4gemm.tools.harness.cut_down import check_trial, row_choices, simulated_trials

ROWS = shipped_rows()


def name_of(row):
    """Such as gfx950-a4w4-m1to8-n2880-k512-direct. `-k` takes no equals sign."""
    sizes = (f"{name}{low}" + f"to{high}" * (high != low) for name, (low, high) in row.sizes.items())
    return "-".join([row.arch, row.precision, *sizes, row.route])


def each_row(wanted=lambda row: True):
    return pytest.mark.parametrize("row", list(filter(wanted, ROWS)), ids=name_of)


def simulated(row):
    return row.arch == "gfx950" and row.route != "aiter_ck"


def check_in_the_simulator(trials):
    for trial in trials:
        with fp4gemm.sim.gfx950() as run:
            check_trial(trial.problem, trial.choice)
        assert run.instructions.mfma
        assert not any(has_reported_erratum(launch.kernel.lines) for launch in run.launches)


def choices_just_outside(row):
    """What the rule picks one M past each end of the row. Where that M has a row, its own tests run it."""
    most = chunk_tokens(row.sizes["top_k"][1]) if row.op == "moe" else 1 << 20
    low, high = row.sizes["m"]
    beside = {
        replace(p, m=m): None for p, _ in row_choices(row) for m in (low - 1, high + 1) if 1 <= m <= most
    }
    decisions = ((problem, decide(problem, named_target(row.arch), ROWS)) for problem in beside)
    return [(problem, decision.choice) for problem, decision in decisions if decision.row is None]


def test_the_shipped_table_has_no_faults():
    assert read_rows(SHIPPED_TABLE) == ROWS


def test_the_shipped_table_has_short_lines_and_names_each_machine_once():
    text = SHIPPED_TABLE.read_text()
    assert max(map(len, text.splitlines())) <= 130
    machines = {(row.measurement["gpu"], row.measurement["versions"]) for row in ROWS if row.measurement}
    assert text.count("gpu:") == text.count("versions:") == len(machines)


@each_row()
def test_the_router_takes_the_row_at_its_corners(row):
    choices = row_choices(row)
    assert {problem.m for problem, _ in choices} >= {row.sizes["m"][0]}
    for problem, choice in choices:
        assert fp4gemm.resolve(problem, row.arch) == choice
    assert row.measurement.keys() == ({"us", "gpu", "versions"} if row.source == "measured" else set())


def test_k_selects_one_rows_tests():
    row = next(row for row in ROWS if simulated(row))
    command = [sys.executable, "-m", "pytest", __file__, "--collect-only", "-q", "-k", name_of(row)]
    listed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert set(re.findall(r"\[(.*)\]", listed)) == {name_of(row)} and "in_the_simulator" in listed


@pytest.mark.sim
@pytest.mark.parametrize(
    "row",
    [pytest.param(row, marks=[pytest.mark.true_size] * (row.op == "moe")) for row in ROWS if simulated(row)],
    ids=name_of,
)
def test_one_bad_row_in_the_simulator(row):
    trials = simulated_trials(row_choices(row) + choices_just_outside(row), row.arch)
    check_in_the_simulator(trials)
    if cut := [str(trial) for trial in trials if trial.is_cut_down]:
        pytest.skip(f"right as far as the simulator can afford: {', '.join(cut)}")


@pytest.mark.sim
@each_row(lambda row: simulated(row) and row.op == "moe")
def test_a_moe_row_cut_down_in_the_simulator(row):
    """It takes seconds, where the test above takes a minute."""
    check_in_the_simulator(simulated_trials(row_choices(row), row.arch, quick=True))


def test_only_what_the_simulator_cannot_afford_is_cut_down_and_says_so():
    def trials(problem, **options):
        choices = [(problem, fp4gemm.resolve(problem, "gfx950"))]
        return [str(trial) for trial in simulated_trials(choices, "gfx950", **options)]

    layer = fp4gemm.LinearProblem(8192, 8192, 8192, layout="aiter")
    assert trials(layer) == ["8192x8192x8192"]
    assert trials(replace(layer, m=20000)) == ["4896x8192x8192 (cut down from 20000x8192x8192)"]
    assert trials(layer, quick=True) == ["256x256x8192 (cut down from 8192x8192x8192)"]
    experts = fp4gemm.MoeProblem(16, 2048, 7168, 384, 8, layout="aiter")
    assert ["cut down" in trial for trial in trials(experts)] == [True, True]


@each_row(lambda row: row.arch == "sm_90")
def test_sm_90_row_compiles(row):
    for problem, choice in row_choices(row):
        binaries = route_of(row).precompile(problem, choice.config)
        assert {binary[:4] for binary in binaries.values()} == {b"\x7fELF"}


@pytest.mark.gpu
@each_row()
def test_one_bad_row_on_a_gpu(row):
    """Another GPU would run other kernels under the row's name, and say nothing of the row."""
    if row.arch != target_of(torch.device("cuda")).arch:
        pytest.skip(f"this row needs {row.arch}")
    for problem, choice in row_choices(row) + choices_just_outside(row):
        check_trial(problem, choice, "cuda")
