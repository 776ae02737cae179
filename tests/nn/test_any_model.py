"""Model types that differ in kind, through every door, and the habits of model code that once broke them."""

import copy
import importlib.util
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import fp4gemm
from fp4gemm.nn import MXFP4Experts, MXFP4Linear, convert, load, save
from tests.nn.any_model import any_model, image_inputs, inputs_of, logits_of
from tests.nn.folders import assert_same
from tests.nn.layers import half, inputs_for, random_experts, random_linear, relative
from tests.nn.sweep import check
from tests.nn.tiny_models import logits, tiny

pytestmark = pytest.mark.filterwarnings("ignore:fp4gemm.nn.convert")
DENSE = ["llama", "gpt2", "falcon", "phi3", "gemma3_text", "mamba", "rwkv", "bert", "sarvam_moe"]
WITH_EXPERTS = [
    "mixtral",
    "gpt_oss",
    "deepseek_v32",
    "deepseek_v4",
    "jamba",
    "qwen3_next",
    "gemma4_text",
    "nemotron_h",
    "llama4_text",
    "granitemoe",
]
WITH_IMAGES = ["gemma4", "llava", "qwen2_5_vl", "qwen3_vl_moe", "kimi_k25"]
CASES = {"causal": [*DENSE, *WITH_EXPERTS, "jetmoe"], "image": WITH_IMAGES, "seq2seq": ["t5", "bart"]}


@pytest.mark.parametrize("task, model_type", [(task, each) for task in CASES for each in CASES[task]])
def test_it_converts_saves_and_loads(task, model_type, tmp_path):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} lacks it")
    original = any_model(model_type, task)
    inputs = inputs_of(original)
    assert ("pixel_values" in inputs) == (task == "image")
    model, stock = check(original, task, inputs, tmp_path)
    if importlib.util.find_spec("quark") and model_type in ("llama", "gpt2", "gpt_oss"):
        assert stock == ("matches" if model_type == "llama" else "stops with our message")
    assert any(isinstance(each, MXFP4Linear) for each in model.modules())
    assert model_type not in WITH_EXPERTS or any(isinstance(each, MXFP4Experts) for each in model.modules())


@pytest.mark.parametrize(
    "model_type, task", [("t5", "seq2seq"), ("gemma4", "image"), ("nemotron_h", "causal"), ("gpt2", "causal")]
)
def test_it_calibrates(model_type, task):
    original = any_model(model_type, task)
    batches = [*torch.randint(5, 15, (2, 4, 32)), *filter(None, [image_inputs(original)])]
    unseen = {"input_ids": batches[0].flip(1)} | (
        {"decoder_input_ids": batches[0]} if task == "seq2seq" else {}
    )
    models = [convert(copy.deepcopy(original), rotation=32, calibration=each) for each in (batches, None)]
    calibrated, nearest = (relative(logits_of(each, unseen), logits_of(original, unseen)) for each in models)
    assert calibrated < nearest
    assert all(name.rpartition(".")[2].isdecimal() for name in models[0].conversion_report.uncalibrated)


@pytest.mark.parametrize("rotation", [None, 32])
def test_code_that_reads_the_weight_gets_its_values(rotation, layout):
    layer, x = random_linear(rotation=rotation).half(), half(3, 96).half()
    weight, values = layer.weight, layer.weight.dequantize(torch.float16)
    assert not hasattr(weight, "ds_shape")
    assert (weight.dtype, weight.size(1), weight.ndim, weight.is_cuda) == (torch.float16, 96, 2, False)
    for use in (
        lambda w: w @ x.T,
        lambda w: x @ w.T,
        lambda w: x[:, :40] @ w,
        lambda w: nn.functional.linear(x, weight=w),
        lambda w: torch.cat([w, w]).view(4, -1),
        lambda w: 2 * w[3:].float(),
        lambda w: w.to(torch.float32),
    ):
        assert torch.equal(use(weight), use(values))
    compiled = torch.compile(
        lambda x: fp4gemm.linear(x.to(layer.weight.dtype), layer.weight), fullgraph=True, backend="aot_eager"
    )
    for _ in range(2):
        assert torch.equal(compiled(x), fp4gemm.linear(x, layer.weight))
        layer.weight = fp4gemm.quantize(torch.randn(weight.shape), rotation=rotation)


def test_layers_that_are_fused_on_disk_stay_so_unless_they_differ(tmp_path):
    for exclude, fused in ([], True), (["k_proj"], False):
        model = convert(any_model("kimi_k25", "image"), exclude=["lm_head", *exclude])
        save(model, tmp_path)
        assert (
            any(key.endswith("wqkv.weight_scale") for key in load_file(tmp_path / "model.safetensors"))
            == fused
        )
        torch.testing.assert_close(
            load(tmp_path).model.vision_tower.state_dict(), model.model.vision_tower.state_dict()
        )


