"""The commands that show estimates, and tune by them."""

import json
import re
from importlib import import_module
from pathlib import Path

import pytest
import torch

import fp4gemm
from fp4gemm import Choice, LinearProblem
from fp4gemm.backends.gfx950.routes import GFX950
from fp4gemm.backends.registry import named_target
from fp4gemm.routing.recording import note_decision
from fp4gemm.routing.router import decide
from fp4gemm.routing.table.files import read_rows
from fp4gemm.tools.bench import comparison
from fp4gemm.tools.bench.comparison import Comparison
from fp4gemm.tools.estimate.simulator import simulator
from fp4gemm.tools.harness.cases import WrongResultError
from fp4gemm.tools.harness.workers import CallFailedError, Worker
from fp4gemm.tools.leaderboard import checking
from fp4gemm.tools.leaderboard.boards import BOARDS, GEMM_BOARD, cut_down
from fp4gemm.tools.leaderboard.inputs import blank_input, draw_trial
from fp4gemm.tools.tune import estimated
from tests.cli.invoke import invoke

pytestmark = pytest.mark.sim

SHAPE = "m: 256, n: 4096, k: 2048"
TUNE = "tune 256x4096x2048 --estimate --route hip_asm --table t.yaml --jobs 1"
ERROR = r"the clock's error is \d+% in the median and \d+% at p90"
BEST, NEAR, FAR = "32x128", "64x128", "256x256"


def table(name, *rows):
    Path(name).write_text("version: 1\ngfx950:\n  linear:\n" + "".join(f"    - {{{row}}}\n" for row in rows))
    return Path(name).read_text()


def asm_row(tile, source, shape=SHAPE):
    return f"{shape}, route: hip_asm, config: {{tile: {tile}}}, source: {source}"


def tiles():
    return [(row.sizes["m"], row.config["tile"], row.source) for row in read_rows(Path("t.yaml"))]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def rule_of_hip_asm(monkeypatch):
    """The rule's choice always takes part in a search, and these tests compare hip_asm's tiles alone."""
    monkeypatch.setitem(GFX950.rules, "linear", lambda problem, target: ("hip_asm", "two_pass"))


@pytest.fixture
def no_workers(monkeypatch):
    """Runs a worker's calls here, where kernels are already loaded, and each estimate only once."""

    def call(self, function, *arguments, timeout):
        try:
            return function(*arguments)
        except WrongResultError as error:
            raise CallFailedError("wrong", str(error)) from None

    monkeypatch.setattr(Worker, "call", call)
    monkeypatch.setattr(estimated, "_estimate", remembered_estimate)


ESTIMATES, estimate_afresh = {}, estimated._estimate


def remembered_estimate(trial, load):
    return ESTIMATES.get(trial) or ESTIMATES.setdefault(trial, estimate_afresh(trial, load))


def test_explain_shows_each_launchs_estimate_and_bound():
    command = "routes explain 256 4096 2048 --arch gfx950"
    text, answer = invoke(command), json.loads(invoke(f"{command} --json"))
    expected = fp4gemm.estimate(LinearProblem(256, 4096, 2048))
    assert re.search(rf"estimate: {expected.us:.1f} us \({ERROR}\)", text)
    for shown, kernel in zip(answer["kernels"], expected.kernels, strict=True):
        assert (shown["estimate"]["us"], shown["estimate"]["bound"]) == (round(kernel.us, 2), kernel.bound)
        assert f"bound by {kernel.bound}" in text
    assert answer["estimate"]["error"] == expected.error._asdict()


def test_diff_shows_estimate_registers_and_lds_on_both_sides():
    table("old.yaml", asm_row(FAR, "estimated"))
    table("new.yaml", asm_row(BEST, "estimated"))
    text, [change] = (
        invoke("routes diff old.yaml new.yaml"),
        json.loads(invoke("routes diff old.yaml new.yaml --json")),
    )
    old, new = (
        fp4gemm.estimate(LinearProblem(256, 4096, 2048), Choice("hip_asm", {"tile": tile})).us
        for tile in (FAR, BEST)
    )
    assert [change[side]["estimate"]["us"] for side in ("old", "new")] == [round(old, 2), round(new, 2)]
    assert re.search(rf"256x4096x2048 a4w4 \| +- \| {old:.1f} ", text)
    assert re.search(rf"\+ \| {new:.1f} \(-\d+%\)", text) and re.search(ERROR, text)
    assert len(re.findall(r"\| +512 \| +163840 \|", text)) == 2


def test_diff_still_compares_a_broken_old_row_and_says_what_it_left_out():
    table("old.yaml", asm_row("1x1", "estimated"))
    table("new.yaml", asm_row(BEST, "estimated"), asm_row(FAR, "estimated", "m: 512, n: 4096, k: 2048"))
    assert re.search(r"- \| none .*tile is '1x1'", invoke("routes diff old.yaml new.yaml"))
    assert "1 more have no estimate" in invoke("routes diff old.yaml new.yaml --estimates 1")


@pytest.mark.slow
def test_tune_writes_an_estimated_row_with_no_gpu():
    text = invoke(f"{TUNE} --json results.json")
    assert tiles() == [((256, 256), BEST, "estimated")] and "us:" not in Path("t.yaml").read_text()
    assert re.search(ERROR, text) and text.count("| hip_asm {tile:") == 5
    assert json.loads(Path("results.json").read_bytes())["times"].startswith("estimates, not measurements")


