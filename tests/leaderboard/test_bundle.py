import ast
import os
import re
import shutil
import subprocess
import sys
import tokenize
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import fp4gemm
from fp4gemm.cli import app
from fp4gemm.routing.table.format import flow_text, sizes_of
from fp4gemm.tools.leaderboard.boards import BOARDS, cut_down
from fp4gemm.tools.leaderboard.inputs import draw_trial
from fp4gemm.tools.leaderboard.joiner import names_defined
from fp4gemm.tools.leaderboard.rules import BANNED_WORD
from fp4gemm.tools.leaderboard.trials import import_submission
from tests.leaderboard.golden_tuples import GOLDEN_FILES, golden_trial

PACKAGE = Path(fp4gemm.__file__).parent
CPU = torch.device("cpu")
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
    def overlay(op, *rows):
        path = tmp_path / f"up{BANNED_WORD} '''.yaml"
        path.write_text(f"version: 1\ngfx950:\n  {op}:\n" + "".join(f"    - {row}\n" for row in rows))
        monkeypatch.setenv("FP4GEMM_ROUTES", str(path))

    yield overlay
    fp4gemm.reload_routes()


def row_of(entry, problem, arch):
    return entry.row_for(tuple(sizes_of(problem).values()), entry.Target(arch, 256))


@pytest.mark.sim
@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "native"),
    [("gemm", {"direct", "split_k", "two_pass", "hip_asm"}), ("moe", {"two_stage", "per_token"})],
)
def test_alone_with_the_simulator_every_route_matches_golden(overlay, tmp_path, key, native):
    shapes = [sizes_of(problem) for problem in BOARDS[key].benchmarks]
    overlay(
        BOARDS[key].op,
        *(flow_text(sizes | {"route": r}) for sizes, r in zip(shapes, sorted(native), strict=False)),
    )
    assert build(key, tmp_path / f"{key}.py").exit_code == 0
    trials = {name: golden_trial(name) for name in GOLDEN_FILES[key]}
    torch.save({name: data for name, (data, _) in trials.items()}, tmp_path / "inputs.pt")
    arguments = [PACKAGE, tmp_path / f"{key}.py", tmp_path / "inputs.pt", tmp_path / "results.pt"]
    subprocess.run([sys.executable, Path(__file__).with_name("run_alone.py"), *arguments], check=True)

    outcomes = torch.load(tmp_path / "results.pt")
    assert {route for route, form, _ in outcomes if form == "native"} == {*native, "default"}
    assert {route for route, form, _ in outcomes if form == "generic"} == native - {"hip_asm", "per_token"}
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
    assert outside == {"torch", "triton"}


@pytest.mark.parametrize(
    ("key", "foreign"),
    [
        ("gemm", "moe|expert|swiglu|top_?k|token|slot"),
        ("moe", "linear(?<!GELU_LINEAR)|(?<!fp4)gemm|hip_|split_k|asm_kernel"),
    ],
)
def test_a_file_holds_nothing_of_the_other_board_or_of_the_router(built, key, foreign):
    with built[key].open("rb") as file:
        names = {token.string for token in tokenize.tokenize(file.readline) if token.type == tokenize.NAME}
    assert [
        name for name in names if re.search(f"{foreign}|hopper|candidate|decide", name, re.IGNORECASE)
    ] == []


def test_the_gemm_file_has_at_most_1300_lines(built):
    assert len(built["gemm"].read_bytes().splitlines()) <= 1300


@pytest.mark.parametrize("key", BOARDS)
def test_the_rows_come_first_and_then_the_kernels(built, key):
    text = built[key].read_text(encoding="utf-8")
    statements = [n for n in ast.parse(text).body[1:] if not isinstance(n, ast.Import | ast.ImportFrom)]
    assert [names_defined(node) for node in statements[:2]] == [["ROWS"], ["DEFAULT_ROW"]]
    assert names_defined(statements[-1]) == ["custom_kernel"]
    assert text[: text.index(".jit")].count("\n") < 150
    assert not re.search(r"@\w+\.jit", text.partition("# Host code")[2])


