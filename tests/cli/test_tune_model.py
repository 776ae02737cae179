"""The shapes that `fp4gemm tune --model` finds. tests/vllm compares them with what real engines call."""

import json
from pathlib import Path

import pytest

from tests.cli.invoke import invoke
from tests.support import DATA
from tests.vllm.flagship_configs import DEEPSEEK_V4, KIMI_K3

QUARK_MXFP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
DYNAMIC = {"is_dynamic": True, "round_method": "half_even", "scale_calculation_mode": "even"}


@pytest.fixture
def config(tmp_path, monkeypatch):
    def write(name, encoding="utf-8", **changes):
        entries = json.loads((DATA / "configs" / f"{name}.json").read_bytes()) | changes
        Path("config.json").write_text(json.dumps(entries), encoding)
        return "config.json"

    monkeypatch.chdir(tmp_path)
    return write


def layers(arguments):
    return [
        line
        for line in invoke(f"tune --count gfx950 --m 1 --model {arguments}").splitlines()
        if ": Mx" in line
    ]


@pytest.mark.parametrize(("encoding", "source"), [("utf-8", "config.json"), ("utf-8-sig", ".")])
def test_llama(config, encoding, source):
    config("llama-3.3-70b", encoding)
    assert layers(f"{source} --tp 8 --precision a4w4") == [
        "qkv_proj: Mx1280x8192 a4w4",
        "o_proj: Mx8192x1024 a4w4",
        "gate_up_proj: Mx7168x8192 a4w4",
        "down_proj: Mx8192x3584 a4w4",
    ]
    assert layers(f"{source} --tp 16")[0] == "qkv_proj: Mx768x8192 a16w4"  # two ranks hold each KV head


def test_gpt_oss_has_only_experts_which_are_padded_or_dealt_out(config):
    options = "a16w4, activation SwiGLU alpha=1.702 limit=7.0 up_offset=1.0"
    options += ", gate_up_bias bfloat16, down_bias bfloat16"
    assert layers(f"{config('gpt-oss-120b')} --tp 8") == [f"experts: Mx384x2880x128x4 {options}"]
    assert layers("config.json --tp 64 --ep") == [f"experts: Mx2880x2880x2x4 {options}, expert_map int32"]


def test_deepseek_takes_the_checkpoints_precision_and_leaves_out_what_it_does(config):
    quark = {
        "quant_method": "quark",
        "global_quant_config": {"weight": QUARK_MXFP4, "input_tensors": QUARK_MXFP4 | DYNAMIC},
        "layer_quant_config": {"*.q_b_proj": {"weight": {"dtype": "fp8_e4m3"}}},
        "exclude": ["lm_head", "re:.*o_proj", "model.layers.[012].mlp.*"],
    }
    assert layers(f"{config('deepseek-r1', quantization_config=quark)} --tp 8") == [
        "fused_qkv_a_proj: Mx2112x7168 a4w4",
        "kv_b_proj: Mx4096x512 a16w4",
        "shared gate_up_proj: Mx512x7168 a4w4",
        "shared down_proj: Mx7168x256 a4w4",
        "experts: Mx256x7168x256x8 a4w4",
    ]


def test_deepseek_v4_has_only_experts_if_they_are_fp4(config):
    Path("config.json").write_text(json.dumps(DEEPSEEK_V4))
    assert layers("config.json --tp 2") == ["experts: Mx64x512x8x6 a8w4, activation SwiGLU limit=10.0"]
    Path("config.json").write_text(json.dumps(DEEPSEEK_V4 | {"expert_dtype": "fp8"}))
    assert "expert_dtype 'fp4'" in invoke("tune --count gfx950 --model config.json", 1)
    Path("config.json").write_text(json.dumps(DEEPSEEK_V4 | {"quantization_config": None}))
    assert "known only for 'fp8'" in invoke("tune --count gfx950 --model config.json", 1)


def test_kimi_k3s_experts_take_the_latent_size_and_a_narrow_share_is_padded(config):
    text = KIMI_K3["text_config"] | {"vocab_size": 163840}
    Path("config.json").write_text(json.dumps(KIMI_K3 | {"text_config": text}))
    options = "a16w4, activation SiTU gate_limit=4.0 up_limit=25.0"
    assert layers(".") == [f"experts: Mx128x256x8x6 {options}"]
    assert layers(". --tp 2") == [f"experts: Mx256x256x8x6 {options}"]
    assert layers(". --tp 2 --ep") == [f"experts: Mx128x256x4x6 {options}, expert_map int32"]


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, "--tp 3", "its 8 KV heads cannot be cut among 3 ranks"),
        ({}, "--tp 128", "its 64 attention heads cannot be cut among 128 ranks"),
        ({"intermediate_size": 384}, "--tp 8", "the 384 inputs of down_proj cannot be cut among 8 ranks"),
        ({"hidden_size": 8208, "num_attention_heads": 8}, "", "in qkv_proj, K is 8208"),
        ({"model_type": "gemma2"}, "", "its architecture, gemma2, is not one whose layers in vLLM are known"),
        ({"model_type": "novel", "architectures": []}, "", "the model_type of config.json is 'novel'"),
        ({"hidden_size": "wide"}, "", "transformers refuses config.json"),
    ],
)
def test_what_cannot_be_served_is_refused_with_its_cause(config, changes, options, message):
    assert message in invoke(f"tune --count gfx950 --model {config('llama-3.3-70b', **changes)} {options}", 1)


@pytest.mark.parametrize("arguments", ["", "1x32x32 --model config.json", "1x32x32 --tp 2"])
def test_it_takes_shapes_or_a_model(config, arguments):
    assert "either shapes" in invoke(f"tune --count gfx950 {arguments}", 2)
