import copy
import dataclasses

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import fp4gemm
from fp4gemm.nn import MXFP4Linear, convert, load, save
from fp4gemm.nn.packed import PackedModule
from tests.nn.any_model import any_model
from tests.nn.layers import half, random_linear, relative
from tests.nn.tiny_models import TOKENS, convert_with_twin, logits, tiny, typical_error

pytestmark = pytest.mark.filterwarnings("ignore:fp4gemm.nn.convert")


def with_lora(model, **options):
    torch.manual_seed(1)
    config = peft.LoraConfig(
        **{"r": 32, "target_modules": "all-linear", "init_lora_weights": False} | options
    )
    return peft.get_peft_model(model, config)


def train(model, folder, steps, resume=None):
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        save_steps=3,
        learning_rate=1e-2,
        lr_scheduler_type="constant",
        gradient_checkpointing=True,
        report_to=[],
        use_cpu=True,
    )
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    transformers.Trainer(model, arguments, train_dataset=data).train(resume_from_checkpoint=resume)
    return model.eval()


def test_results_and_gradients_match_the_dequantised_twins():
    models = [with_lora(each) for each in convert_with_twin(tiny("llama"), exclude="lm_head")]
    assert typical_error(*map(logits, models)) < 0.03
    for model in models:
        model(TOKENS, labels=TOKENS).loss.backward()
    gradients = [
        torch.cat([p.grad.flatten() for p in each.parameters() if p.requires_grad]) for each in models
    ]
    assert relative(*gradients) < 0.05


@pytest.mark.parametrize("door", ["convert", "load", "from_pretrained"])
def test_trainer_saves_and_resumes_and_the_adapter_loads(door, tmp_path):
    tiny("qwen3_moe").save_pretrained(tmp_path / "base")
    auto = transformers.AutoModelForCausalLM

    def base():
        if door == "from_pretrained":
            return auto.from_pretrained(
                tmp_path / "base", quantization_config=fp4gemm.nn.Fp4GemmConfig(rotation=32)
            )
        model = convert(auto.from_pretrained(tmp_path / "base"), exclude="lm_head")
        if door == "load":
            save(model, tmp_path / "mxfp4")
            model = load(tmp_path / "mxfp4")
        return model

    options = {"target_modules": ["q_proj", "o_proj"], "init_lora_weights": True, "task_type": "CAUSAL_LM"}
    whole = train(with_lora(base(), **options), tmp_path / "run", 5)
    resumed = train(with_lora(base(), **options), tmp_path / "run", 5, tmp_path / "run/checkpoint-3")
    assert whole(TOKENS, labels=TOKENS).loss < 0.8 * base()(TOKENS, labels=TOKENS).loss
    whole.save_pretrained(tmp_path / "adapter")
    with_own_adapter = base()
    with_own_adapter.load_adapter(str(tmp_path / "adapter"))
    for each in resumed, peft.PeftModel.from_pretrained(base(), tmp_path / "adapter"):
        assert torch.equal(logits(each), logits(whole))
    assert typical_error(logits(with_own_adapter), logits(whole)) < 0.03
    with_own_adapter.save_pretrained(tmp_path / "again")
    assert (tmp_path / "again/adapter_model.safetensors").exists()


def test_trainer_refuses_a_model_with_no_adapter_until_it_is_dequantised(tmp_path):
    model = convert(tiny("llama"))
    with pytest.raises(ValueError, match="purely quantized"):
        train(model, tmp_path, 1)
    before = model.model.layers[0].mlp.up_proj.weight * 1
    assert not torch.equal(train(model.dequantize(), tmp_path, 1).model.layers[0].mlp.up_proj.weight, before)


def trained_names(model):
    model(
        TOKENS, labels=TOKENS[:, : 1 if "Classification" in type(model).__name__ else None] % 2
    ).loss.backward()
    return {name: each.shape for name, each in model.named_parameters() if each.grad is not None}


