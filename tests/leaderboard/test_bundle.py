import ast
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import fp4gemm
from fp4gemm.backends.gfx950.kernels.hip_source import read_hip_source
from fp4gemm.backends.registry import named_target
from fp4gemm.cli import app
from fp4gemm.leaderboard.boards import BOARDS
from fp4gemm.leaderboard.rules import BANNED_WORD
from fp4gemm.leaderboard.trials import import_submission
from tests.leaderboard.golden_tuples import GOLDEN_FILES, golden_trial

PACKAGE = Path(fp4gemm.__file__).parent
ROOT = Path(__file__).parents[2]


def build(key, path):
    return CliRunner().invoke(app, ["submission", "build", key, "-o", str(path)], catch_exceptions=False)


@pytest.fixture
def load(monkeypatch):
    for name in ("task", "submission"):
        monkeypatch.setitem(sys.modules, name, None)
    return import_submission


@pytest.fixture
def overlay(tmp_path, monkeypatch):
    def overlay(op, row):
        path = tmp_path / f"up{BANNED_WORD} '''.yaml"
        path.write_text(f"version: 1\ngfx950:\n  {op}:\n    - {row}\n")
        monkeypatch.setenv("FP4GEMM_ROUTES", str(path))

    return overlay


def decided(entry, problem, arch):
    problem = replace(problem, rounding=entry.Rounding(**vars(problem.rounding)))
    if problem.op == "moe":
        problem = entry.MoeProblem(**vars(problem) | {"activation": entry.PLAIN_SWIGLU})
    return entry.decide_as_gfx950(problem, named_target(arch)).choice


@pytest.mark.sim
@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "native"), [("gemm", {"direct", "split_k", "two_pass", "hip_asm"}), ("moe", {"two_stage"})]
)
def test_alone_with_the_simulator_every_route_matches_golden(built, tmp_path, key, native):
    trials = {name: golden_trial(name) for name in GOLDEN_FILES[key]}
    torch.save({name: data for name, (data, _) in trials.items()}, tmp_path / "inputs.pt")
    arguments = [PACKAGE, built[key], tmp_path / "inputs.pt", tmp_path / "results.pt"]
    subprocess.run([sys.executable, Path(__file__).with_name("run_alone.py"), *arguments], check=True)

    outcomes = torch.load(tmp_path / "results.pt")
    assert {route for route, form, _ in outcomes if form == "native"} == native
    assert {route for route, form, _ in outcomes if form == "portable"} == native - {"hip_asm"}
    for (route, form, name), (result, instructions) in outcomes.items():
        case = f"{route}, {form}, {name}"
        torch.testing.assert_close(result, trials[name][1], rtol=2**-7, atol=1e-5, msg=case)
        assert any("f8f6f4" in mnemonic for mnemonic in instructions) == (form == "native"), case


@pytest.mark.parametrize("key", BOARDS)
def test_a_file_imports_only_what_the_runner_has(built, key):
    nodes = list(ast.walk(ast.parse(built[key].read_bytes())))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    outside = {module.split(".")[0] for module in modules} - sys.stdlib_module_names
    assert outside == {"torch", "triton", *(["aiter"] if key == "gemm" else [])}


def test_a_file_holds_only_its_own_board(built, load):
    gemm, moe = load(built["gemm"]), load(built["moe"])
    assert gemm.read_hip_source() == read_hip_source()
    assert not {"eager_moe", "HopperLayout", "aiter_sort", "TWO_STAGE"} & set(vars(gemm))
    assert not {"eager_linear", "HopperLayout", "read_hip_source", "DIRECT"} & set(vars(moe))


@pytest.mark.parametrize("key", BOARDS)
def test_a_file_routes_as_the_library_does_and_takes_the_same_rows_elsewhere(built, load, key):
    entry = load(built[key])
    for problem in (*BOARDS[key].tests, *BOARDS[key].benchmarks):
        choice = fp4gemm.resolve(problem, "gfx950")
        with fp4gemm.sim.gfx950():
            assert vars(decided(entry, problem, "gfx950")) == vars(choice)
        elsewhere = decided(entry, problem, "sm_90")
        assert elsewhere.form == "portable" and elsewhere.route != "hip_asm"
        if choice.route != "hip_asm":
            portable = fp4gemm.resolve(problem, "sm_90", route=replace(choice, form="portable"))
            assert vars(elsewhere) == vars(portable)


def test_without_a_gpu_or_the_simulator_a_file_says_so(built, load):
    with pytest.raises(ValueError, match="needs a GPU"):
        load(built["gemm"]).custom_kernel(golden_trial("gemm0")[0])


def test_an_overlays_row_goes_in_and_wins(overlay, load, tmp_path):
    overlay("linear", "{m: 4, n: 2880, k: 512, route: split_k, config: {splits: 2}, source: estimated}")
    assert build("gemm", tmp_path / "entry.py").exit_code == 0
    choice = decided(load(tmp_path / "entry.py"), BOARDS["gemm"].benchmarks[0], "gfx950")
    assert (choice.route, choice.config["splits"]) == ("split_k", 2)


def test_a_row_that_names_aiters_moe_brings_its_code(overlay, load, tmp_path):
    overlay("moe", "{m: 16, n: 256, k: 7168, experts: 257, top_k: 9, route: aiter_ck, source: estimated}")
    assert build("moe", tmp_path / "entry.py").exit_code == 0
    assert {"AITER_CK", "build_ck_moe"} <= set(vars(load(tmp_path / "entry.py")))


def test_a_broken_overlay_stops_the_build_and_spares_the_old_file(overlay, tmp_path):
    overlay("linear", "{m: 4, n: 2880, k: 512, route: dierct, source: estimated}")
    (tmp_path / "entry.py").write_text("old")
    result = build("gemm", tmp_path / "entry.py")
    assert result.exit_code == 1 and "dierct" in result.output
    assert (tmp_path / "entry.py").read_text() == "old"


def test_a_copy_laid_out_as_the_wheel_is_builds_the_same_bytes(built, tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "fp4gemm")
    shutil.copytree(ROOT / "hip", tmp_path / "fp4gemm" / "hip", dirs_exist_ok=True)
    shutil.copy(ROOT / "routes.yaml", tmp_path / "fp4gemm")
    script = """
import os, fp4gemm.cli
assert os.path.samefile("fp4gemm/cli/__init__.py", fp4gemm.cli.__file__)
for key in ("gemm", "moe"):
    fp4gemm.cli.app(["submission", "build", key, "-o", f"{key}.py"], standalone_mode=False)
"""
    environment = os.environ | {"PYTHONHASHSEED": "1", "LC_ALL": "C", "PYTHONUTF8": "0"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    for key in BOARDS:
        assert (tmp_path / f"{key}.py").read_bytes() == built[key].read_bytes()


def test_the_banned_word_is_in_no_source_that_a_build_draws_on(built):
    sections = {
        line.split()[1]
        for path in built.values()
        for line in path.read_text(encoding="utf-8").splitlines()
        if line.startswith("# fp4gemm/")
    }
    sources = [*(ROOT / section for section in sections), *(ROOT / "hip").iterdir()]
    assert ROOT / "fp4gemm/ops/moe.py" in sources
    assert [path for path in sources if BANNED_WORD in path.read_text(encoding="utf-8").lower()] == []
