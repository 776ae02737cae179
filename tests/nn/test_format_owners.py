"""Each checkpoint format, on files written and read by the package that owns it."""

import copy
import os

import pytest
import torch
import transformers

from fp4gemm.nn import MXFP4Experts, MXFP4Linear, convert, load, save
from tests.nn.folders import save_with_compressed_tensors
from tests.nn.tiny_models import convert_with_twin, logits, tiny, typical_error

os.environ.setdefault("QUARK_DISABLE_COMPILE", "1")


def precisions(model):
    return {each.precision for each in model.modules() if isinstance(each, MXFP4Linear | MXFP4Experts)}


def assert_same_values(loaded, expected):
    """Compares values and not bytes, as Quark writes -0 as +0."""
    layers = [
        (name, each)
        for name, each in expected.named_modules()
        if isinstance(each, MXFP4Linear | MXFP4Experts)
    ]
    for name, layer in layers:
        for key, weight in layer.weights().items():
            assert torch.equal(loaded.get_submodule(name).held(key).dequantize(), weight.dequantize())
    assert layers and torch.equal(logits(loaded), logits(expected))


def test_transformers_reads_our_gpt_oss_checkpoint(tmp_path):
    model, twin = convert_with_twin(tiny("gpt_oss"), exclude=["self_attn", "lm_head"])
    save(model, tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=transformers.Mxfp4Config(dequantize=True)
    )
    torch.testing.assert_close(theirs.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert torch.equal(logits(load(tmp_path)), logits(model))


@pytest.mark.parametrize(
    "preset, precision", [("MXFP4A16", "a16w4"), ("MXFP4", "a4w4"), ("MXFP4xFP8", "a8w4")]
)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_we_read_what_compressed_tensors_writes(family, preset, precision, tmp_path):
    theirs = tiny(family)
    ours = convert(
        copy.deepcopy(theirs), precision=precision, exclude=["lm_head", "mlp"][: 1 + (family != "llama")]
    )
    save_with_compressed_tensors(theirs, preset, tmp_path, ["lm_head"])

    loaded = load(tmp_path)
    assert precisions(loaded) == {precision}
    torch.testing.assert_close(loaded.state_dict(), ours.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["a16w4", "a4w4"])
def test_compressed_tensors_reads_what_we_write(precision, tmp_path):
    model, twin = convert_with_twin(tiny("llama"), precision, exclude="lm_head")
    save(model, tmp_path, format="compressed-tensors")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(logits(theirs), logits(twin))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gpt_oss", "qwen3_moe"])
def test_we_read_what_quark_writes(family, tmp_path):
    from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors
    from quark.torch.utils.llm import preprocess_for_quantization

    theirs = tiny(family)
    ours = convert(copy.deepcopy(theirs), precision="a4w4", exclude="lm_head")
    preprocess_for_quantization(theirs)
    quantizer = ModelQuantizer(LLMTemplate.get(family).get_config("mxfp4"))
    export_safetensors(quantizer.freeze(quantizer.quantize_model(theirs)), tmp_path)

    loaded = load(tmp_path)
    assert precisions(loaded) == {"a4w4"}
    assert_same_values(loaded, ours)


@pytest.mark.slow
def test_quark_applies_our_rotation(tmp_path):
    from quark.torch import import_model_from_safetensors

    model = convert(tiny("llama"), rotation=32, exclude="lm_head")
    save(model, tmp_path)
    theirs = import_model_from_safetensors(tiny("llama"), str(tmp_path), device="cpu")
    assert typical_error(logits(theirs), logits(model)) < 0.03


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gpt_oss", "qwen3_moe"])
def test_quark_reads_what_we_write(family, tmp_path):
    from quark.torch import import_model_from_safetensors
    from quark.torch.utils.llm import preprocess_for_quantization

    model, twin = convert_with_twin(tiny(family), exclude="lm_head")
    save(model, tmp_path, format="quark")
    blank = tiny(family)
    preprocess_for_quantization(blank)
    theirs = import_model_from_safetensors(blank, str(tmp_path), device="cpu")
    assert typical_error(logits(theirs), logits(twin)) < 0.03