@pytest.mark.parametrize(
    "family, options",
    [
        ("deepseek_v3", {}),
        ("qwen3_moe", {"target_modules": ["o_proj", "gate_proj", "up_proj", "down_proj"]}),
        ("gpt_oss", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
        ("llama4_text", {"target_modules": ["o_proj"], "target_parameters": ["experts.down_proj"]}),
        ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["down_proj"]}),
        ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["mlp"]}),
        ("gpt_oss", {"target_modules": ["q_proj"], "modules_to_save": ["experts"]}),
    ],
)
def test_what_trains_in_a_float_model_trains_and_its_adapter_loads_and_merges(family, options, tmp_path):
    base, twin = convert_with_twin(tiny(family, initializer_range=0.08))
    by_transformers = copy.deepcopy([base, twin])
    twin = with_lora(twin, r=4, **options)
    assert trained_names(with_lora(copy.deepcopy(base), r=4, **options)) == trained_names(twin)
    for parameter in twin.parameters():
        if parameter.requires_grad:
            parameter.data *= 1.5
    twin.save_pretrained(tmp_path / "adapter")
    for each in by_transformers:  # whose 5.17 leaves out modules_to_save, in a float model too
        each.load_adapter(str(tmp_path / "adapter"))
    assert typical_error(*map(logits, by_transformers)) < 0.03
    unadapted, model = logits(base), peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert typical_error(logits(model), logits(twin)) < 0.03 < 0.1 < typical_error(unadapted, logits(twin))
    with model.disable_adapter():
        assert typical_error(logits(model), unadapted) < 0.03
    assert sum(isinstance(each, PackedModule) for each in model.modules()) == len(
        base.conversion_report.converted
    )
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert typical_error(logits(reopened(tmp_path / "merged")), logits(twin)) < 0.03


def test_an_adapter_that_holds_a_frozen_layers_bytes_opens(tmp_path):
    """As release 0.1 saved one with `modules_to_save`, when only the bias trained."""
    base = convert(tiny("llama"))
    model = with_lora(copy.deepcopy(base), target_modules=["q_proj"], modules_to_save=["o_proj"])
    for layer in model.base_model.model.model.layers:
        layer.self_attn.o_proj.bias.data += 1
    model.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "adapter_model.safetensors")
    tensors = {key: each.clone() for key, each in tensors.items() if not key.endswith("o_proj.weight")}
    tensors |= {
        f"base_model.model.{k}": each for k, each in base.state_dict().items() if "o_proj.weight_" in k
    }
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    assert torch.equal(logits(peft.PeftModel.from_pretrained(base, tmp_path)), logits(model))


@pytest.mark.filterwarnings("ignore:Found missing adapter keys")
@pytest.mark.parametrize(
    "family, targets, step",
    [
        ("qwen3_moe", "all-linear", {"target_parameters": ["gate.weight"]}),
        (
            "deepseek_v3",
            ["o_proj", "down_proj"],
            {"target_modules": ["o_proj", "mlp.down_proj", "shared_experts.down_proj"]},
        ),
    ],
)
def test_an_adapter_that_targets_experts_and_holds_nothing_for_them_opens(family, targets, step, tmp_path):
    """As release 0.1 saved one. The changelog's step takes its experts back to our kernels."""
    base = convert(tiny(family))
    model = with_lora(copy.deepcopy(base), target_modules=targets, init_lora_weights=True)
    for name, parameter in model.named_parameters():
        if "lora_B" in name and ".experts." not in name:
            parameter.data.normal_(std=0.1)
    model.save_pretrained(tmp_path)
    tensors = load_file(path := tmp_path / "adapter_model.safetensors")
    save_file({key: each.clone() for key, each in tensors.items() if ".experts." not in key}, path)
    for changes in {}, step:
        config = peft.LoraConfig(**{"r": 32, "target_modules": targets} | changes)
        if family == "qwen3_moe":
            config = dataclasses.replace(peft.LoraConfig.from_pretrained(tmp_path), **changes)
        opened = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path, config=config)
        assert typical_error(logits(opened), logits(model)) < 0.02
        assert any(".experts.lora" in name for name, _ in opened.named_parameters()) != bool(changes)


