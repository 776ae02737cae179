import functools
from importlib import import_module

import pytest

import fp4gemm
from fp4gemm.backends.registry import named_target
from fp4gemm.tools.bench.comparison import Comparison
from fp4gemm.tools.tune.trials import TrialRunner
from tests.bench import fake_gpu


@pytest.fixture
def use_kernels(monkeypatch, tmp_path):
    """Makes `bench` and `tune` run on the CPU, with the named fake kernels as candidates."""

    def use(*kernels):
        fake_gpu.install(kernels, monkeypatch.setattr)
        on_cpu = {"device": "cpu", "setup": functools.partial(fake_gpu.install, kernels)}
        bench, tune = (import_module(f"fp4gemm.cli.{name}") for name in ("bench", "tune"))
        for command in bench, tune:
            monkeypatch.setattr(command, "gpu_target", lambda _: named_target("cpu"))
            monkeypatch.setattr(
                command, "describe_machine", lambda: {"gpu": "Fake #1", "versions": "a 1, b 2"}
            )
        monkeypatch.setattr(bench, "peers_here", fake_gpu.peers_here)
        monkeypatch.setattr(bench, "Comparison", functools.partial(Comparison, **on_cpu))
        monkeypatch.setattr(
            tune, "TrialRunner", functools.partial(TrialRunner, timer=fake_gpu.timer, **on_cpu)
        )
        monkeypatch.setattr(tune, "tunable_routes", tuner_routes)
        monkeypatch.setattr("fp4gemm.tools.tune.search.tunable_routes", tuner_routes)

    def tuner_routes(op, arch, layout):
        return [fp4gemm.backends.registry.PLAIN_TORCH.find(op, "fake")]

    monkeypatch.chdir(tmp_path)
    yield use
    fp4gemm.reload_routes()