@pytest.mark.parametrize("format, key", [("compressed-tensors", "ignore"), ("quark", "exclude")])
def test_the_config_uses_the_names_on_disk(format, key, tmp_path):
    save(convert(tiny("mixtral"), exclude=["experts", "lm_head"]), tmp_path, format=format)
    left = json.loads((tmp_path / "config.json").read_text())["quantization_config"][key]
    experts = (
        r"re:model\.layers\.{}\.block_sparse_moe\.experts\..*"
        if key == "ignore"
        else "model.layers.{}.block_sparse_moe.experts.*"
    )
    names = ("model.layers.{}.block_sparse_moe.gate", experts)
    assert set(left) == {"lm_head", *(name.format(layer) for name in names for layer in range(2))}


def test_layers_that_the_model_keeps_in_fp32_are_left_so(tmp_path):
    original = any_model("t5", "seq2seq", torch.float32)
    original.encoder.block[0].layer[1].DenseReluDense.wo.weight.data *= 3e5
    original.save_pretrained(tmp_path)
    model = type(original).from_pretrained(tmp_path, dtype=torch.float16)
    wo, outputs = convert(model).encoder.block[0].layer[1].DenseReluDense.wo, []
    wo.register_forward_hook(lambda _, inputs, output: outputs.append(output))
    logits_of(model, inputs_of(model))
    assert type(wo) is nn.Linear and 65504 < outputs[0].abs().max() < torch.inf
    assert (
        "_keep_in_fp32_modules"
        in model.conversion_report.skipped["encoder.block.0.layer.1.DenseReluDense.wo"]
    )


@pytest.mark.parametrize(
    "family, bank, projections",
    [
        ("qwen3_moe", "layers.1.mlp.experts", ["gate_proj", "up_proj", "down_proj"]),
        ("mixtral", "model.layers.1.block_sparse_moe.experts", ["w1", "w2", "w3"]),
        ("gpt_oss", "layers.1.mlp.experts", ["gate_up_proj", "down_proj"]),
    ],
)
def test_experts_are_excluded_singly_but_only_all_together(family, bank, projections):
    names = [f"{bank}.{expert}.{each}" for expert in range(4) for each in projections]
    for exclude in names, [f"{bank}.*"], [f"{bank}.{expert}" for expert in range(4)]:
        assert list(convert(tiny(family), exclude=exclude, include_head=True).conversion_report.skipped) == [
            "model.layers.1.mlp.experts"
        ]
    with pytest.raises(ValueError, match=r"part of model\.layers\.1\.mlp\.experts.* not 3\."):
        convert(tiny(family), exclude=names[:-1])
    with pytest.raises(ValueError, match="matches no module"):
        convert(tiny(family), exclude=f"{bank}.4")


@pytest.mark.parametrize("cast", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("given", [torch.float32, torch.float16])
def test_under_autocast_layers_return_what_float_ones_do(given, cast):
    source, experts = nn.Linear(96, 40, dtype=torch.float16), random_experts().half()
    x, ids, weights = inputs_for(experts)
    with torch.autocast("cpu", cast):
        ours, theirs = MXFP4Linear.from_linear(source)(x.to(given)), source(x.to(given))
        assert experts(x.to(given), ids, weights).dtype == given
    assert ours.dtype == theirs.dtype == cast and relative(ours, theirs) < 0.15


def test_a_converted_head_is_resized(tmp_path):
    model = convert(tiny("mixtral"), precision="a8w4", rotation=32, include_head=True)
    model.lm_head.precision = "a16w4"
    before = logits(model)
    model.resize_token_embeddings(133, mean_resizing=False)
    assert (type(model.lm_head), model.lm_head.weight.shape) == (nn.Linear, (133, 64))
    assert relative(logits(model)[..., :128], before) < 0.01
    save(model, tmp_path)
    assert_same(load(tmp_path), model)


def test_parameters_are_counted_as_before(tmp_path):
    model = tiny("gpt_oss")
    expected = model.num_parameters(), model.model.num_parameters(exclude_embeddings=True)
    save(convert(model), tmp_path)
    for each in model, load(tmp_path), copy.deepcopy(model):
        assert (each.num_parameters(), each.model.num_parameters(exclude_embeddings=True)) == expected
    held = sum(each.nbytes for each in model.state_dict().values())
    assert model.get_memory_footprint() == pytest.approx(held, rel=0.01)


def test_weights_that_have_no_counterpart_are_reported():
    with pytest.warns(UserWarning, match="JetMoeParallelExperts, which has no MXFP4 counterpart"):
        report = convert(any_model("jetmoe")).conversion_report
    assert "model.layers.0.mlp.input_linear" in report.skipped
    assert "not linear layers: 1 x embedding" in str(report)
