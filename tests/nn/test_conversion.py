import gc
import weakref

import pytest
import torch
from torch import nn

import fp4gemm
from fp4gemm.nn import MXFP4Experts, MXFP4Linear, convert
from tests.nn.layers import half, inputs_for, relative
from tests.nn.tiny_models import TOKENS, convert_with_twin, logits, rounded, tiny, typical_error

MOE_FAMILIES = ["gpt_oss", "deepseek_v3", "qwen3_moe"]


def converted(model):
    return [layer.name for layer in model.conversion_report.converted]


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_models_match_their_dequantised_twins(family):
    model = tiny(family)
    original = logits(model)
    model, twin = convert_with_twin(model, include_head=True)
    assert not [name for name, module in model.named_modules() if type(module) is nn.Linear]
    assert isinstance(model.model.layers[1].mlp.experts, MXFP4Experts)
    assert typical_error(logits(model), logits(twin)) < 0.03 < 0.15 < typical_error(original, logits(twin))
    assert model.generate(TOKENS, min_new_tokens=3, max_new_tokens=3).shape == (2, 19)


@pytest.mark.filterwarnings("ignore:fp4gemm.nn.convert")
@pytest.mark.parametrize(
    "family, activation, weigh_input",
    [
        ("gemma4_text", fp4gemm.GeGLU(), False),
        ("nemotron_h", fp4gemm.ReLU2(), False),
        ("llama4_text", fp4gemm.SwiGLU(), True),
    ],
)
def test_other_experts_match_their_twins_and_compile_whole(family, activation, weigh_input):
    model, twin = convert_with_twin(tiny(family, initializer_range=0.08), exclude="lm_head")
    experts = [each for each in model.modules() if isinstance(each, MXFP4Experts)][-1]
    assert (experts.activation, experts.weigh_input) == (activation, weigh_input)
    assert typical_error(logits(model), logits(twin)) < 0.03
    inputs = inputs_for(experts)
    assert torch.equal(torch.compile(experts, fullgraph=True, backend="eager")(*inputs), experts(*inputs))
    fp4gemm.nn.warm_up(model, max_tokens=2)


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_experts_match_transformers_own_on_every_token(family, layout):
    model, twin = convert_with_twin(tiny(family))
    twin.set_experts_implementation("eager")
    # Large enough to reach GPT-OSS's limit.
    x, ids, weights = half(32, 64) * 4, torch.rand(32, 4).topk(2).indices, torch.rand(32, 2)
    exact = twin.model.layers[1].mlp.experts.double()(x.double(), ids, weights.double())
    assert max(map(relative, model.model.layers[1].mlp.experts(x, ids, weights), exact)) < 2**-7


def test_a_converted_model_compiles_whole():
    model = convert(tiny("qwen3_moe", num_hidden_layers=1))
    assert torch.equal(logits(torch.compile(model, fullgraph=True, backend="eager")), logits(model))


def test_gradients_reach_the_embeddings_as_in_the_twin():
    models = convert_with_twin(tiny("gpt_oss", num_experts_per_tok=4))
    for model in models:
        model(TOKENS, labels=TOKENS).loss.backward()
    assert relative(*(model.get_input_embeddings().weight.grad for model in models)) < 0.05


@pytest.mark.parametrize(
    "exclude, left",
    [
        ("lm_head", 1),
        (["self_attn"], 8),
        (["model.layers.*.self_attn", "model.embed_tokens", "lm_head"], 9),
        (["layers.0"], 5),
        (["[qk]_proj", "mlp.experts"], 6),
    ],
)
def test_exclusion_patterns(exclude, left):
    model = convert(tiny("gpt_oss"), exclude=exclude, include_head=True)
    report = model.conversion_report
    assert (len(report.skipped), len(report.converted)) == (left, 11 - left)
    assert all(reason.startswith("excluded by") for reason in report.skipped.values())
    assert not any(
        isinstance(model.get_submodule(name), MXFP4Linear | MXFP4Experts) for name in report.skipped
    )