def reopened(folder):
    quantised = "quantization_config" in (folder / "config.json").read_text()
    return load(folder) if quantised else transformers.AutoModelForCausalLM.from_pretrained(folder)


def test_all_linear_takes_every_layer_of_a_loaded_model(tmp_path):
    save(convert(tiny("llama"), exclude="layers.0.mlp.up_proj"), tmp_path)
    assert sum(hasattr(each, "lora_A") for each in with_lora(load(tmp_path)).modules()) == 14


def test_a_classifiers_head_trains():
    config = tiny("llama", pad_token_id=0).config
    model = convert(transformers.AutoModelForSequenceClassification.from_config(config))
    assert "base_model.model.score.modules_to_save.default.weight" in trained_names(
        with_lora(model, task_type="SEQ_CLS")
    )


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("rotation", [None, 32])
def test_a_merged_layer_is_the_weight_plus_the_adapter_in_floats(rotation, safe_merge, layout):
    model = with_lora(nn.Sequential(random_linear(rotation=rotation)), target_modules=["0"], lora_bias=True)
    layer, x = model.base_model.model[0], half(8, 96)
    before, wanted = model(x), layer.base_layer.weight + layer.get_delta_weight("default")
    model.merge_adapter(safe_merge=safe_merge)
    assert type(layer.base_layer) is nn.Linear and relative(layer.base_layer.weight, wanted) < 2**-8
    assert relative(model(x), before) < 2**-7
    model.unmerge_adapter()
    assert relative(model(x), before) < 2**-7


@pytest.mark.parametrize("targets", ["all-linear", ["attn.c_proj"]])
def test_a_merged_gpt2_saves_its_square_weights_the_right_way_round(targets, tmp_path):
    model = with_lora(convert(any_model("gpt2")), target_modules=targets)
    expected, merged = logits(model), model.merge_and_unload()
    merged.save_pretrained(tmp_path)
    assert typical_error(logits(reopened(tmp_path)), expected) < 0.03
    save(convert(merged), tmp_path / "again")
    assert typical_error(logits(load(tmp_path / "again")), logits(merged)) < 0.01


def test_an_unmerged_model_says_why_it_cannot_be_saved(tmp_path):
    with pytest.raises(ValueError, match="has an adapter"):
        save(with_lora(convert(tiny("llama"))).base_model.model, tmp_path)


def test_converting_after_adding_adapters_leaves_them_alone():
    original = tiny("llama")
    expected = with_lora(convert(copy.deepcopy(original), exclude="lm_head"))
    model = convert(with_lora(original), exclude="lm_head")
    assert isinstance(original.model.layers[0].mlp.up_proj.base_layer, MXFP4Linear)
    assert sum("adapter" in reason for reason in model.conversion_report.skipped.values()) == 28
    assert torch.equal(logits(model), logits(expected))
    assert typical_error(logits(model.merge_and_unload()), logits(expected)) < 0.03


@pytest.mark.parametrize(
    "options, left",
    [
        ({"target_modules": ["o_proj"], "use_dora": True}, "self_attn.o_proj.base_layer"),
        ({"target_modules": [], "target_parameters": ["experts.down_proj"]}, "mlp.experts.base_layer"),
        ({"target_modules": ["q_proj"], "modules_to_save": ["o_proj"]}, "self_attn.o_proj.original_module"),
    ],
)
def test_layers_under_other_adapters_stay_in_floats(options, left):
    model = convert(with_lora(tiny("qwen3_moe"), **options))
    assert "needs its weight" in model.conversion_report.skipped[f"base_model.model.model.layers.0.{left}"]
    model(TOKENS, labels=TOKENS).loss.backward()
    assert all(each.grad is not None for each in model.parameters() if each.requires_grad)
