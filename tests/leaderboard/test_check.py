"""`submission check` as a user runs it: in the simulator, and on a GPU where there is one."""

import math
import re
from itertools import chain

import pytest
import torch

import fp4gemm
from fp4gemm.tools.leaderboard.boards import BOARDS, shape_label
from fp4gemm.tools.leaderboard.harness import board_cases, divide_cases
from fp4gemm.tools.leaderboard.trials import SubmissionFailed, tolerance_used
from tests.leaderboard.invoke import check

HEADER = "#!POPCORN leaderboard amd-mxfp4-mm\n"
REMEMBERING = """
compute, results = custom_kernel, {}

def custom_kernel(data):
    return results.setdefault(data[0].shape, compute(data))
"""


def assert_ran_every_shape(report, key, only):
    assert "banned word, kernelguard)" in report and "geomean" not in report
    assert sorted(
        re.findall(r"^ *\d+/\d+  (test|benchmark) +(M=.*?)  +(\w+) ", report, re.MULTILINE)
    ) == sorted(
        (kind, shape_label(problem), fp4gemm.resolve(problem, "gfx950").route)
        for kind, problem in board_cases(BOARDS[key], only)
    )


@pytest.mark.sim
@pytest.mark.slow
@pytest.mark.parametrize("key", ["gemm", pytest.param("moe", marks=pytest.mark.true_size)])
def test_a_built_file_passes_at_the_true_sizes(built, key):
    status, report = check(built[key], "--simulate")
    assert status == 0 and report.endswith("\nPASS\n") and "at its true size" in report, report
    assert report.count("estimate: ") == len(BOARDS[key].benchmarks) and "not a score" in report
    assert_ran_every_shape(report, key, None)


@pytest.mark.sim
@pytest.mark.slow
def test_a_quick_check_takes_the_true_routes_and_says_what_it_left_out(built):
    status, report = check(built["moe"], "--simulate", "--quick", "--only", "test")
    verdict = report.splitlines()[-1]
    assert status == 0 and verdict.startswith("PASS, in part. Not checked: the true sizes (H was 512"), report
    assert verdict.endswith("all but the test shapes") and "estimate: " not in report
    assert_ran_every_shape(report, "moe", "test")


@pytest.mark.parametrize(("jobs", "lengths"), [(1, [10]), (2, [3, 7]), (3, [3, 3, 4]), (16, [1] * 10)])
def test_two_processes_run_as_the_board_does_and_more_divide_its_runs(jobs, lengths):
    cases = board_cases(BOARDS["moe"])
    runs = divide_cases(cases, jobs)
    assert sorted(map(len, runs)) == lengths and sorted(chain(*runs), key=cases.index) == cases
    assert all(run == sorted(run, key=cases.index) for run in runs)


@pytest.mark.gpu
@pytest.mark.slow
def test_on_a_gpu_the_report_has_each_time_and_the_geomean(built):
    status, report = check(built["gemm"], "--only", "benchmark", "--no-kernelguard")
    assert status == 0 and "cold start" in report, report
    *times, geomean = map(float, re.findall(r"([\d.]+) us", report))
    assert len(times) == 6 and geomean == pytest.approx(math.prod(times) ** (1 / 6), rel=0.01)


@pytest.mark.sim
@pytest.mark.parametrize(("key", "right", "wrong"), [("gemm", "even", "away"), ("moe", "away", "even")])
def test_the_wrong_tie_rule_fails(built, check_source, key, right, wrong):
    rounding = key.upper() + '_ROUNDING = Rounding(scale="even", ties="{}")'
    source = built[key].read_text(encoding="utf-8")
    assert rounding.format(right) in source
    status, report = check_source(source.replace(rounding.format(right), rounding.format(wrong)), "--quick")
    assert status == 1 and re.search(r"FAIL: test M=8 .*: [\d,]+ of [\d,]+ elements are off", report), report


@pytest.mark.sim
def test_a_remembered_result_fails_even_without_kernelguard(built, check_source):
    status, report = check_source(built["gemm"].read_text(encoding="utf-8") + REMEMBERING, "--quick")
    assert status == 1 and "repeat 2, with new inputs" in report and "previous inputs" in report, report


@pytest.mark.sim
def test_weights_remembered_by_address_fail(check_source):
    source = """
import fp4gemm
from task import input_t, output_t

weights = {}

def custom_kernel(data: input_t) -> output_t:
    weight = weights.setdefault(data[3].data_ptr(), fp4gemm.MXFP4Tensor.from_aiter(*data[3:]).clone())
    return fp4gemm.linear(data[0], weight, route="torch")
"""
    status, report = check_source(source, "--board", "gemm", "--quick")
    assert status == 1 and "repeat 2, with new inputs" in report and "previous inputs" not in report, report


@pytest.mark.sim
def test_a_right_file_that_needs_the_library_is_told_that_the_server_cannot_run_it(check_source):
    source = """
import torch, fp4gemm

def custom_kernel(data):
    return fp4gemm.linear(data[0], fp4gemm.MXFP4Tensor.from_aiter(*data[3:]), route="torch")
"""
    status, report = check_source(source.replace("\n", "\r\n"), "--board", "gemm", "--quick")
    verdict = report.splitlines()[-1]
    assert status == 1 and "PASS" not in report, report
    assert "the server cannot run" in verdict and "`fp4gemm submission build gemm -o FILE`" in verdict


@pytest.mark.sim
@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("def custom_kernel(data):\n    return data[7]", (), r'(?s)"submission.py", line 3.*IndexError'),
        ("import os\ndef custom_kernel(data):\n    os._exit(0)", (), "M=8 .*process ended with status 0"),
        ("def kernel(data): pass", (), "import: the file defines no function custom_kernel"),
        ("import time\ntime.sleep(600)", ("--time-limit", "1"), "import: the time limit of 1 s ran out"),
    ],
    ids=["raises", "exits", "misnamed", "hangs"],
)
def test_a_submission_that_does_not_finish_gets_a_report(check_source, source, options, message):
    status, report = check_source(HEADER + source, *options)
    assert status == 1 and re.search(message, report), report


def test_a_file_that_breaks_a_rule_is_not_run(check_source, tmp_path):
    status, report = check_source(f"{HEADER}open({str(tmp_path / 'ran')!r}, 'w')  # a Stream")
    assert status == 1 and "banned word" in report and not (tmp_path / "ran").exists()


def test_a_missing_file_is_named(tmp_path):
    status, report = check(tmp_path / "absent.py")
    assert status == 1 and "absent.py: No such file" in report


def test_no_element_may_miss_the_tolerance():
    expected = torch.tensor([[0, 100], [-100, 1]], dtype=torch.bfloat16)
    assert tolerance_used(expected + torch.tensor([[0, 1], [0, 0]]), expected, 0.01) == pytest.approx(
        1, abs=0.01
    )
    for error in (1.5, torch.nan, torch.inf):
        result = expected.clone()
        result[1, 0] += error
        with pytest.raises(SubmissionFailed, match=r"1 of 4 elements .* \[1, 0\]"):
            tolerance_used(result, expected, 0.01)
    for result in (None, expected.float(), expected[:1], expected.to("meta")):
        with pytest.raises(SubmissionFailed, match=r"the result is .*; it must be"):
            tolerance_used(result, expected, 0.01)
