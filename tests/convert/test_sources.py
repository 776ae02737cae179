"""Each published scheme gives the bytes that its values in floats do, under the source's names."""

import json

import pytest
import torch
import transformers

import fp4gemm
from tests.convert.sources import (
    BLOCK_FP8,
    config_in,
    converted,
    deepseek,
    in_fp8,
    refused,
    tensors_in,
    write_source,
    write_text,
)
from tests.nn.any_model import any_model, inputs_of, logits_of
from tests.nn.folders import assert_same, edit_config, settings
from tests.nn.tiny_models import tiny, typical_error

pytestmark = pytest.mark.filterwarnings("ignore:fp4gemm.nn.convert")


def assert_as_published(source, out):
    """Only scales and rotations come and go among the names, and only `quantization_config` in the config."""
    theirs, ours = (
        {key for key in tensors_in(each) if not key.endswith(("_scale", "_scale_inv", ".input_rotation"))}
        for each in (source, out)
    )
    assert ours == theirs
    theirs, ours = (config_in(each) | {"quantization_config": None} for each in (source, out))
    assert ours == theirs


@pytest.mark.parametrize("calibrated", [False, True])
def test_deepseek_in_block_fp8(calibrated, tmp_path, out):
    source, text = deepseek(tmp_path / "fp8", tmp_path / "bf16"), write_text(tmp_path / "text.txt", 600)
    output = converted(source, out, *(["--calibrate", text, "--calibration-tokens", 512] * calibrated))
    assert_as_published(source, out)
    floats, ours = tensors_in(tmp_path / "bf16"), tensors_in(out)
    mtp = [key for key in floats if key.startswith("model.layers.2.")]
    assert f"kept {len(mtp)} tensors" in output and all(torch.equal(ours[key], floats[key]) for key in mtp)
    left = config_in(out)["quantization_config"]["exclude"]
    assert {"model.layers.2.eh_proj", "model.layers.2.mlp.experts.*", "lm_head"} <= set(left)

    twin = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "bf16")
    options = {}
    if calibrated:
        ids = transformers.AutoTokenizer.from_pretrained(source).encode(text.read_text())[:512]
        options = {"rotation": 32, "calibration": torch.tensor([ids])}
    loaded = fp4gemm.nn.load(out)
    assert_same(loaded, fp4gemm.nn.convert(twin, exclude="lm_head", **options))
    assert loaded.generate(torch.tensor([[5, 6]]), min_new_tokens=3, max_new_tokens=3).shape == (1, 5)


def fp8_parts(block, name="weight_scale", shape=None):
    def encode(weight):
        codes, scales, values = in_fp8(
            weight, *(ours or size for ours, size in zip(block, weight.shape, strict=True))
        )
        return {"weight": codes, name: scales if shape is None else scales.reshape(shape)}, values

    return encode


def nvfp4_parts(modelopt):
    def encode(weight):
        """By compressed-tensors' own packer and decoder."""
        from compressed_tensors.compressors.nvfp4.base import NVFP4PackedCompressor
        from compressed_tensors.quantization import preset_name_to_scheme
        from compressed_tensors.quantization.utils import calculate_qparams

        scheme, blocks = preset_name_to_scheme("NVFP4A16", ["Linear"]), weight.float().unflatten(1, (-1, 16))
        overall = torch.tensor([2.0 ** int(torch.randint(8, 11, ()))])
        scales, _ = calculate_qparams(blocks.amin(2), blocks.amax(2), scheme.weights, overall)
        given = {"weight": weight.float(), "weight_scale": scales, "weight_global_scale": overall}
        parts = NVFP4PackedCompressor.compress(given, scheme)
        values = NVFP4PackedCompressor.decompress(parts, scheme)["weight"].to(weight.dtype)
        if not modelopt:
            return parts | {"input_global_scale": torch.ones(1)}, values
        renamed = {
            "weight": parts["weight_packed"],
            "weight_scale_2": 1 / overall[0],
            "input_scale": torch.ones(()),
        }
        return renamed | {"weight_scale": parts["weight_scale"]}, values

    return encode


def compressed(format, **weights):
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}


def quark(**weight):
    return {"quant_method": "quark", "global_quant_config": {"weight": weight}}


SCHEMES = {
    "fp8 by tensor": ({"quant_method": "fp8"}, fp8_parts((None, None), shape=())),
    "fp8 by block": (BLOCK_FP8 | {"weight_block_size": [48, 48]}, fp8_parts((48, 48), "weight_scale_inv")),
    "fbgemm by channel": ({"quant_method": "fbgemm_fp8"}, fp8_parts((1, None))),
    "compressed-tensors by block": (
        compressed("float-quantized", num_bits=8, type="float", block_structure=[48, 16]),
        fp8_parts((48, 16)),
    ),
    "quark by channel": (quark(dtype="fp8_e4m3"), fp8_parts((1, None), shape=-1)),
    "compressed-tensors nvfp4": (
        compressed("nvfp4-pack-quantized", num_bits=4, type="float", group_size=16),
        nvfp4_parts(modelopt=False),
    ),
    "modelopt nvfp4": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, nvfp4_parts(modelopt=True)),
    "modelopt nvfp4, in its own file": (None, nvfp4_parts(modelopt=True)),
}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_quantised_source_converts_as_its_values_do(scheme, tmp_path, out):
    # down_proj has K = 48, which MXFP4 cannot hold, so it is expanded.
    tiny("qwen3_moe", mlp_only_layers=[0], intermediate_size=48).save_pretrained(tmp_path / "bf16")
    (quantization, encode), config = SCHEMES[scheme], config_in(tmp_path / "bf16")
    floats, stored = tensors_in(tmp_path / "bf16"), {}
    for key, weight in floats.items():
        parts = {"weight": weight}
        if key.endswith("_proj.weight"):
            parts, floats[key] = encode(weight)
            assert 0 < (floats[key] - weight).norm() < 0.15 * weight.norm()
        stored |= {key.removesuffix("weight") + part: each.contiguous() for part, each in parts.items()}
    write_source(tmp_path / "bf16", config, floats)
    source = write_source(
        tmp_path / "source", config | {"quantization_config": quantization}, stored, files=3
    )
    if quantization is None:
        (source / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    converted(source, out)
    twin = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "bf16")
    assert_same(fp4gemm.nn.load(out), fp4gemm.nn.convert(twin, exclude="lm_head"))
    assert_as_published(tmp_path / "bf16", out)
    assert not (out / "hf_quant_config.json").exists() and not any(
        "input" in each and "scale" in each for each in tensors_in(out)
    )

    del stored[next(key for key in stored if key.endswith(("weight_scale", "weight_scale_inv")))]
    write_source(source, config_in(source), stored)
    assert "is missing" in refused(source, tmp_path / "damaged")


