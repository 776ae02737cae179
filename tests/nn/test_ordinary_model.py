"""However a model was quantised, other libraries treat it as one of their own quantised models."""

import copy
import subprocess
import sys
from collections import OrderedDict

import peft
import pytest
import torch
import transformers
from torch import nn
from transformers import AutoModelForCausalLM

from fp4gemm.nn import Fp4GemmConfig, MXFP4Linear, convert, load, modules, save
from fp4gemm.nn.packed import PackedModule
from tests.nn.any_model import any_model
from tests.nn.layers import relative
from tests.nn.tiny_models import TOKENS, convert_with_twin, logits, tiny, typical_error

pytestmark = pytest.mark.filterwarnings("ignore:fp4gemm.nn.convert")
each_door = pytest.mark.parametrize("door", ["convert", "load", "from_pretrained"])


def through(door, floats, folder, auto=AutoModelForCausalLM, **options):
    floats.save_pretrained(folder / "floats")
    if door == "from_pretrained":
        return auto.from_pretrained(folder / "floats", quantization_config=Fp4GemmConfig(**options))
    model = convert(auto.from_pretrained(folder / "floats"), **options)
    if door == "load":
        save(model, folder / "mxfp4")
        return load(folder / "mxfp4", batch_invariant=options.get("batch_invariant", False))
    return model


@each_door
def test_it_carries_its_config_and_quantiser_and_no_methods(door, tmp_path, monkeypatch):
    # An earlier test's smoothed model may have left its hook.
    monkeypatch.setattr(torch.nn.modules.module, "_global_module_registration_hooks", OrderedDict())
    model = through(door, tiny("mixtral"), tmp_path, precision="a8w4")
    assert type(model) is transformers.MixtralForCausalLM and not any(map(callable, vars(model).values()))
    assert model.is_quantized and type(model.hf_quantizer).__name__ == "MXFP4Quantizer"
    assert (
        isinstance(config := model.config.quantization_config, Fp4GemmConfig) and config.precision == "a8w4"
    )
    assert type(model.lm_head) is nn.Linear
    assert not torch.nn.modules.module._global_module_registration_hooks
    model.model.save_pretrained(tmp_path / "base")
    torch.testing.assert_close(load(tmp_path / "base").state_dict(), model.model.state_dict())


@each_door
@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text", "mixtral"])
def test_dequantize_gives_the_float_twin(door, family, tmp_path):
    floats = tiny(family)
    model = through(door, floats, tmp_path)
    model.save_pretrained(tmp_path / "saved")
    model, twin = model.dequantize(), convert_with_twin(floats)[1]
    assert all(type(each) is nn.Parameter for each in model.parameters())
    assert not hasattr(model, "hf_quantizer") and not hasattr(model.config, "quantization_config")
    assert torch.equal(logits(model), logits(twin))
    model.save_pretrained(tmp_path / "floats again")
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "floats again")), logits(twin))


@each_door
def test_every_layer_is_asked_for_batch_invariance(door, tmp_path, monkeypatch):
    model, asked = through(door, tiny("llama4_text"), tmp_path, batch_invariant=True), []

    def noting(op):
        return lambda *args, **options: asked.append(options["batch_invariant"]) or op(*args, **options)

    for name in "linear", "moe":
        monkeypatch.setattr(modules, name, noting(getattr(modules, name)))
    expected = convert(tiny("llama4_text"))
    expected.load_state_dict(model.state_dict())
    assert typical_error(logits(model), logits(expected)) < 0.01
    layers = sum(isinstance(each, PackedModule) for each in model.modules())
    assert asked == layers * [True] + layers * [False]


def test_dequantize_to_another_dtype_takes_the_whole_model_along():
    model, twin = convert_with_twin(tiny("gpt_oss"))
    assert torch.equal(logits(model.dequantize(torch.float32)), logits(twin.float()))


def test_dequantize_gives_gpt2_its_own_layers():
    floats = any_model("gpt2")
    kinds = [type(each) for each in floats.modules()]
    assert [type(each) for each in convert(floats).dequantize().modules()] == kinds


@each_door
def test_peft_turns_checkpointing_on(door, tmp_path):
    model = peft.prepare_model_for_kbit_training(through(door, tiny("llama"), tmp_path), True)
    assert model.is_gradient_checkpointing and isinstance(model.model.layers[0].mlp.up_proj, MXFP4Linear)


