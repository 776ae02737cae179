"""`fp4gemm tune --model` finds the very calls that real engines make."""

import functools
from dataclasses import replace
from importlib import import_module

import pytest
import torch

from fp4gemm.backends.registry import named_target
from fp4gemm.integrations.vllm.shapes import served_calls
from fp4gemm.tools.harness.shapes import read_shapes
from fp4gemm.tools.tune.trials import TrialRunner
from tests.cli.invoke import invoke
from tests.vllm.checkpoints import write
from tests.vllm.engines import ON_GPU, answer, in_process

pytestmark = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")


def misses_of(folder, expert_parallel=False, **env):
    misses = folder / "misses.csv"
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": expert_parallel}
    in_process(answer, folder, env={"FP4GEMM_MISSES": str(misses), **env}, **options)
    return read_shapes(misses) if misses.exists() else []


@pytest.mark.parametrize(
    ("family", "format", "conversion", "expert_parallel"),
    [
        ("gpt_oss", "quark", {"precision": "a8w4"}, False),
        ("qwen2", "compressed-tensors", {"exclude": (), "rotation": 32}, False),
        ("llama4_text", "quark", {}, True),
    ],
    ids=["gpt_oss", "qwen2", "llama4"],
)
def test_an_engine_makes_the_calls_that_its_config_foretells(
    tmp_path, family, format, conversion, expert_parallel
):
    folder = write(tmp_path, family, format, **conversion)
    made = {replace(miss, m=1) for miss in misses_of(folder, expert_parallel)}
    assert made == set(served_calls(str(folder), 2, expert_parallel, None).calls)


def one_microsecond(call, repeats):
    return 1.0


def test_with_its_tuned_table_an_engine_records_no_miss(tmp_path, monkeypatch):
    if not ON_GPU:  # The tuner then searches the CPU's one route, which it checks and does not time.
        command = import_module("fp4gemm.cli.tune")
        monkeypatch.setattr(command, "gpu_target", lambda _: named_target("cpu"))
        monkeypatch.setattr(command, "describe_machine", lambda: {"gpu": "none", "versions": "any"})
        runner = functools.partial(TrialRunner, device="cpu", timer=one_microsecond)
        monkeypatch.setattr(command, "TrialRunner", runner)
    folder, table = write(tmp_path / "model", "gpt_oss", "quark"), tmp_path / "table.yaml"
    output = invoke(
        f"tune --model {folder} --tp 2 --m 1,2,4,8,16,32,64,128 --table {table} --jobs 1 --rounds 0"
    )
    assert "Every call of this model on up to 128 tokens has a row" in output
    assert misses_of(folder, FP4GEMM_ROUTES=str(table)) == []
