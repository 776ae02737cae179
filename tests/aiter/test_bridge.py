"""Finding aiter, with small packages that behave as its real installations do."""

import importlib
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import fp4gemm
from fp4gemm.backends.gfx950.aiter.bridge import aiter_own_linear, aiter_own_moe, why_aiter_is_missing
from tests.aiter import stand_in
from tests.contract.cases import golden_layer
from tests.support import golden


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Writes an `aiter` package into the only folder that is searched for new modules."""

    def write(files):
        for name, text in files.items():
            (tmp_path / "aiter" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "aiter" / name).write_text(text)
        importlib.invalidate_caches()

    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    others = {name: module for name, module in sys.modules.items() if name.partition(".")[0] != "aiter"}
    with mock.patch.dict(sys.modules, others, clear=True):
        yield write


def test_absent_and_then_installed(install):
    assert why_aiter_is_missing() == "aiter is not installed"
    install({"__init__.py": "", "ops/gemm_op_a4w4.py": "def gemm_a4w4_asm(): ..."})
    assert why_aiter_is_missing() is None


def test_pypis_unrelated_package(install):
    install({"__init__.py": "async def map_aiter(): ..."})
    for _ in range(2):  # the second time it is already imported
        assert "not AMD's" in why_aiter_is_missing()


@pytest.mark.parametrize(
    ("failure", "reason"),
    [
        ("raise RuntimeError('rocminfo failed')", "RuntimeError: rocminfo failed"),
        ("import pybind11", "ModuleNotFoundError: No module named 'pybind11'"),
    ],
)
def test_a_broken_one_is_imported_only_once(install, capsys, failure, reason):
    install({"__init__.py": f"print('compiling')\n{failure}"})
    for _ in range(3):
        assert why_aiter_is_missing() == f"aiter is installed but does not import: {reason}"
    assert capsys.readouterr().out == "compiling\n"


@pytest.mark.sim
def test_the_answer_follows_the_simulators_modules(tmp_path, monkeypatch):
    (tmp_path / "aiter.py").write_text("raise OSError('no ROCm')")
    monkeypatch.syspath_prepend(tmp_path)
    for name in [name for name in sys.modules if name.partition(".")[0] == "aiter"]:
        monkeypatch.delitem(sys.modules, name)
    for _ in range(2):
        assert "no ROCm" in why_aiter_is_missing()
        with fp4gemm.sim.gfx950():
            assert why_aiter_is_missing() is None
        with fp4gemm.sim.gfx950(aiter=False):
            assert why_aiter_is_missing() == "aiter is not installed"


def test_importing_and_routing_leave_aiter_alone(tmp_path):
    (tmp_path / "aiter.py").write_text("raise SystemExit('aiter was imported')")
    script = (
        f"import sys; sys.path[:0] = {[str(tmp_path), str(Path(fp4gemm.__file__).parents[1])]!r}\n"
        "import fp4gemm\n"
        "print(fp4gemm.resolve(fp4gemm.LinearProblem(4096, 3072, 1536, layout='aiter'), 'gfx950').route)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "hip_asm\n"), result.stderr


@pytest.mark.sim
def test_the_benchmarks_peer_makes_the_leaderboards_reference_calls():
    gemm, moe = golden("gemm1"), golden("moe0")
    x, gate_up, down, weights, ids = golden_layer(moe)
    with fp4gemm.sim.gfx950():
        stand_in.install(stand_in.COMMITS[0])
        assert torch.equal(aiter_own_linear(gemm["B_shuffle"], gemm["B_scale_sh"])(gemm["A"]), gemm["C"])
        y = aiter_own_moe(*gate_up.to_aiter(), *down.to_aiter(), weights, ids.long())(x)
    torch.testing.assert_close(y, moe["out_contest"])
