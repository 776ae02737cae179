"""Tiny checkpoints with the fields and tensor formats of published ones."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file

import fp4gemm
from fp4gemm.nn import convert, load, save
from tests.nn.any_model import any_model, inputs_of, runs
from tests.nn.folders import assert_same, edit_config, edit_tensors, settings
from tests.nn.tiny_models import logits, tiny

pytestmark = pytest.mark.filterwarnings("ignore:fp4gemm.nn.convert")


def test_kimi_k25_is_found_by_its_model_type(tmp_path):
    model = convert(any_model("kimi_k25", "image"), exclude="lm_head")
    save(model, tmp_path, format="quark")

    def as_published(config):
        config["architectures"] = ["KimiK25ForConditionalGeneration"]
        config["auto_map"] = {"AutoConfig": "configuration_kimi_k25.KimiK25Config"}
        config["text_config"] |= {
            "model_type": "kimi_k2",
            "quantization_config": config.pop("quantization_config"),
        }

    expected = logits(load(tmp_path))
    edit_config(tmp_path, as_published)
    assert torch.equal(logits(load(tmp_path)), expected)


def test_kimi_k2_is_found_by_its_architecture_and_its_code_is_not_run(tmp_path):
    model = convert(tiny("deepseek_v3"), exclude="lm_head")
    save(model, tmp_path, format="quark")
    (tmp_path / "remote.py").write_text("raise SystemExit")
    edit_config(tmp_path, lambda c: c.update(model_type="kimi_k2", auto_map={"AutoConfig": "remote.Config"}))
    assert_same(load(tmp_path), model)
    edit_config(tmp_path, lambda config: config.update(architectures=["Unknown"]))
    with pytest.raises(ValueError, match=r"model_type .* is 'kimi_k2'"):
        load(tmp_path)


def in_fp8(weight, rows, columns):
    """Codes, a power-of-two scale for each block, and the values that they stand for."""
    counts = [-(-size // block) for size, block in zip(weight.shape, (rows, columns), strict=True)]
    scales = 2.0 ** torch.randint(-8, -5, counts)
    spread = torch.kron(scales, torch.ones(rows, columns))[: weight.shape[0], : weight.shape[1]]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return codes, scales, (codes.float() * spread).to(weight.dtype)


@pytest.mark.parametrize("format", ["quark", "compressed-tensors"])
def test_fp8_attention_beside_mxfp4_is_expanded_with_a_notice(format, tmp_path):
    model = convert(tiny("deepseek_v3"), precision="a4w4", exclude=["self_attn", "lm_head"])
    stored = {}
    for name, module in model.named_modules():
        if "self_attn" in name and type(module) is torch.nn.Linear:
            codes, scales, module.weight.data = in_fp8(module.weight.data, 1, module.in_features)
            stored |= {
                f"{name}.weight": codes,
                f"{name}.weight_scale": scales[:, 0] if format == "quark" else scales,
            }
    save(model, tmp_path, format=format)
    edit_tensors(tmp_path, lambda tensors: tensors.update(stored))
    if format == "quark":
        spec = {"dtype": "fp8_e4m3", "qscheme": "per_channel"}
        entry = {"layer_quant_config": {"*self_attn*": {"weight": spec, "input_tensors": spec}}}
        edit_config(tmp_path, lambda config: config["quantization_config"].update(entry))
    else:
        group = {
            "targets": ["re:.*self_attn"],
            "format": "float-quantized",
            "weights": {"num_bits": 8, "type": "float"},
        }
        edit_config(tmp_path, lambda config: config["quantization_config"]["config_groups"].update(fp8=group))
    with pytest.warns(UserWarning, match="10 FP8 matrices.* are expanded to torch.bfloat16"):
        assert_same(load(tmp_path), model)
    edit_tensors(tmp_path, lambda tensors: tensors.pop(next(reversed(stored))))
    with pytest.raises(ValueError, match="weight_scale is missing"):
        load(tmp_path)


def test_deepseek_v4_has_fp4_experts_and_fp8_blocks(tmp_path):
    original = any_model("deepseek_v4")
    original.save_pretrained(tmp_path / "floats")
    floats, stored = (
        {key: each.clone() for key, each in load_file(tmp_path / "floats/model.safetensors").items()},
        {},
    )
    for key, weight in floats.items():
        name = key.removeprefix("model.").removesuffix(".weight")
        if ".experts." in key:
            data, scales = fp4gemm.quantize(weight).to_packed()
            stored |= {
                f"{name}.weight": data.view(torch.int8),
                f"{name}.scale": scales.view(torch.float8_e8m0fnu),
            }
        elif name.endswith(("wq_a", "wo_a", "wo_b", "shared_experts.w2")):
            codes, scales, floats[key] = in_fp8(weight, 48, 48)
            stored |= {f"{name}.weight": codes, f"{name}.scale": scales.to(torch.float8_e8m0fnu)}
        else:
            stored[key.removeprefix("model.")] = weight
    save_file(floats, tmp_path / "floats/model.safetensors")
    expected = type(original).from_pretrained(tmp_path / "floats")
    if not runs(expected, inputs_of(expected)):
        pytest.skip("this transformers cannot run the model in bf16")
    linear = [name for name, each in expected.named_modules() if isinstance(each, torch.nn.Linear)]
    convert(expected, precision="a8w4", exclude=linear)

    original.config.save_pretrained(tmp_path)
    save_file(stored, tmp_path / "model.safetensors")
    scheme = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [48, 48]}
    edit_config(tmp_path, lambda config: config.update(quantization_config=scheme, expert_dtype="fp4"))
    with pytest.warns(UserWarning, match="8 FP8 matrices"):
        loaded = load(tmp_path)
    assert len(settings(loaded)) == 2
    assert_same(loaded, expected)
    edit_config(tmp_path, lambda config: config.pop("expert_dtype"))
    with pytest.raises(ValueError, match="quant_method is 'fp8'"):
        load(tmp_path)


@pytest.mark.parametrize("rows", [448, 576])
def test_fp8_blocks_have_the_size_that_quark_states(rows, tmp_path):
    model = convert(tiny("llama", intermediate_size=rows), exclude="up_proj")
    stored = {}
    for name, module in model.named_modules():
        if name.endswith("up_proj"):
            codes, scales, module.weight.data = in_fp8(module.weight.data, 128, 128)
            stored |= {f"{name}.weight": codes, f"{name}.weight_scale": scales}
    save(model, tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors.update(stored))

    def state(block):
        entry = {"*up_proj": {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_block", "block_size": block}}}
        edit_config(tmp_path, lambda config: config["quantization_config"].update(layer_quant_config=entry))

    state([128, 128])
    with pytest.warns(UserWarning, match="2 FP8 matrices"):
        assert_same(load(tmp_path), model)
    for block, message in (None, "states no block size"), ([64, 64], r"blocks of \[64, 64\]"):
        state(block)
        with pytest.raises(ValueError, match=message), pytest.warns(UserWarning):
            load(tmp_path)


def quantiser_names(scheme, tensors):
    for key in [key for key in tensors if key.endswith("weight_scale")]:
        tensors[key.replace("weight_scale", "weight_quantizer.scale")] = tensors.pop(key)
        tensors[key.replace("weight_scale", "input_quantizer.scale")] = torch.ones(())


def lists_of_one(scheme, tensors):
    layer = scheme["global_quant_config"]
    layer |= {key: [layer[key]] for key in ("weight", "input_tensors")}


def replaced_by(**fields):
    return lambda scheme, tensors: (scheme.clear(), scheme.update(fields))


AUTO_ROUND = {
    "quant_method": "auto-round",
    "packing_format": "auto_round:llm_compressor",
    "data_type": "mx_fp",
    "bits": 4,
    "group_size": 32,
}


@pytest.mark.parametrize(
    "format, precision, change",
    [
        ("quark", "a8w4", quantiser_names),
        ("quark", "a4w4", lists_of_one),
        ("quark", "a16w4", lambda scheme, tensors: scheme.update(algo_config={"name": "awq"})),
        ("compressed-tensors", "a16w4", replaced_by(**AUTO_ROUND)),
        ("compressed-tensors", "a4w4", replaced_by(**AUTO_ROUND, act_bits=4, act_data_type="mx_fp")),
        ("quark", "a8w4", replaced_by(quant_method="fp8", store_dtype="mxfp4", weight_block_size=[128, 128])),
    ],
)
def test_other_spellings_load(format, precision, change, tmp_path):
    # AutoRound takes the scales of activations by the OCP's rule.
    floor = format == "compressed-tensors" and precision == "a4w4"
    model = convert(
        tiny("qwen3_moe"), precision=precision, rounding=fp4gemm.Rounding(scale="floor" if floor else "even")
    )
    save(model, tmp_path, format=format)

    def edit(config):
        config.pop("fp4gemm_activation_rounding", None)
        edit_tensors(tmp_path, lambda tensors: change(config["quantization_config"], tensors))

    edit_config(tmp_path, edit)
    assert_same(load(tmp_path), model)


def test_auto_rounds_other_types_are_named(tmp_path):
    save(convert(tiny("llama")), tmp_path, format="compressed-tensors")
    scheme = AUTO_ROUND | {"extra_config": {"mlp": {"data_type": "nv_fp", "group_size": 16}}}
    edit_config(tmp_path, lambda config: config.update(quantization_config=scheme))
    with pytest.raises(ValueError, match="data_type='nv_fp'"):
        load(tmp_path)


@pytest.mark.parametrize("format", ["quark", "compressed-tensors"])
def test_an_mtp_layer_loads_and_is_saved_again(format, tmp_path):
    """GLM-4's is a block past the last, in MXFP4 like the others."""
    deeper = any_model("glm4_moe")
    deeper.model.layers.append(copy.deepcopy(deeper.model.layers[1]))
    save(convert(deeper, rotation=32), tmp_path / "first")
    edit_tensors(tmp_path / "first", lambda tensors: tensors.update({"mtp.fc.weight": torch.randn(64, 128)}))
    model = load(tmp_path / "first")
    assert len(model.model.layers) == 2
    model.save_pretrained(tmp_path / "second", format=format)
    load(tmp_path / "second").save_pretrained(tmp_path / "third")
    first, third = (load_file(tmp_path / name / "model.safetensors") for name in ("first", "third"))
    assert any(".layers.2.mlp.experts.0." in key for key in first)
    torch.testing.assert_close(third, first, rtol=0, atol=0)
    assert "mtp.fc" in (tmp_path / "third/config.json").read_text()
