"""Tiny models in real engines, against `fp4gemm.nn`. On a GPU they run compiled and under graphs."""

import pytest
import torch

from fp4gemm import Rounding
from fp4gemm.format.layouts import PREPARED_LAYOUTS
from tests.vllm.checkpoints import PROBE_TOLERANCE, TOLERANCE, edit, gap, load, probe_error, write
from tests.vllm.engines import ON_GPU, answer, answer_and_probe, generate, in_process, start, two_ranks

EXPERTS_ONLY = {"exclude": ["lm_head", "self_attn"]}
ROTATED = {"rotation": 32}


def cases(*rows):
    return pytest.mark.parametrize(
        ("family", "format", "precision", "more"), [pytest.param(*row, id="-".join(row[:3])) for row in rows]
    )


@cases(
    ("qwen2", "compressed-tensors", "a16w4", {"exclude": (), **ROTATED}),
    ("mistral", "compressed-tensors", "a4w4", {"rounding": Rounding(scale="rceil", ties="away")}),
    ("qwen2", "quark", "a8w4", {}),
    ("mistral", "quark", "a16w4", ROTATED),
    ("qwen3_moe", "compressed-tensors", "a8w4", ROTATED),
    ("qwen3_moe", "quark", "a16w4", ROTATED),
    ("qwen3_moe", "quark", "a4w4", {}),
    ("llama4_text", "compressed-tensors", "a16w4", {}),
    ("gpt_oss", "gpt-oss", "a16w4", EXPERTS_ONLY),
    ("gpt_oss", "quark", "a8w4", {}),
    ("gpt_oss", "compressed-tensors", "a16w4", {**EXPERTS_ONLY, **ROTATED}),
)
def test_an_engine_matches(tmp_path, family, format, precision, more):
    folder = write(tmp_path, family, format, precision=precision, **more)
    (answers, probed), log = in_process(answer_and_probe, folder)
    assert gap(answers, load(folder)) < TOLERANCE[precision]
    assert probe_error(probed, load(folder)) < PROBE_TOLERANCE
    assert log.count("fp4gemm runs") == 1 and "fp4gemm takes none" not in log
    graphs = "PIECEWISE" if family == "llama4_text" else "FULL"  # vLLM captures no chunked attention
    assert not ON_GPU or ("Compiling a graph" in log and f"Capturing CUDA graphs ({graphs})" in log)


TENSOR_PARALLEL = {"tensor_parallel_size": 2}
EXPERT_PARALLEL = {**TENSOR_PARALLEL, "enable_expert_parallel": True}
MOE_CASES = (
    ("qwen3_moe", "compressed-tensors", "a16w4", ROTATED),
    ("qwen3_moe", "quark", "a16w4", {}),
    ("gpt_oss", "gpt-oss", "a16w4", EXPERTS_ONLY),
    ("gpt_oss", "quark", "a16w4", ROTATED),
    ("gpt_oss", "compressed-tensors", "a16w4", ROTATED),
)


@two_ranks
@cases(
    ("qwen2", "compressed-tensors", "a16w4", {"exclude": (), **ROTATED}),
    ("mistral", "quark", "a16w4", {}),
    *MOE_CASES,
)
def test_tensor_parallel(tmp_path, family, format, precision, more):
    folder = write(tmp_path, family, format, precision=precision, **more)
    answers, _ = in_process(answer, folder, **TENSOR_PARALLEL)
    assert gap(answers, load(folder)) < TOLERANCE[precision]


@two_ranks
@cases(*MOE_CASES)
def test_expert_parallel(tmp_path, family, format, precision, more):
    folder = write(tmp_path, family, format, precision=precision, **more)
    answers, log = in_process(answer, folder, **EXPERT_PARALLEL)
    assert gap(answers, load(folder)) < TOLERANCE[precision]
    assert "EP rank 1" in log or "_EP1" in log


def test_one_wrong_matrix_fails_the_comparison(tmp_path):
    def spoil(tensors, config):
        name = "model.layers.0.mlp.experts.{}.down_proj.weight_packed"
        tensors[name.format(2)] = tensors[name.format(3)].clone()

    right = load(write(tmp_path / "right", "qwen3_moe", "compressed-tensors"))
    answers, _ = in_process(answer, edit(write(tmp_path / "wrong", "qwen3_moe", "compressed-tensors"), spoil))
    assert gap(answers, right) > TOLERANCE["a16w4"]


def test_the_variable_overrides_the_checkpoints_precision(tmp_path):
    folder = write(tmp_path, "qwen3_moe", "compressed-tensors", precision="a4w4")
    (_, probed), log = in_process(answer_and_probe, folder, setting="a8w4")
    assert probe_error(probed, load(folder, precision="a8w4")) < PROBE_TOLERANCE
    assert probe_error(probed, load(folder, precision="a16w4")) > PROBE_TOLERANCE
    assert probe_error(probed, load(folder)) > PROBE_TOLERANCE
    assert "fp4gemm runs 6 MXFP4 layers, in a8w4: 2 x model.layers.*.self_attn.qkv_proj, " in log


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_static_fp8_scales_are_dropped(tmp_path, family):
    def make_static(tensors, config):
        inputs = config["quantization_config"]["global_quant_config"]["input_tensors"]
        inputs.update(qscheme="per_tensor", is_dynamic=False, group_size=None, scale_format=None)
        for name in [name for name in tensors if name.endswith(".weight_scale")]:
            tensors[name.replace("weight_scale", "input_scale")] = torch.tensor(0.5)

    folder = edit(write(tmp_path, family, "quark", precision="a8w4"), make_static)
    (_, probed), _ = in_process(answer_and_probe, folder)
    assert probe_error(probed, load(folder)) < PROBE_TOLERANCE


def addresses(model):
    return {name: parameter.data_ptr() for name, parameter in model.named_parameters()}


def answer_after_reloading(first, second, layout):
    # A CPU keeps the loaded bytes as they are. A GPU's layout has other shapes and sizes.
    PREPARED_LAYOUTS["cpu"] = layout
    llm = start(first)
    before = llm.apply_model(addresses)
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(second)})
    assert llm.apply_model(addresses) == before
    return generate(llm)


@pytest.mark.parametrize(
    ("mode", "family", "format", "more"),
    [
        ("layerwise", "qwen3_moe", "compressed-tensors", ROTATED),
        ("direct", "qwen3_moe", "quark", {}),
        ("layerwise", "gpt_oss", "gpt-oss", EXPERTS_ONLY),
        ("direct", "gpt_oss", "gpt-oss", EXPERTS_ONLY),
    ],
)
def test_weights_reload_in_place(tmp_path, mode, family, format, more):
    first, second = (write(tmp_path / str(seed), family, format, seed=seed, **more) for seed in (0, 1))
    layout = "aiter" if family == "gpt_oss" else "hopper"
    answers, log = in_process(answer_after_reloading, first, second, layout, env={"VLLM_RELOAD_MODE": mode})
    assert gap(answers, load(second)) < TOLERANCE["a16w4"] < gap(answers, load(first))
    assert log.count("fp4gemm runs") == 1
