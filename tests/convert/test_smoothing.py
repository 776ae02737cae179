import contextlib
import copy

import pytest
import torch
from torch import nn

import fp4gemm
from fp4gemm.nn.calibration.batches import read_batches
from fp4gemm.nn.calibration.blocks import Calibrator
from fp4gemm.nn.selection import select
from tests.convert.sources import config_in, converted, kl_in
from tests.nn.any_model import any_model
from tests.nn.layers import relative
from tests.nn.tiny_models import logits, tiny

pytestmark = pytest.mark.filterwarnings("ignore:fp4gemm.nn.convert")


def with_outliers(model):
    """A few channels of each norm are far larger than the rest, and weigh less in the layers after it."""
    for name, weight in model.named_parameters():
        if weight.dim() == 1 and ("norm" in name.lower() or "ln_" in name):
            weight.data.add_(torch.randn_like(weight) / 8)[5::32] *= 1 if "q_" in name or "k_" in name else 12
    return model


def smoothed_floats(model, exclude=(), batches=None):
    """Smooths the model and rounds nothing. Returns the layers' and their sources' names within a block."""
    layers = [names[0] for names in select(model, exclude).layers if "head" not in names[0]]
    batches = read_batches(torch.randint(3, 100, (4, 32)) if batches is None else batches, model, layers)
    calibrator = Calibrator(model, fp4gemm.Rounding(), 32, smooth=True)
    list(calibrator.blocks(layers, batches, lambda block: contextlib.nullcontext()))
    return {(layer.split(".")[-1], source.split(".")[-1]) for layer, source in calibrator.smoothed.items()}


def after(source, *layers):
    return {(layer, source) for layer in layers}


ATTENTION = after("input_layernorm", "q_proj", "k_proj", "v_proj")
MLP = after("post_attention_layernorm", "gate_proj", "up_proj") | after("up_proj", "down_proj")
LATENT = after("kv_a_layernorm", "kv_b_proj")
ROUTED = after("post_attention_layernorm", "experts", "gate")


@pytest.mark.parametrize(
    "kind, exclude, expected",
    [
        ("llama", (), ATTENTION | MLP),
        ("llama", ["k_proj", "up_proj"], set()),
        ("gemma", (), ATTENTION | MLP),  # its norms multiply by 1 + weight
        (
            "phi3",
            (),
            {("qkv_proj", "input_layernorm"), ("gate_up_proj", "post_attention_layernorm")}
            | after("gate_up_proj", "down_proj"),
        ),
        ("gpt2", (), {("c_attn", "ln_1"), ("c_fc", "ln_2")}),  # a GELU lies before its last layer
        ("bert", (), set()),  # its norms' outputs are the residual stream
        ("gpt_oss", (), ATTENTION | after("post_attention_layernorm", "experts", "router")),
        (
            "deepseek_v3",
            (),
            after("input_layernorm", "q_a_proj", "kv_a_proj_with_mqa")
            | after("q_a_layernorm", "q_b_proj")
            | LATENT
            | MLP
            | ROUTED,
        ),
        # The indexer reads the first two norms. On a text this short, it changes nothing further on.
        ("deepseek_v32", ["indexer"], LATENT | MLP | ROUTED),
    ],
)
def test_a_fold_is_made_wherever_it_changes_nothing(kind, exclude, expected):
    changes = {"index_topk": 64} if kind == "deepseek_v32" else {}
    model = any_model(kind, dtype=torch.float32)
    model = with_outliers(
        type(model)(type(model.config)(**model.config.to_dict() | changes)).eval() if changes else model
    )
    kept, original = model.state_dict(), copy.deepcopy(model)
    assert smoothed_floats(model, exclude) == expected
    assert relative(logits(model), logits(original)) < 1e-4
    assert any(not torch.equal(each, kept[key]) for key, each in model.state_dict().items()) == bool(expected)
    torch.testing.assert_close(kept, original.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["llama", "gemma"])
def test_sixteen_bit_models_get_the_same_folds(kind, dtype):
    assert smoothed_floats(with_outliers(any_model(kind, dtype=dtype))) == ATTENTION | MLP


def test_dead_and_huge_channels_stay_finite():
    model = nn.Sequential(nn.Sequential(nn.RMSNorm(64), nn.Linear(64, 64))).half()
    norm, layer = model[0]
    norm.weight.data[0], layer.weight.data[:, 1], norm.weight.data[2] = 0, 0, 4000
    x = torch.randn(8, 32, 64).half()
    x[:, :, 2] = 0
    x[:, 0, 2] = 100  # only in the first token, which the scales do not count
    expected = model(x)
    assert smoothed_floats(model, batches=x) == {("1", "0")}
    assert relative(model(x)[:, 1:], expected[:, 1:]) < 2e-3 and model(x).isfinite().all()


def test_the_command_smooths_to_gain_and_stores_what_it_changed(tmp_path):
    source = tmp_path / "source"
    model = tiny("qwen3_moe", initializer_range=0.05)
    for block in model.model.layers:
        block.input_layernorm.weight.data[5::32] *= 32
        block.post_attention_layernorm.weight.data[5::32] *= 32
        attention, mlp = block.self_attn, block.mlp
        for weight in (attention.q_proj, attention.k_proj, attention.v_proj, mlp.gate):
            weight.weight.data[:, 5::32] /= 32
        mlp.experts.gate_up_proj.data[..., 5::32] /= 32
    model.save_pretrained(source)
    flags = ["--self-calibrate", "--calibration-tokens", 512, "--precision", "a4w4"]
    smooth, rough = (
        converted(source, tmp_path / each, *flags, f"--{each}") for each in ("smooth", "no-smooth")
    )
    assert "smoothed the inputs of 8 of 10 layers" in smooth and kl_in(smooth) < kl_in(rough) / 4
    assert config_in(tmp_path / "smooth")["fp4gemm_smoothed"]
    assert "fp4gemm_smoothed" not in config_in(tmp_path / "no-smooth")
