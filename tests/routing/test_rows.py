"""Tests made from routes.yaml: adding a row adds its tests."""

from dataclasses import replace

import pytest
import torch

import fp4gemm
from fp4gemm.backends.portable.routes import PORTABLE
from fp4gemm.backends.registry import named_target
from fp4gemm.problem import chunk_tokens
from fp4gemm.routing.router import decide
from fp4gemm.routing.table.checks import route_of
from fp4gemm.routing.table.files import SHIPPED_TABLE, read_rows, shipped_rows
from fp4gemm.routing.table.ranges import describe_sizes
from fp4gemm.target import target_of
from fp4gemm.tools.harness.cut_down import check_trial, cut_trials, row_choices

ROWS = shipped_rows()


def each_row(wanted=lambda row: True):
    rows = list(filter(wanted, ROWS))
    names = [f"{r.arch} {r.precision} {describe_sizes(r.sizes)} {r.route}".replace(" ", "-") for r in rows]
    return pytest.mark.parametrize("row", rows, ids=names)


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


@pytest.mark.sim
@each_row(lambda row: row.arch == "gfx950" and row.route != "aiter_ck")
def test_one_bad_row_in_the_simulator(row):
    for problem, choice in cut_trials(row_choices(row) + choices_just_outside(row), row.arch):
        with fp4gemm.sim.gfx950() as run:
            check_trial(problem, choice)
        assert run.instructions.mfma


@each_row(lambda row: row.arch == "sm_90")
def test_sm_90_row_compiles(row):
    for problem, choice in row_choices(row):
        binaries = route_of(row).precompile(problem, choice.config)
        assert {binary[:4] for binary in binaries.values()} == {b"\x7fELF"}


@pytest.mark.gpu
@each_row()
def test_one_bad_row_on_a_gpu(row):
    """A row of this GPU runs at full size. Another's runs cut down, in portable form, if it has one."""
    if row.arch == target_of(torch.device("cuda")).arch:
        trials = row_choices(row) + choices_just_outside(row)
    elif row.arch == "gfx950" and PORTABLE.find(row.op, row.route):
        trials = [(p, replace(c, form="portable")) for p, c in cut_trials(row_choices(row), row.arch)]
    else:
        pytest.skip(f"this row needs {row.arch}")
    for problem, choice in trials:
        check_trial(problem, choice, "cuda")