@pytest.mark.parametrize(
    "pattern, message", [("lm_haed", "did you mean 'lm_head'"), ("proj", "'proj'"), ("", "''")]
)
def test_a_pattern_that_matches_nothing_is_an_error_and_changes_nothing(pattern, message):
    model = tiny("llama")
    with pytest.raises(ValueError, match=message):
        convert(model, exclude=["q_proj", pattern])
    assert not any(isinstance(module, MXFP4Linear) for module in model.modules())


def test_it_reports_what_it_left_alone_and_why():
    class Scaled(nn.Linear):
        pass

    model = nn.ModuleDict(
        {
            "good": nn.Linear(64, 3),
            "odd": nn.Linear(48, 8),
            "wide": nn.Linear(32, 8, dtype=torch.float64),
            "custom": Scaled(32, 8),
            "hooked": nn.Linear(32, 8),
            "table": nn.Embedding(8, 32),
            "tied": nn.Linear(32, 8),
            "encoder": nn.TransformerEncoderLayer(32, 2, 64),
            "moe": nn.ModuleDict({"gate": nn.Linear(32, 4), "experts": nn.ModuleList()}),
            "gelu": tiny("qwen3_moe", hidden_act="gelu").model.layers[0].mlp.experts,
        }
    )
    model.tied.weight = model.table.weight
    model.hooked.register_forward_hook(print)
    with pytest.warns(UserWarning, match="left odd alone: K = 48"):
        convert(model)
    expected = {
        "odd": "K = 48",
        "wide": "float64",
        "custom": "Scaled",
        "hooked": "hooks",
        "tied": "shares its weight with table",
        "encoder.self_attn.out_proj": "MultiheadAttention",
        "encoder.linear1": "TransformerEncoderLayer",
        "encoder.linear2": "TransformerEncoderLayer",
        "moe.gate": "router",
        "gelu": "not a SwiGLU",
    }
    assert converted(model) == ["good"]
    assert model.conversion_report.skipped.keys() == expected.keys()
    assert all(expected[name] in reason for name, reason in model.conversion_report.skipped.items())


def test_each_old_weight_is_freed_before_the_next_is_converted():
    model, alive = nn.Sequential(*(nn.Linear(32, 32) for _ in range(3))), []
    weights = [weakref.ref(layer.weight) for layer in model]
    gc.disable()
    try:
        convert(
            model, progress=lambda layer, total: alive.append((sum(w() is not None for w in weights), total))
        )
    finally:
        gc.enable()
    assert alive == [(2, 3), (1, 3), (0, 3)]


def test_a_lone_layer_is_returned_with_its_sizes_and_error():
    source = nn.Linear(64, 16, dtype=torch.bfloat16)
    layer = convert(source, precision="a4w4")
    (report,) = layer.conversion_report.converted
    assert (type(layer), layer.precision, report.bytes_before, report.bytes_after) == (
        MXFP4Linear,
        "a4w4",
        2048,
        544,
    )
    assert report.error == pytest.approx(relative(rounded(source.weight), source.weight))


def test_a_layer_used_twice_stays_one_layer():
    shared = nn.Linear(32, 32)
    model = convert(nn.Sequential(shared, nn.ReLU(), shared))
    assert isinstance(model[0], MXFP4Linear) and model[0] is model[2]


def test_a_second_call_converts_the_rest_in_another_precision():
    model = convert(tiny("qwen3_moe"), exclude="experts", include_head=True)
    convert(model, precision="a4w4", rounding=fp4gemm.Rounding(scale="floor"))
    assert converted(model) == [f"model.layers.{i}.mlp.experts" for i in range(2)]
    assert (model.lm_head.precision, model.model.layers[0].mlp.experts.precision) == ("a16w4", "a4w4")
