"""Bugs that a cut-down shape hides, planted in the built files. Each must fail at the true size."""

import re

import pytest

from fp4gemm.tools.leaderboard.boards import BOARDS
from fp4gemm.tools.leaderboard.harness import board_cases, run_cases
from fp4gemm.tools.leaderboard.trials import SubmissionFailed, TrialSettings
from tests.leaderboard.invoke import check, edited

pytestmark = [pytest.mark.sim, pytest.mark.true_size]

WRONG = "elements are off"
# Name -> the board, the benchmark shapes that show it, the report, and each (right, wrong) text.
BUGS = {
    "the tile mapping wraps": ("gemm", [2], WRONG, (" + program // dies\n", " + program // dies % 16\n")),
    "the weights' offset has 22 bits": (
        "gemm", [1], WRONG, ("w[0] + row * (loop.k // 2)", "w[0] + (row * (loop.k // 2) & 0x3FFFFF)"),
    ),
    "a store's offset has 16 bits": (
        "gemm", [4], WRONG, ("(rows * stride + columns), tile", "(rows * stride + columns & 0xFFFF), tile"),
    ),
    "the partial sums' buffer is short": (
        "gemm", [1], "OutOfBounds", ("x.new_empty(splits, m, n,", "x.new_empty(splits, m, min(n, 2048),"),
    ),
    "the sum's grid is capped": (
        "gemm", [1], WRONG, ("(ceil_div(m * n, _SUM_BLOCK.value),)", "(min(ceil_div(m * n, 256), 128),)"),
    ),
    "the second band of tiles starts too early": (
        "gemm", [5], WRONG, ("return (top + tile - column", "return (top // 2 + tile - column"),
    ),
    "a kernel for one exact shape is wrong": (
        "gemm", [3], WRONG,
        ("out = a.new_empty(m, n)\n", "out, a = a.new_empty(m, n), a.flip(0) if n == 2880 else a\n"),
    ),
    "a buffer is sized by the first shape": (
        "gemm", [0, 2], "exception",
        ("out = a.new_empty(m, n)\n",
         "out = globals().setdefault('OUT', a.new_empty(max(m * n, 1 << 15)))[: m * n].view(m, n)\n"),
    ),
    "the ring refills the step that it has": (
        "moe", [3], WRONG, ("_fetch(operands, at, step + stages,", "_fetch(operands, at, step,"),
    ),
    "the ring refills with no barrier": (
        "moe", [3], "MissingBarrier",
        ("            cdna4.async_copy.wait_group(stages - 1)\n            _fetch", "            _fetch"),
    ),
    "an expert's id has 8 bits": (
        "moe", [0], WRONG, ("return low >> 16,", "return low >> 16 & 255,"),
    ),
    "the sum leaves out the ninth slot": (
        "moe", [3], WRONG, ("gl.static_range(len(slots))", "gl.static_range(min(len(slots), 8))"),
    ),
    "only 256 of the intermediate get scales": (
        "moe", [3], WRONG, ("(blocks < inter // 32)", "(blocks < 8)"),
    ),
    "the sum stops at column 4096": (
        "moe", [3], WRONG, ("[(problem.k // 32,)]", "[(min(problem.k // 32, 128),)]"),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", BUGS)
def test_a_bug_passes_cut_down_and_fails_at_the_true_size(built, name):
    key, shapes, report, *changes = BUGS[name]
    board, source = BOARDS[key], edited(built[key], *changes)
    runs = [[board_cases(board, "benchmark")[at] for at in shapes]]

    def passed(*, quick):
        return list(run_cases(source, runs, TrialSettings(board.tolerance, 1, 0, True, quick), 1200))

    assert len(passed(quick=True)) == len(shapes)
    with pytest.raises(SubmissionFailed, match=report):
        passed(quick=False)


@pytest.mark.parametrize("name", ["the tile mapping wraps", "the ring refills the step that it has"])
def test_the_command_fails_it(built, tmp_path, name):
    key, _, _, *changes = BUGS[name]
    (tmp_path / "entry.py").write_text(edited(built[key], *changes), encoding="utf-8")
    status, report = check(tmp_path / "entry.py", "--simulate", "--jobs", "1")
    assert status == 1 and re.search(f"FAIL: .* {WRONG}", report) and "PASS" not in report, report
