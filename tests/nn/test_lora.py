import copy

import peft
import pytest
import torch
import transformers
from torch import nn

import fp4gemm
from fp4gemm.nn import MXFP4Linear, convert, load, prepare_for_peft, save
from tests.nn.folders import assert_same
from tests.nn.layers import half, random_linear, relative
from tests.nn.tiny_models import TOKENS, convert_with_twin, logits, tiny, typical_error

pytestmark = pytest.mark.filterwarnings("ignore:fp4gemm.nn.convert")


def with_lora(model, **options):
    torch.manual_seed(1)
    config = peft.LoraConfig(
        **{"r": 32, "target_modules": "all-linear", "init_lora_weights": False} | options
    )
    return peft.get_peft_model(prepare_for_peft(model), config)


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
        assert not isinstance(model.model.layers[0].self_attn.q_proj, nn.Linear)
        return prepare_for_peft(model)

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


def test_trainer_trains_and_saves_a_models_float_parameters(tmp_path):
    model = train(convert(tiny("llama"), exclude="lm_head"), tmp_path, 3)
    assert_same(load(tmp_path / "checkpoint-3"), model)


@pytest.mark.parametrize("targets", ["all-linear", ["o_proj", "gate_proj", "up_proj", "down_proj"]])
@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_moe"])
def test_the_usual_targets_take_a_moe_models_linear_layers(family, targets):
    model = with_lora(convert(tiny(family), exclude="lm_head"), r=4, target_modules=targets)
    model(TOKENS, labels=TOKENS).loss.backward()
    assert model.base_model.model.model.layers[1].self_attn.o_proj.lora_A["default"].weight.grad.any()


@pytest.mark.parametrize(
    ("targets", "exclude", "told"),
    [
        ({"target_modules": "all-linear"}, "lm_head", True),
        ({"target_modules": ["o_proj", "down_proj"]}, "lm_head", True),
        ({"target_modules": r".*(o_proj|experts\.\d+\.down_proj)"}, "lm_head", True),
        ({"target_modules": ["o_proj"], "target_parameters": ["mlp.experts.down_proj"]}, "lm_head", True),
        ({"target_modules": ["o_proj", "shared_experts.down_proj"]}, "lm_head", False),
        ({"target_modules": ["o_proj", "down_proj"]}, ["lm_head", "experts"], False),
    ],
)
def test_whoever_targets_mxfp4_experts_is_told(targets, exclude, told, recwarn):
    with_lora(convert(tiny("deepseek_v3"), exclude=exclude), r=4, **targets)
    assert sum("MXFP4 experts take no adapter" in str(each.message) for each in recwarn) == told


def test_a_second_adapter_that_targets_experts_is_told_too():
    model = with_lora(convert(tiny("qwen3_moe"), exclude="lm_head"), target_modules=["o_proj"])
    with pytest.warns(UserWarning, match=r"'second' targets routed experts, such as model\.layers\.0\.mlp"):
        model.add_adapter("second", peft.LoraConfig(target_modules=["o_proj", "down_proj"]))


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("rotation", [None, 32])
def test_merging_requantises_says_so_and_can_be_undone(rotation, safe_merge, layout):
    model = with_lora(nn.Sequential(random_linear(rotation=rotation)), target_modules=["0"], lora_bias=True)
    layer, x = model.base_model.model[0], half(8, 96)
    before, wanted = model(x), layer.base_layer.weight.dequantize() + layer.get_delta_weight("default")
    with pytest.warns(UserWarning, match="requantises"):
        model.merge_adapter(safe_merge=safe_merge)
    assert (
        relative(
            layer.base_layer.weight.dequantize(), fp4gemm.quantize(wanted, rotation=rotation).dequantize()
        )
        < 0.01
    )
    assert 0 < relative(model(x), before) < 0.15
    model.unmerge_adapter()
    assert torch.equal(model(x), before)


def test_a_merged_model_saves_and_an_unmerged_one_says_why_not(tmp_path):
    model = with_lora(convert(tiny("llama"), exclude="lm_head"))
    with pytest.raises(ValueError, match="has an adapter"):
        save(model.base_model.model, tmp_path)
    with pytest.warns(UserWarning, match="requantises"):
        merged = model.merge_and_unload()
    merged.save_pretrained(tmp_path)
    assert_same(load(tmp_path), merged)


def test_converting_after_adding_adapters_leaves_them_alone():
    original = tiny("llama")
    expected = with_lora(convert(copy.deepcopy(original), exclude="lm_head"))
    model = convert(with_lora(original), exclude="lm_head")
    assert isinstance(original.model.layers[0].mlp.up_proj.base_layer, MXFP4Linear)
    assert sum("adapter" in reason for reason in model.conversion_report.skipped.values()) == 28
    assert torch.equal(logits(model), logits(expected))
    with pytest.warns(UserWarning, match="requantises"):
        model.merge_and_unload()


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


@pytest.mark.parametrize("options", [{"use_dora": True}, {"init_lora_weights": "pissa"}])
def test_what_needs_a_float_weight_is_refused(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}=.* needs a float weight"):
        with_lora(nn.Sequential(random_linear()), target_modules=["0"], **options)
