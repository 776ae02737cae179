from pathlib import Path

import pytest
import torch

import fp4gemm
from fp4gemm import LinearProblem, MoeProblem
from fp4gemm.tools.harness.cases import Case
from fp4gemm.tools.harness.shapes import read_shapes


def serve(problem, route=None):
    fp4gemm.reload_routes()
    case = Case(problem, "cpu")
    return case.run(case.x, problem.precision, route)


def test_each_miss_is_recorded_once_in_a_file_that_the_tuner_reads(table, monkeypatch):
    Path("cpu.yaml").write_text("version: 1\ncpu:\n  linear:\n    - {m: 1, n: 8, k: 32, route: torch}\n")
    monkeypatch.setenv("FP4GEMM_ROUTES", "cpu.yaml")
    monkeypatch.setenv("FP4GEMM_MISSES", str(Path("misses.csv").resolve()))
    misses = [LinearProblem(2, 8, 32), LinearProblem(2, 8, 32, "a16w4"), MoeProblem(3, 32, 64, 4, 2)]
    for problem in [LinearProblem(1, 8, 32), *misses, *misses]:
        serve(problem)
    serve(LinearProblem(5, 8, 32), "torch")
    assert read_shapes(Path("misses.csv")) == misses
    assert len(Path("misses.csv").read_text().splitlines()) == 4

    Path("misses.csv").unlink()
    serve(misses[1])
    Path("misses.csv").write_text(Path("misses.csv").read_text().rstrip())
    serve(misses[0])
    assert read_shapes(Path("misses.csv")) == [misses[1], misses[0]]


def test_a_miss_keeps_every_option_of_its_call_beside_an_earlier_releases_lines(table, monkeypatch):
    Path("misses.csv").write_text("m,n,k,experts,top_k,precision\n5,64,256,,,a16w4\n")
    monkeypatch.setenv("FP4GEMM_MISSES", str(Path("misses.csv").resolve()))
    rounding, activation = fp4gemm.Rounding(scale="rceil", ties="away"), fp4gemm.SwiGLU(alpha=1.702, limit=7)
    operands = torch.float16, torch.int64, torch.float32, torch.bfloat16, torch.int32
    misses = [
        LinearProblem(2, 16, 64, "a8w4", torch.float16, "aiter", rounding, torch.float32, 32),
        MoeProblem(3, 32, 64, 1, 2, "a4w4", torch.bfloat16, "plain", rounding, activation, *operands),
        MoeProblem(3, 32, 64, 4, 2, activation=fp4gemm.ReLU2()),
    ]
    for problem in misses:
        Case(problem, "cpu").check(problem.precision, None)
    assert read_shapes(Path("misses.csv")) == [LinearProblem(5, 64, 256, "a16w4"), *misses]


def test_a_file_that_cannot_be_written_warns_and_the_call_goes_on(tmp_path, monkeypatch):
    monkeypatch.setenv("FP4GEMM_MISSES", str(tmp_path / "gone" / "misses.csv"))
    with pytest.warns(UserWarning, match="FP4GEMM_MISSES names .* cannot be written"):
        assert serve(LinearProblem(2, 8, 32)).shape == (2, 8)


def test_verbose_prints_each_new_choice_once(monkeypatch, capsys):
    x = torch.ones(3, 32, dtype=torch.bfloat16)
    for setting, printed in (
        ("0", ""),
        ("1", "fp4gemm: linear 3x3x32 a4w4 on cpu: torch, native, by the rule\n"),
    ):
        monkeypatch.setenv("FP4GEMM_VERBOSE", setting)
        fp4gemm.reload_routes()
        for _ in range(2):
            fp4gemm.linear(x, fp4gemm.quantize(x))
        assert capsys.readouterr().err == printed