@each_door
def test_a_classifiers_output_layers_stay_in_floats(door, tmp_path):
    config = transformers.DistilBertConfig(vocab_size=128, dim=64, n_layers=1, n_heads=2, hidden_dim=64)
    auto = transformers.AutoModelForSequenceClassification
    model = through(door, auto.from_config(config), tmp_path, auto)
    assert type(model.classifier) is type(model.pre_classifier) is nn.Linear
    assert isinstance(model.distilbert.transformer.layer[0].ffn.lin1, MXFP4Linear)


def test_any_modules_lm_head_is_converted_only_when_asked():
    model = nn.ModuleDict({"body": nn.Linear(32, 32), "lm_head": nn.Linear(32, 32)})
    assert type(convert(model).lm_head) is nn.Linear
    assert type(convert(model, include_head=True).lm_head) is MXFP4Linear


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(128)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2", pad_token="w0")


def test_the_advice_that_stops_pipeline_works(tmp_path):
    model = convert(tiny("llama"), rotation=32)
    save(model, tmp_path, tokenizer=tokenizer())
    with pytest.raises(ValueError, match=r"fp4gemm\.nn\.load\(folder\), and give pipeline"):
        transformers.pipeline("text-generation", str(tmp_path))
    pipeline = transformers.pipeline("text-generation", load(tmp_path), tokenizer=str(tmp_path), device="cpu")
    (answer,) = pipeline("w5 w6", max_new_tokens=4, do_sample=False, return_tensors=True)
    expected = model.generate(torch.tensor([[5, 6]]), max_new_tokens=4, do_sample=False)
    assert answer["generated_token_ids"] == expected[0].tolist()


@each_door
def test_trl_trains_it_with_a_quantised_head(door, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    model = through(door, tiny("llama", tie_word_embeddings=False), tmp_path, include_head=True)
    before = model(TOKENS, labels=TOKENS).loss
    arguments = trl.SFTConfig(
        str(tmp_path / "run"), max_steps=4, learning_rate=1e-2, report_to=[], use_cpu=True, save_strategy="no"
    )
    trainer = trl.SFTTrainer(
        model,
        arguments,
        train_dataset=datasets.Dataset.from_dict({"input_ids": TOKENS.tolist()}),
        processing_class=tokenizer(),
        peft_config=peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.train()
    assert isinstance(model.lm_head, MXFP4Linear)
    assert trainer.model(TOKENS, labels=TOKENS).loss < 0.8 * before


@pytest.fixture
def flux():
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2}
    sizes |= {"in_channels": 32, "joint_attention_dim": 32, "pooled_projection_dim": 32}
    floats = diffusers.FluxTransformer2DModel(**sizes, axes_dims_rope=(4, 4, 8)).eval()
    model = convert(copy.deepcopy(floats))
    floats.load_state_dict({name: each * 1 for name, each in model.named_parameters()})
    return model, floats


@torch.no_grad()
def denoised(model):
    torch.manual_seed(0)
    inputs = torch.randn(1, 4, 32), torch.randn(1, 3, 32), torch.randn(1, 32), torch.ones(1)
    return model(*inputs, img_ids=torch.zeros(4, 3), txt_ids=torch.zeros(3, 3)).sample


def test_diffusers_fuses_and_adapts_it(flux):
    from diffusers import FluxPipeline

    name, before = "transformer.transformer_blocks.0.attn.to_v", denoised(flux[0])
    adapter = {f"{name}.lora_A.weight": torch.randn(4, 32), f"{name}.lora_B.weight": torch.randn(32, 4)}
    fused = copy.deepcopy(flux[0])
    fused.fuse_qkv_projections()
    assert relative(denoised(fused), before) < 0.02
    for model in flux:
        FluxPipeline(*6 * [None], transformer=model).load_lora_weights(dict(adapter))
    assert relative(*map(denoised, flux)) < 0.02 < relative(denoised(flux[0]), before)


def test_diffusers_own_loader_stops_and_ours_goes_on(flux, tmp_path):
    from safetensors.torch import load_file

    model, floats = flux
    model.save_pretrained(tmp_path)
    for low_memory in True, False:
        with pytest.raises((ValueError, RuntimeError), match=r"shape|size mismatch"):
            type(model).from_pretrained(tmp_path, low_cpu_mem_usage=low_memory)
    blank = convert(type(model).from_config(floats.config)).eval()
    blank.load_state_dict(load_file(tmp_path / "diffusion_pytorch_model.safetensors"))
    assert torch.equal(denoised(blank), denoised(model))


def test_convert_needs_no_transformers():
    code = "import sys, torch; sys.modules['transformers'] = None; import fp4gemm.nn; "
    code += "fp4gemm.nn.convert(torch.nn.Linear(32, 8))"
    subprocess.run([sys.executable, "-c", code], check=True)
