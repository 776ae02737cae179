import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import fp4gemm
from tests.cli.invoke import invoke

WITHOUT_EXTRAS = """
import runpy, sys
sys.modules.update(dict.fromkeys(["triton", "matplotlib", "transformers", "safetensors", "cuda"]))
runpy.run_module("fp4gemm", run_name="__main__")
"""


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_run_works_on_a_cpu_with_no_optional_package(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "")
    command = [sys.executable, "-c", WITHOUT_EXTRAS, "run", "16", "2112", "7168"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert re.search(r"route: torch.*\nerror: 1\.\d\de-03 .*ok\ntime: [\d.]+ ms", output)


def test_run_moe_in_fp16(no_gpu):
    output = invoke("run 5 64 96 --experts 4 --top-k 2 --precision a16w4 --dtype fp16")
    assert output.startswith("moe 5x64x96x4x2, a16w4, fp16, on the CPU\nroute: torch")
    assert re.search(r"error: \d\.\d\de-04", output)


@pytest.mark.sim
@pytest.mark.parametrize(
    ("arguments", "route", "launches"),
    [("4 2880 512", "direct", 1), ("4 256 512 --route hip_asm", "hip_asm", 2)],
)
def test_run_simulates_gfx950_and_calls_its_time_an_estimate(arguments, route, launches):
    output = invoke(f"run {arguments} --simulate")
    assert f"route: {route} " in output
    assert re.search(r"time: none measured; the estimate is [\d.]+ us \(the clock's error is \d+%", output)
    assert output.count("wave instructions") == output.count("us, bound by") == launches


@pytest.mark.parametrize("command", ["run 4 32 64", "doctor"])
def test_a_wrong_result_fails_the_command(no_gpu, monkeypatch, command):
    linear = fp4gemm.linear
    monkeypatch.setattr(fp4gemm, "linear", lambda *operands, **options: linear(*operands, **options) * 1.02)
    assert "relative error 0.02" in invoke(command, 1)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run 4 32 48", "K is 48; it must be a multiple of 32"),
        ("run 0 32 32", "M is 0"),
        ("run 4 32 32 --experts 4", "needs both --experts and --top-k"),
        ("run 4 32 32 --experts 4 --top-k 5", "TOP_K is 5"),
        ("run 4 32 32 --route direct", "the linear routes on cpu are: torch"),
        ("run 4 32 64 --route hip_asm --simulate", "K is 64"),
        (
            "run 4 256 256 --experts 2 --top-k 1 --ties away --route aiter_ck --simulate",
            "cannot run aiter_ck",
        ),
        ("run 1000000000 1000000 32", "needs about"),
        ("routes check gone.yaml", "gone.yaml: No such file or directory"),
        ("bench", "bench times kernels on a GPU"),
        ("tune contest", "tune times kernels on a GPU"),
        ("tune 4x64x64 --estimate --count sm_90", "--estimate is for gfx950 alone"),
        ("tune 4x256x256x2x1 --estimate --route aiter_ck", "has no estimate: aiter compiles"),
        ("tune 4x64x2097152 --estimate", "has no estimate: the clock follows sums of at most"),
        ("tune gone.csv --count sm_90", "gone.csv: No such file or directory"),
    ],
)
def test_a_mistake_gets_one_line(no_gpu, command, message):
    [line] = invoke(command, 1).splitlines()
    assert line.startswith("error: ") and message in line


def test_traceback_lets_the_error_through():
    with pytest.raises(ValueError, match="K is 48"):
        invoke("--traceback run 4 32 48")


def test_tune_counts_candidates_without_a_gpu(no_gpu):
    all_routes, one = (invoke(f"tune 16x2112x7168 --count gfx950 {more}") for more in ("", "--route split_k"))
    assert int(all_routes.split()[2]) > int(one.split()[2]) > 1


def test_doctor_says_why_aiter_is_missing_and_finds_a_broken_overlay(no_gpu, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "aiter", None)
    output = invoke("doctor")
    assert "aiter is not installed" in output and "two_pass runs in place of hip_asm" in output
    (tmp_path / "t.yaml").write_text("version: 1\ngfx95: {}\n")
    monkeypatch.setenv("FP4GEMM_ROUTES", str(tmp_path / "t.yaml"))
    assert re.search(r"overlay +BROKEN: .*t.yaml:2: unknown architecture", invoke("doctor", 1))


@pytest.mark.parametrize(
    ("version", "is_registered", "variables", "status", "message"),
    [
        (None, True, {}, 0, "not installed"),
        ("0.36.1", True, {}, 0, "0.36.1: the plugin is off"),
        ("0.36.0", True, {"FP4GEMM_VLLM": "a8w4"}, 0, "0.36.0: the plugin is on, in a8w4"),
        ("0.37.0", True, {"FP4GEMM_VLLM": "1"}, 0, "tested with vLLM 0.36, and this is 0.37.0"),
        ("0.36.0", True, {"FP4GEMM_VLLM": "yes"}, 1, "FP4GEMM_VLLM is 'yes'; it must be 0, 1 or one of"),
        ("0.36.0", False, {"FP4GEMM_VLLM": "1"}, 1, "vLLM cannot find the plugin"),
        ("0.36.0", True, {"FP4GEMM_VLLM": "1", "VLLM_PLUGINS": "lora"}, 1, "VLLM_PLUGINS leaves out fp4gemm"),
    ],
)
def test_doctor_reports_the_vllm_plugin(
    no_gpu, monkeypatch, version, is_registered, variables, status, message
):
    doctor = sys.modules["fp4gemm.cli.doctor"]
    monkeypatch.setattr(doctor, "installed_version", {"vllm": version}.get)
    monkeypatch.setattr(
        doctor, "entry_points", lambda group: SimpleNamespace(names={"fp4gemm"} if is_registered else set())
    )
    monkeypatch.delenv("FP4GEMM_VLLM", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert message in invoke("doctor", status).partition("\nvllm ")[2]


@pytest.mark.gpu
def test_run_and_doctor_on_a_gpu():
    assert "us (cold cache, median)" in invoke("run 16 2112 7168")
    assert invoke("doctor").count(": right") == 3