def test_experts_in_one_fp8_bank(source, tmp_path, out):
    floats, stored = tensors_in(source), tensors_in(source)
    for key in [key for key, each in floats.items() if each.dim() == 3]:
        parts = zip(*(in_fp8(each, 48, 48) for each in floats[key]), strict=True)
        stored[key], stored[f"{key}_scale_inv"], floats[key] = map(torch.stack, parts)
    config = config_in(source)
    converted(write_source(source, config, floats), tmp_path / "expected")
    config["quantization_config"] = BLOCK_FP8 | {"weight_block_size": [48, 48]}
    converted(write_source(source, config, stored), out)
    torch.testing.assert_close(tensors_in(out), tensors_in(tmp_path / "expected"), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_floats(dtype, tmp_path, out):
    tiny("llama", dtype).save_pretrained(tmp_path / "source")
    converted(tmp_path / "source", out)
    original = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "source")
    assert_same(fp4gemm.nn.load(out), fp4gemm.nn.convert(original, exclude="lm_head"))


@pytest.mark.parametrize(
    "quantization, name",
    [
        ({"quant_method": "awq"}, "'awq'"),
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'"),
        (compressed("pack-quantized", num_bits=4, type="int", group_size=32), "int4, as 'pack-quantized'"),
        (
            compressed("float-quantized", num_bits=8, type="float") | {"transform_config": {"a": 1}},
            "transform_config",
        ),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "'NVFP4_AWQ'"),
        (quark(dtype="int4"), "'int4'"),
        (BLOCK_FP8 | {"expert_dtype": "fp4"}, "already quantised to MXFP4"),
        (BLOCK_FP8 | {"weight_block_size": [128, 0]}, "block size is [128, 0]"),
        ({"quant_method": "compressed-tensors", "config_groups": [1]}, "is damaged"),
    ],
)
def test_any_other_scheme_is_refused_by_name_before_the_weights_are_opened(quantization, name, llama, out):
    edit_config(llama, lambda config: config.update(quantization_config=quantization))
    (llama / "model.safetensors").unlink()
    assert name in refused(llama, out) and not out.exists()


def as_kimi(config, tensors):
    config["architectures"] = ["KimiK25ForConditionalGeneration"]
    config["text_config"]["model_type"] = "kimi_k2"
    return {
        key.replace("language_model.model.blocks", "language_model.model.layers"): each
        for key, each in tensors.items()
    }


def as_deepseek_v4(config, tensors):
    config |= {"num_hash_layers": 1, "compress_ratios": [0, 4], "a_field_for_engines": [1]}
    return {key.removeprefix("model."): each for key, each in tensors.items()}


@pytest.mark.parametrize(
    "kind, task, publish",
    [
        ("kimi_k25", "image", as_kimi),
        ("deepseek_v4", "causal", as_deepseek_v4),
        ("mixtral", "causal", None),
        (
            "gpt2",
            "causal",
            lambda config, tensors: {key.removeprefix("transformer."): tensors[key] for key in tensors},
        ),
    ],
)
def test_published_names_and_config_fields_stay(kind, task, publish, tmp_path, out):
    model, source = any_model(kind, task), tmp_path / "source"
    model.save_pretrained(source)
    if publish:
        config = config_in(source)
        write_source(source, config, publish(config, tensors_in(source)))
    assert "KL divergence" in converted(source, out)
    assert_as_published(source, out)
    if kind == "kimi_k25":
        assert "language_model.model.layers.1.mlp.experts.0.up_proj.weight_scale" in tensors_in(out)
    loaded, inputs = fp4gemm.nn.load(out), inputs_of(model)
    expected = fp4gemm.nn.convert(type(model).from_pretrained(source, config=model.config), exclude="lm_head")
    assert settings(loaded) == settings(expected)
    assert typical_error(logits_of(loaded, inputs), logits_of(expected, inputs)) < 0.02


def test_layers_that_share_a_stored_tensor_are_converted_all_or_none(tmp_path, out):
    any_model("kimi_k25", "image").save_pretrained(tmp_path / "source")
    output = converted(tmp_path / "source", out, "--exclude", "vision_tower.*.q_proj")
    assert "stored in one tensor with" in output
    assert_as_published(tmp_path / "source", out)
    assert not any("vision" in name and "v_proj" in name for name in settings(fp4gemm.nn.load(out)))
