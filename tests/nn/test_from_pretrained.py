"""transformers' own doors: quantising on load, and opening an MXFP4 checkpoint."""

import copy
import gc
import json
import weakref

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

from fp4gemm import Rounding
from fp4gemm.integrations.transformers import quantizing
from fp4gemm.nn import Fp4GemmConfig, MXFP4Linear, convert, load, load_config, save
from tests.nn.folders import assert_same, edit_tensors
from tests.nn.tiny_models import logits, tiny

pytestmark = pytest.mark.filterwarnings("ignore:fp4gemm.nn.convert")


@pytest.mark.parametrize(
    "family, options",
    [
        ("llama", {}),
        ("mixtral", {"precision": "a8w4", "rotation": 32}),
        ("gpt_oss", {"precision": "a4w4", "rounding": Rounding(ties="away"), "exclude": ["layers.0"]}),
        ("llama4_text", {}),
    ],
)
def test_it_gives_what_convert_gives_and_saves_as_usual(family, options, tmp_path):
    tiny(family).save_pretrained(tmp_path / "floats")
    stored = (tmp_path / "floats/model.safetensors").read_bytes()
    floats = AutoModelForCausalLM.from_pretrained(tmp_path / "floats")
    expected = convert(floats, **options)
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path / "floats", quantization_config=Fp4GemmConfig(**options)
    )
    assert_same(model, expected)
    assert model.conversion_report == expected.conversion_report
    assert json.loads(model.config.to_json_string())["quantization_config"]["quant_method"] == "fp4gemm"
    assert (tmp_path / "floats/model.safetensors").read_bytes() == stored

    copy.deepcopy(model).save_pretrained(tmp_path / "mxfp4")
    assert_same(load(tmp_path / "mxfp4"), expected)
    config = load_config(tmp_path / "mxfp4")
    opened, found = AutoModelForCausalLM.from_pretrained(
        tmp_path / "mxfp4", config=config, output_loading_info=True
    )
    assert_same(opened, expected)
    assert not any(found.values())


def test_it_holds_one_float_weight_at_a_time(tmp_path, monkeypatch):
    tiny("qwen3_moe").save_pretrained(tmp_path)
    keep, seen, alive = quantizing.Fp4GemmQuantizer.keep_quantized, [], []

    def watched(self, model, key, values):
        seen.append(weakref.ref(values))
        alive.append(sum(each() is not None for each in seen))
        stand_in = keep(self, model, key, values)
        assert stand_in.untyped_storage().nbytes() == 2
        return stand_in

    monkeypatch.setattr(quantizing.Fp4GemmQuantizer, "keep_quantized", watched)
    AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=Fp4GemmConfig())
    assert alive == 12 * [1]


@pytest.mark.parametrize("family, converted", [("llama", False), ("mixtral", True)])
def test_the_head_is_converted_when_asked_unless_it_is_tied(family, converted, tmp_path):
    tiny(family).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=Fp4GemmConfig(include_head=True)
    )
    assert isinstance(model.lm_head, MXFP4Linear) == converted
    assert_same(model, convert(AutoModelForCausalLM.from_pretrained(tmp_path), include_head=True))


def test_a_new_task_head_stays_trainable(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    auto = transformers.AutoModelForSequenceClassification
    quantised = auto.from_pretrained(tmp_path, quantization_config=Fp4GemmConfig(include_head=True))
    assert "lacks it" in quantised.conversion_report.skipped["score"]
    save(convert(tiny("llama")), folder := tmp_path / "mxfp4")
    for model in quantised, auto.from_pretrained(folder, config=load_config(folder)):
        assert model.score.weight.requires_grad and isinstance(model.model.layers[0].mlp.up_proj, MXFP4Linear)


def test_a_device_map_is_planned_for_the_mxfp4_sizes_and_may_offload_only_floats(tmp_path):
    original = tiny("mixtral")
    original.save_pretrained(tmp_path / "floats")
    size = sum(each.nbytes for each in original.parameters())
    expected = convert(original, exclude="lm_head")
    save(expected, tmp_path / "mxfp4")
    doors = [
        (tmp_path / "floats", {"quantization_config": Fp4GemmConfig()}),
        (tmp_path / "mxfp4", {"config": load_config(tmp_path / "mxfp4")}),
    ]
    for folder, door in doors:

        def opened(folder=folder, door=door, **options):
            return AutoModelForCausalLM.from_pretrained(
                folder, **door, offload_folder=tmp_path / "disk", **options
            )

        assert_same(opened(device_map="auto", max_memory={"cpu": size * 2 // 3}), expected)
        offloaded = opened(device_map={"model": "cpu", "lm_head": "disk"})
        assert torch.equal(logits(offloaded), logits(expected))
        offloaded.save_pretrained(tmp_path / "again")
        assert_same(load(tmp_path / "again", device_map="auto"), expected)
        with pytest.raises(ValueError, match=r"offloads model\.layers\..* to 'disk'"):
            opened(device_map="auto", max_memory={"cpu": size // 5})


def test_bad_options_and_weights_are_named(tmp_path):
    with pytest.raises(ValueError, match="precision is 'fp8'"):
        Fp4GemmConfig("fp8")
    with pytest.raises(ValueError, match="rotation is 16"):
        Fp4GemmConfig(rotation=16)
    tiny("gpt_oss").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="did you mean 'lm_head'"):
        AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=Fp4GemmConfig(exclude="lm_haed"))
    edit_tensors(tmp_path, lambda tensors: tensors.pop("model.layers.1.mlp.experts.down_proj"))
    with pytest.raises(ValueError, match=r"model\.layers\.1\.mlp\.experts\.down_proj is missing"):
        AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=Fp4GemmConfig())


def test_a_deleted_model_is_freed_at_once():
    model = convert(tiny("llama"), exclude="lm_head")
    alive = weakref.ref(model.model.layers[0].mlp.up_proj)
    gc.collect()
    gc.disable()
    try:
        del model
        assert alive() is None
    finally:
        gc.enable()


def test_other_models_and_formats_keep_their_own_loaders():
    from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

    convert(tiny("llama"), exclude="lm_head")
    ours = {name for name, each in AUTO_QUANTIZER_MAPPING.items() if each.__module__.startswith("fp4gemm")}
    assert ours == {"fp4gemm", "fp4gemm-checkpoint"}
    assert tiny("llama").save_pretrained.__func__ is transformers.PreTrainedModel.save_pretrained
