"""An adapter from the float model is refused on a smoothed one, however the two meet."""

import copy
import subprocess
import sys

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import fp4gemm
from fp4gemm.nn import SelfCalibration
from fp4gemm.nn.calibration.smoothed import SMOOTHED_GUARD
from tests.nn.layers import relative
from tests.nn.tiny_models import logits, tiny

A4W4 = {"precision": "a4w4", "rotation": 32, "calibration": SelfCalibration(64)}
REFUSAL = r"was smoothed.*--no-smooth"


def lora():
    return peft.LoraConfig(target_modules=["q_proj", "up_proj", "down_proj"], init_lora_weights=False)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A smoothed model, and a folder with it and with an adapter from the float one."""
    folder, model = tmp_path_factory.mktemp("smoothed"), fp4gemm.nn.convert(tiny("llama"), **A4W4)
    model.save_pretrained(folder / "model")
    peft.get_peft_model(tiny("llama"), lora()).save_pretrained(folder / "adapter")
    return model, folder


MODELS = {
    "convert": lambda model, path: model,
    "load": lambda model, path: fp4gemm.nn.load(path),
    "from_pretrained": lambda model, path: AutoModelForCausalLM.from_pretrained(
        path, config=fp4gemm.nn.load_config(path)
    ),
    "dequantize": lambda model, path: copy.deepcopy(model).dequantize(),
}
WAYS = {
    "PeftModel": peft.PeftModel.from_pretrained,
    "load_adapter": lambda model, path: model.load_adapter(str(path)),
    "a part": lambda model, path: peft.inject_adapter_in_model(lora(), model.model.layers[0]),
    "a holder": lambda model, path: peft.get_peft_model(torch.nn.Sequential(model), lora()),
    "IA3": lambda model, path: peft.get_peft_model(model, peft.IA3Config()),
    "adaption prompt": lambda model, path: peft.get_peft_model(
        model, peft.AdaptionPromptConfig(adapter_len=2, adapter_layers=1)
    ),
}


@pytest.mark.parametrize("origin", MODELS)
def test_it_is_refused_before_the_model_changes(saved, origin):
    model = MODELS[origin](saved[0], saved[1] / "model")
    before = logits(model)
    for attach in WAYS.values():
        with pytest.raises(ValueError, match=REFUSAL):
            attach(model, saved[1] / "adapter")
    assert torch.equal(logits(model), before) and not hasattr(model, "peft_config")


def test_what_stops_other_readers_is_saved_and_saved_again(saved, tmp_path):
    fp4gemm.nn.load(saved[1] / "model").save_pretrained(tmp_path)
    for folder in saved[1] / "model", tmp_path:
        assert SMOOTHED_GUARD in load_file(folder / "model.safetensors")


@pytest.mark.slow
def test_it_is_refused_in_a_process_that_only_unpickles_the_model(saved, tmp_path):
    torch.save(saved[0], tmp_path / "model.pt")
    script = "import peft, sys, torch\n"
    script += "peft.PeftModel.from_pretrained(torch.load(sys.argv[1], weights_only=False), sys.argv[2])"
    command = [sys.executable, "-c", script, tmp_path / "model.pt", saved[1] / "adapter"]
    assert "was smoothed" in subprocess.run(command, capture_output=True, text=True).stderr


def test_the_way_out_works_and_other_models_are_left_alone(saved):
    model = fp4gemm.nn.convert(tiny("llama"), smooth=False, **A4W4)
    before = logits(model)
    assert relative(logits(peft.PeftModel.from_pretrained(model, saved[1] / "adapter")), before) > 0.1


def test_prompt_tuning_touches_no_layers_inputs_and_is_allowed(saved):
    prompts = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    assert logits(peft.get_peft_model(copy.deepcopy(saved[0]), prompts)).isfinite().all()


@pytest.mark.filterwarnings("ignore:fp4gemm.nn.convert")
def test_a_model_that_has_adapters_is_not_smoothed():
    model = peft.get_peft_model(tiny("llama"), lora())
    with pytest.raises(ValueError, match="merge them first"):
        fp4gemm.nn.convert(model, smooth=True, **A4W4)
    norm = model.model.model.layers[0].post_attention_layernorm
    before = norm.weight.clone()
    assert fp4gemm.nn.convert(model, **A4W4).conversion_report.converted
    assert torch.equal(norm.weight, before) and not hasattr(model.config, "fp4gemm_smoothed")


@pytest.mark.parametrize("smooth, message", [(True, "needs each layer's inputs"), ("no", "smooth is 'no'")])
def test_smoothing_that_cannot_be_done_is_refused(smooth, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fp4gemm.nn.convert(tiny("llama"), smooth=smooth)