@pytest.mark.parametrize("key", BOARDS)
def test_a_file_routes_as_the_library_does_and_takes_the_same_rows_elsewhere(built, load, key):
    entry = load(built[key])
    for problem in (*BOARDS[key].tests, *BOARDS[key].benchmarks):
        choice = fp4gemm.resolve(problem, "gfx950")
        with fp4gemm.sim.gfx950():
            assert row_of(entry, problem, "gfx950") == (choice.route, choice.config)
        route, config = row_of(entry, problem, "sm_90")
        assert route == (entry.DEFAULT_ROW[0] if choice.route == "hip_asm" else choice.route)
        assert config["native"] is False and config.get("splits") == choice.config.get("splits")
        assert max(value for option, value in config.items() if "block" in option) <= 128


@pytest.mark.sim
@pytest.mark.parametrize("key", BOARDS)
def test_a_files_kernels_compile_to_the_librarys_instructions(built, load, key):
    entry, real = load(built[key]), BOARDS[key].benchmarks[1]
    problem, choice = cut_down(real), fp4gemm.resolve(real, "gfx950")
    entry.DEFAULT_ROW = choice.route, choice.config
    data = draw_trial(problem, CPU, 0).data
    with fp4gemm.sim.gfx950(execute=False) as ours:
        entry.custom_kernel(data)
    with fp4gemm.sim.gfx950(execute=False) as librarys:
        if key == "gemm":
            fp4gemm.linear(data[0], fp4gemm.MXFP4Tensor.from_aiter(*data[3:]), route=choice)
        else:
            banks = map(fp4gemm.MXFP4Tensor.from_aiter, data[5:7], data[7:9])
            fp4gemm.moe(data[0], *banks, *data[9:11], rounding=problem.rounding, route=choice)
    assert ours.launches and [(each.grid, each.resources) for each in ours.launches] == [
        (each.grid, each.resources) for each in librarys.launches
    ]


@pytest.mark.sim
def test_a_row_edited_in_the_file_takes_effect(overlay, load, tmp_path):
    path, data = tmp_path / "entry.py", draw_trial(replace(BOARDS["gemm"].benchmarks[0], n=64), CPU, 0).data
    overlay("linear", "{m: 4, n: 2880, k: 512, route: split_k, config: {block_k: 256, splits: 1}}")
    build("gemm", path)
    text = path.read_text(encoding="utf-8").replace("(4, 2880, 512):", "(4, 64, 512):")
    path.write_text(text.replace("splits=1)", "splits=2)"), encoding="utf-8")
    with fp4gemm.sim.gfx950(execute=False) as run:
        load(path).custom_kernel(data)
        path.write_text(text.replace('("split_k",', '("split",'), encoding="utf-8")
        with pytest.raises(ValueError, match=r"names 'split'; this file holds only .*split_k"):
            load(path).custom_kernel(data)
    assert run.launches[0].grid[1] == 2


def test_without_a_gpu_or_the_simulator_a_file_says_so(built, load):
    with pytest.raises(ValueError, match="needs a GPU"):
        load(built["gemm"]).custom_kernel(golden_trial("gemm0")[0])


def test_an_overlays_row_goes_in_and_wins(overlay, load, tmp_path):
    overlay(
        "linear",
        "{m: [1, 6], n: 2880, k: 512, route: split_k, config: {splits: 2}}",
        "{m: 5, n: 64, k: 64, route: direct}",
    )
    result = build("gemm", tmp_path / "entry.py")
    assert result.exit_code == 0 and re.search(r"no shape of the board takes it: .*yaml:5\n", result.output)
    route, config = row_of(load(tmp_path / "entry.py"), BOARDS["gemm"].benchmarks[0], "gfx950")
    assert (route, config["splits"]) == ("split_k", 2)


def test_a_row_that_names_aiters_moe_brings_its_code(overlay, load, tmp_path):
    overlay("moe", "{m: 16, n: 256, k: 7168, experts: 257, top_k: 9, route: aiter_ck, source: estimated}")
    assert build("moe", tmp_path / "entry.py").exit_code == 0
    assert "aiter_ck" in load(tmp_path / "entry.py").BUILDERS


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
