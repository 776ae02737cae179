"""A rotation survives every way of saving a model, and no reader takes a rotated weight for a plain one."""

import copy
import json
import pickle

import pytest
import torch
import transformers

from fp4gemm.integrations.transformers.checkpoints.describing import GUARD
from fp4gemm.nn import MXFP4Experts, convert, load, save, warm_up
from tests.nn.folders import assert_same, edit_config, edit_tensors, save_with_compressed_tensors
from tests.nn.layers import inputs_for, random_experts, random_linear, random_weight, relative
from tests.nn.tiny_models import logits, tiny, typical_error

either_layer = pytest.mark.parametrize("make", [random_linear, random_experts])


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_rotating_leaves_the_error_of_rounding_alone(family):
    original = tiny(family, initializer_range=0.05)
    plain, rotated = (
        convert(copy.deepcopy(original), rotation=each, exclude="lm_head") for each in (None, 32)
    )
    assert typical_error(logits(rotated), logits(original)) < 1.3 * typical_error(
        logits(plain), logits(original)
    )
    assert all(0.1 < layer.error < 0.13 for layer in rotated.conversion_report.converted)


@either_layer
def test_copies_pickles_and_state_dicts_keep_it(make, layout):
    layer, other, plain = (
        make(rotation=32, precision="a8w4"),
        make(rotation=32, precision="a8w4"),
        make(precision="a8w4"),
    )
    other.load_state_dict(layer.state_dict())
    plain.load_state_dict(layer.state_dict(), assign=True)
    inputs = inputs_for(layer)
    warm_up(layer, *inputs, max_tokens=2)
    for each in other, plain, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert each.rotation == 32 and torch.equal(each(*inputs), layer(*inputs))


@either_layer
@pytest.mark.parametrize("ours, theirs", [(None, 32), (32, None)])
def test_a_state_dict_with_another_rotation_is_refused(make, ours, theirs):
    with pytest.raises(RuntimeError, match=f"has rotation={theirs} and this layer rotation={ours}"):
        make(rotation=ours).load_state_dict(make(rotation=theirs).state_dict(), strict=False)


@either_layer
def test_its_state_dict_has_keys_that_a_plain_layer_lacks(make):
    layer = make(rotation=32)
    assert not {key for key in make().state_dict() if key.endswith("blocks")} & layer.state_dict().keys()


def test_banks_must_agree():
    with pytest.raises(ValueError, match="rotation=32 and down rotation=None"):
        MXFP4Experts(random_weight(2, 64, 32, rotation=32), random_weight(2, 32, 32))


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "mixtral"])
def test_a_checkpoint_keeps_each_layers_rotation(family, tmp_path):
    model = convert(tiny(family), precision="a8w4", rotation=32, exclude=["layers.0", "lm_head"])
    convert(model, exclude=["layers.0.self_attn", "lm_head"])
    for format in "quark", "compressed-tensors":
        save(model, tmp_path, format=format)
        assert_same(load(tmp_path), model)
    with pytest.raises(ValueError, match="cannot hold a rotation"):
        save(model, tmp_path, format="gpt-oss")


def test_compressed_tensors_own_transform_gives_our_results(tmp_path):
    from compressed_tensors.transform import TransformConfig, apply_transform_config

    model = convert(tiny("llama"), rotation=32, exclude="lm_head")
    save(model, tmp_path, format="compressed-tensors")
    with pytest.raises(ValueError, match=r"fp4gemm\.nn\.load"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)

    edit_config(tmp_path, lambda c: c["quantization_config"]["config_groups"]["group_0"].pop(GUARD))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    # The reason for that refusal: transformers does not apply the rotation.
    assert relative(logits(theirs), logits(model)) > 0.5
    stated = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["transform_config"]
    config = TransformConfig.model_validate(stated)
    config.config_groups["v"].apply = [each for each in config.config_groups["v"].apply if each.is_online()]
    apply_transform_config(theirs, config)
    assert typical_error(logits(theirs), logits(model)) < 0.03


def test_we_read_the_rotation_that_compressed_tensors_writes(tmp_path):
    """llm-compressor's QuIPModifier makes these calls. It rotates `o_proj` too, which stays in floats."""
    from compressed_tensors.transform import (
        TransformArgs,
        TransformConfig,
        TransformScheme,
        apply_transform_config,
    )

    theirs = tiny("llama", torch.float32)
    ours = convert(copy.deepcopy(theirs), rotation=32, exclude=["lm_head", "o_proj"])
    apply = [
        TransformArgs(targets="Linear", location=location, inverse=location != "input", ignore="lm_head")
        for location in ("input", "weight_input")
    ]
    scheme = TransformScheme(type="hadamard", head_dim=32, apply=apply)
    apply_transform_config(theirs, TransformConfig(config_groups={"v": scheme}))
    save_with_compressed_tensors(theirs, "MXFP4A16", tmp_path, ["lm_head", "re:.*o_proj"])
    loaded = load(tmp_path)
    assert loaded.model.layers[0].mlp.up_proj.rotation == 32
    assert typical_error(logits(loaded), logits(ours)) < 0.03


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda group: group.update(head_dim=128), "head_dim=128"),
        (lambda group: group.update(head_dim=None), "head_dim=None"),
        (lambda group: group.update(type="random-hadamard"), "type='random-hadamard'"),
        (lambda group: group.update(randomize=True), "randomize=True"),
        (lambda group: group["apply"][0].update(location="k_cache"), "location='k_cache'"),
        (lambda group: group["apply"][0].update(targets=["LlamaMLP"]), "target 'LlamaMLP'"),
        (None, "not Sylvester's"),
    ],
)
def test_another_rotation_is_named(change, message, tmp_path):
    save(convert(tiny("llama"), rotation=32, exclude="lm_head"), tmp_path, format="compressed-tensors")
    if change:
        edit_config(
            tmp_path, lambda c: change(c["quantization_config"]["transform_config"]["config_groups"]["v"])
        )
    else:
        edit_tensors(tmp_path, lambda tensors: tensors["model.layers.0.mlp.up_proj.v_input.weight"][3].neg_())
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    "format, key", [("quark", "algo_config"), ("compressed-tensors", "transform_config")]
)
def test_a_config_that_lost_its_rotation_is_refused(format, key, tmp_path):
    save(convert(tiny("llama"), rotation=32, exclude="lm_head"), tmp_path, format=format)
    edit_config(tmp_path, lambda config: config["quantization_config"].pop(key))
    with pytest.raises(ValueError, match="quantization_config does not describe"):
        load(tmp_path)


@pytest.mark.parametrize("change", [{"rotation_size": 128}, {"r3": True}, {"online_config": None}])
def test_another_rotation_of_quarks_is_named(change, tmp_path):
    save(convert(tiny("llama"), rotation=32), tmp_path)
    edit_config(tmp_path, lambda config: config["quantization_config"]["algo_config"][0].update(change))
    with pytest.raises(ValueError, match="algo_config rotates"):
        load(tmp_path)