@pytest.mark.parametrize(
    ("tile", "source", "displaced"),
    [
        (FAR, "measured", False),
        (FAR, "published", True),
        (NEAR, "published", False),
        (NEAR, "estimated", True),
    ],
)
def test_what_an_estimate_displaces(no_workers, tile, source, displaced):
    before = table("t.yaml", asm_row(tile, source))
    text = invoke(TUNE)
    if displaced:
        assert tiles() == [((256, 256), BEST, "estimated")]
    else:
        assert Path("t.yaml").read_text() == before and re.search(f"kept, as .* {source} row", text)


def test_a_measured_row_that_this_call_passes_over_is_kept_too(no_workers):
    before = table("t.yaml", f"{SHAPE}, route: direct, source: measured")
    assert "kept" in invoke(TUNE) and Path("t.yaml").read_text() == before


def test_cover_stops_short_of_a_timed_row(no_workers):
    table("t.yaml", asm_row(FAR, "measured", "m: 200, n: 4096, k: 2048"))
    invoke(f"{TUNE} --cover")
    assert tiles() == [((200, 200), FAR, "measured"), ((256, 256), BEST, "estimated")]
    table("t.yaml", asm_row(FAR, "estimated", "m: 200, n: 4096, k: 2048"))
    invoke(f"{TUNE} --cover")
    assert tiles() == [((129, 256), BEST, "estimated")]


@pytest.mark.parametrize("order", [1, -1])
def test_the_row_for_a_recorded_miss_serves_every_call_of_its_shape(no_workers, monkeypatch, order):
    """hip_asm is the fastest for this shape, and takes no bias."""
    calls = [LinearProblem(2048, 2880, 4096, layout="aiter", bias=bias) for bias in (torch.bfloat16, None)]
    monkeypatch.setenv("FP4GEMM_MISSES", "misses.csv")
    for call in calls[::order]:
        note_decision(call, named_target("gfx950"), decide(call, named_target("gfx950"), ()), forced=False)
    monkeypatch.delenv("FP4GEMM_MISSES")
    monkeypatch.setattr(estimated, "check_trial", lambda problem, choice: None)
    invoke("tune misses.csv --estimate --route hip_asm --rounds 0 --table t.yaml --jobs 1")
    [row] = read_rows(Path("t.yaml"))
    assert [decide(call, named_target("gfx950"), [row]).row for call in calls] == [row, row]


def test_a_winner_that_is_wrong_in_the_simulator_is_not_written(no_workers, monkeypatch):
    def check(problem, choice):
        if choice.config["tile"] == BEST:
            raise WrongResultError("it is off")

    monkeypatch.setattr(estimated, "check_trial", check)
    assert f"{BEST}}} lost: wrong: it is off" in invoke(TUNE)
    assert tiles()[0][1] != BEST


def test_bench_on_gfx950_puts_the_estimate_beside_each_time(no_workers, monkeypatch):
    """The machine is a stand-in that takes 10 us; the estimate is the real one."""
    bench = import_module("fp4gemm.cli.bench")
    monkeypatch.setattr(bench, "gpu_target", lambda command: named_target("gfx950"))
    monkeypatch.setattr(bench, "describe_machine", lambda: {"gpu": "Fake", "versions": ""})
    monkeypatch.setattr(Comparison, "_target", named_target("gfx950"))
    monkeypatch.setattr(Comparison, "_compile", lambda *arguments: None)
    monkeypatch.setattr(comparison, "time_entry", lambda *arguments: 10.0)
    with simulator():  # which has aiter
        text = invoke("bench 256x4096x2048 --no-peers --json b.json")
    us = round(fp4gemm.estimate(LinearProblem(256, 4096, 2048)).us, 2)
    assert re.search(rf"256x4096x2048 a4w4 \| +10.00 \| +{us:.2f} \| +[+-]\d+% ", text) and re.search(
        ERROR, text
    )
    assert text.endswith(invoke("bench --from b.json"))


SUBMISSION = """#!POPCORN leaderboard amd-mxfp4-mm
import torch
from aiter import gemm_a4w4_asm

def custom_kernel(data):
    a, _, _, weight, scales = data
    codes, out = a.view(torch.uint8)[:, : a.shape[1] // 2], a.new_empty(len(a), len(weight))
    name = "_ZN5aiter41f4gemm_bf16_per1x32Fp4_BpreShuffle_32x128E"
    return gemm_a4w4_asm(codes, weight, scales, scales, out, name)
"""


@pytest.mark.slow
def test_submission_check_estimates_each_launch_at_full_size():
    lines = []
    checking._report_estimates(SUBMISSION, GEMM_BOARD, lines.append)
    text = "\n".join(lines)
    assert text.count("us, bound by") == len(re.findall(ERROR, text)) == 6 and "not a score" in text
    [us] = re.findall(r"M=64 N=7168 K=2048, estimate: ([\d.]+) us", text)
    assert float(us) == pytest.approx(6.81, rel=0.2)  # aiter's published time


@pytest.mark.parametrize("board", BOARDS.values(), ids=BOARDS)
def test_a_blank_input_is_shaped_as_the_boards_is(board):
    def described(data):
        return [(part.shape, part.dtype) if torch.is_tensor(part) else part for part in data]

    problem = cut_down(board.benchmarks[0])
    assert described(blank_input(problem)) == described(draw_trial(problem, torch.device("cpu"), 0).data)
