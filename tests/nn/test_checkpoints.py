import copy
import json
import pickle
import threading
from pathlib import Path

import pytest
import torch
from filelock import SoftFileLock
from safetensors.torch import load_file

import fp4gemm
from fp4gemm.integrations.transformers.checkpoints import folders
from fp4gemm.nn import convert, load, save
from fp4gemm.nn.collectives import Collective
from fp4gemm.nn.float_layers import weights_of
from tests.nn.folders import assert_same, contents, edit_config, edit_tensors, settings
from tests.nn.tiny_models import logits, tiny

GPT_OSS_DENSE = ["self_attn", "lm_head"]
QUERY = "model.layers.0.self_attn.q_proj"
EXPERT = "model.layers.1.mlp.experts.3.up_proj"


@pytest.fixture(scope="module")
def model():
    return convert(tiny("qwen3_moe"), precision="a4w4", exclude="lm_head")


@pytest.mark.parametrize(
    "family, precision, exclude, format, method",
    [
        ("llama", "a16w4", ["lm_head"], "compressed-tensors", "compressed-tensors"),
        ("llama", "a4w4", ["lm_head"], "quark", "quark"),
        ("gpt_oss", "a16w4", GPT_OSS_DENSE, None, "mxfp4"),
        ("gpt_oss", "a4w4", GPT_OSS_DENSE, None, "quark"),
        ("gpt_oss", "a16w4", [], None, "quark"),
        ("gpt_oss", "a16w4", [], "compressed-tensors", "compressed-tensors"),
        ("deepseek_v3", "a4w4", [], None, "quark"),
        ("deepseek_v3", "a16w4", ["lm_head"], "quark", "quark"),
        ("qwen3_moe", "a16w4", ["layers.0.mlp"], None, "quark"),
        ("mixtral", "a8w4", [], None, "quark"),
        ("gpt_oss", "a8w4", GPT_OSS_DENSE, None, "quark"),
    ],
)
def test_a_model_comes_back_byte_for_byte(family, precision, exclude, format, method, tmp_path):
    model = convert(tiny(family), precision=precision, exclude=exclude, include_head=True)
    model.generation_config.max_new_tokens = 7
    save(model, tmp_path / "first", format=format, max_shard_size=20_000)
    assert len(list(tmp_path.glob("first/*.safetensors"))) > 1
    assert (
        json.loads((tmp_path / "first/config.json").read_text())["quantization_config"]["quant_method"]
        == method
    )
    save(load(tmp_path / "first"), tmp_path / "second", format=format)
    loaded = load(tmp_path / "second")
    assert_same(loaded, model)
    assert loaded.generation_config.max_new_tokens == 7
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == (family == "llama")


def test_prepared_weights_are_saved_plain(layout, tmp_path):
    model = tiny("gpt_oss")
    expected = fp4gemm.quantize(model.model.layers[0].mlp.experts.gate_up_proj.mT).data
    save(convert(model, exclude=GPT_OSS_DENSE), tmp_path)
    stored = load_file(tmp_path / "model.safetensors")["model.layers.0.mlp.experts.gate_up_proj_blocks"]
    assert torch.equal(stored, expected.view(4, 192, 2, 16))
    assert load(tmp_path).model.layers[0].mlp.experts.down.layout == layout


@pytest.mark.parametrize("format", ["compressed-tensors", "quark"])
def test_precision_and_rounding_are_kept_for_each_layer(format, tmp_path):
    model = convert(tiny("qwen3_moe", torch.float16), exclude="experts")
    convert(model, precision="a4w4", rounding=fp4gemm.Rounding(scale="rceil", ties="away"))
    save(model, tmp_path, format=format)
    loaded = load(tmp_path)
    assert torch.equal(logits(loaded), logits(model))
    assert {precision for precision, *_ in settings(load(tmp_path, precision="a16w4")).values()} == {"a16w4"}


def test_stand_ins_for_quantised_weights_take_no_memory(model, tmp_path, monkeypatch):
    save(model, tmp_path)
    replace, replaced = type(model).set_submodule, []

    def watch(self, name, layer):
        replaced.extend(weight.is_meta for weight in weights_of(self.get_submodule(name)))
        replace(self, name, layer)

    monkeypatch.setattr(type(model), "set_submodule", watch)
    load(tmp_path)
    assert set(replaced) == {True}


def test_a_hub_repository_is_fetched_at_its_revision(model, tmp_path, monkeypatch):
    save(model, tmp_path)
    asked = []

    def download(name, revision, **patterns):
        asked.append((name, revision))
        return tmp_path

    monkeypatch.setattr(folders, "snapshot_download", download)
    assert_same(load("someone/model-mxfp4", revision="v2"), model)
    assert set(asked) == {("someone/model-mxfp4", "v2")}


@pytest.mark.parametrize("format", ["compressed-tensors", "quark"])
@pytest.mark.parametrize(
    "key",
    [
        f"{QUERY}.weight_scale",
        f"{EXPERT}.weight_scale",
        f"{QUERY}.CODES",
        f"{EXPERT}.CODES",
        "model.norm.weight",
    ],
)
def test_a_missing_tensor_is_named(model, format, key, tmp_path):
    key = key.replace("CODES", "weight" if format == "quark" else "weight_packed")
    save(model, tmp_path, format=format)
    edit_tensors(tmp_path, lambda tensors: tensors.pop(key))
    with pytest.raises(ValueError, match=f"{key} is missing"):
        load(tmp_path)


@pytest.mark.parametrize(
    "key, tensor",
    [
        (f"{QUERY}.weight_scale", torch.ones(64, 2).to(torch.float8_e4m3fn)),
        (f"{EXPERT}.weight_packed", torch.ones(32, 16, dtype=torch.uint8)),
        (f"{QUERY}.weight_global_scale", torch.ones(1)),
        (f"{QUERY}.bias", torch.ones(64)),
        ("model.norm.weight", torch.ones(63)),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(model, key, tensor, tmp_path):
    save(model, tmp_path, format="compressed-tensors")
    edit_tensors(tmp_path, lambda tensors: tensors.update({key: tensor}))
    with pytest.raises(ValueError, match=key):
        load(tmp_path)


@pytest.mark.parametrize("pattern", ["model-00002-*", "*.index.json", "config.json"])
@pytest.mark.parametrize("kept", [0, 0.99, None])
def test_a_truncated_or_absent_file_is_named(model, pattern, kept, tmp_path):
    save(model, tmp_path, max_shard_size=20_000)
    (path,) = tmp_path.glob(pattern)
    if kept is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises((ValueError, OSError), match=path.name):
        load(tmp_path)


def group(config):
    return config["quantization_config"]["config_groups"]["group_0"]


def quark_layer(config):
    return config["quantization_config"]["global_quant_config"]


@pytest.mark.parametrize(
    "format, change, message",
    [
        (None, lambda c: c.update(quantization_config={"quant_method": "awq"}), "quant_method is 'awq'"),
        (None, lambda c: c.pop("quantization_config"), "no quantization_config"),
        (None, lambda c: c.pop("model_type"), "original/"),
        (None, lambda c: c.update(architectures=["Remote"]), "architecture is 'Remote'"),
        (None, lambda c: group(c).update(format="nvfp4-pack-quantized"), "nvfp4-pack-quantized"),
        (None, lambda c: group(c)["weights"].update(group_size=16), "group_size=16"),
        (None, lambda c: group(c)["input_activations"].update(num_bits=6), "num_bits=6.*precision="),
        (None, lambda c: c["quantization_config"].update(transform_config={"a": 1}), "transform_config"),
        ("quark", lambda c: quark_layer(c)["weight"].update(dtype="fp6_e3m2"), "fp6_e3m2"),
        ("quark", lambda c: quark_layer(c).update(weight=[{}, {}]), "not MXFP4"),
        ("quark", lambda c: c["quantization_config"]["export"].update(weight_format="fake"), "'fake'"),
    ],
)
def test_another_scheme_is_named(model, format, change, message, tmp_path):
    save(model, tmp_path, format=format or "compressed-tensors")
    edit_config(tmp_path, change)
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


def test_fp8_activations_load_as_a8w4_unless_a_precision_is_chosen(model, tmp_path):
    save(model, tmp_path, format="quark")
    edit_config(tmp_path, lambda config: quark_layer(config)["input_tensors"].update(dtype="fp8_e4m3"))
    edit_tensors(tmp_path, lambda tensors: tensors.update({f"{QUERY}.input_scale": torch.ones(())}))
    assert {precision for precision, *_ in settings(load(tmp_path)).values()} == {"a8w4"}
    assert_same(load(tmp_path, precision="a4w4"), model)


def test_pickles_and_wrong_paths_are_refused(model, tmp_path):
    save(model, tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="pickled weights are never read"):
        load(tmp_path)
    with pytest.raises(FileNotFoundError, match="no folder"):
        load(str(tmp_path / "absent"))
    with pytest.raises(NotADirectoryError, match="is a file"):
        save(model, tmp_path / "config.json")


def test_saving_again_drops_old_shards_and_keeps_other_files(model, tmp_path):
    save(model, tmp_path, max_shard_size=20_000)
    (tmp_path / "notes.txt").write_text("mine")
    loaded = load(tmp_path)
    save(loaded, tmp_path)
    assert set(contents(tmp_path)) == {
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "notes.txt",
    }
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
    assert_same(loaded, model)
    assert_same(load(tmp_path), model)


class FullDisk:
    def save_pretrained(self, folder):
        raise OSError("No space left on device")


def test_a_failed_save_leaves_the_earlier_one_whole(model, tmp_path):
    save(convert(tiny("gpt_oss")), tmp_path)
    before = contents(tmp_path)
    for folder in tmp_path, tmp_path / "fresh":
        with pytest.raises(OSError, match="No space"):
            save(model, folder, tokenizer=FullDisk())
        assert contents(tmp_path) == before


@pytest.mark.parametrize("move", range(6))
def test_an_interrupt_at_any_move_leaves_the_earlier_save_whole(model, move, tmp_path, monkeypatch):
    save(convert(tiny("gpt_oss")), tmp_path)
    before, rename, moves = contents(tmp_path), Path.rename, iter(range(100))

    def interrupted(source, destination):
        if next(moves) == move:
            raise KeyboardInterrupt
        rename(source, destination)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        save(model, tmp_path)
    assert contents(tmp_path) == before


def test_save_pretrained_writes_the_same_checkpoint(model, tmp_path):
    save(model, tmp_path / "ours")
    for each in model, load(tmp_path / "ours"), pickle.loads(pickle.dumps(model)):
        each.save_pretrained(tmp_path / "usual")
        assert contents(tmp_path / "usual") == contents(tmp_path / "ours")


def test_two_savers_take_turns(model, tmp_path, monkeypatch):
    other, rename = convert(tiny("gpt_oss")), Path.rename
    save(other, tmp_path)
    second = threading.Thread(target=save, args=(other, tmp_path), kwargs={"max_shard_size": 20_000})
    second_is_ready, acquire, movers = threading.Event(), SoftFileLock.acquire, []

    def announced(lock, *args, **options):
        if threading.current_thread() is second:
            second_is_ready.set()
        return acquire(lock, *args, **options)

    def slow(source, destination):
        movers.append(threading.current_thread() is second)
        rename(source, destination)
        if len(movers) == 1:
            second.start()
            assert second_is_ready.wait(60)
            second.join(0.3)

    monkeypatch.setattr(SoftFileLock, "acquire", announced)
    monkeypatch.setattr(Path, "rename", slow)
    save(model, tmp_path)
    second.join()
    assert movers == sorted(movers) and movers[-1]
    assert not list(tmp_path.glob(".*")) and not (tmp_path / "model.safetensors").exists()
    assert_same(load(tmp_path), other)


def test_a_saver_that_fails_spares_one_that_made_the_folder_with_it(model, tmp_path):
    class Overtaken:
        def save_pretrained(self, folder):
            save(model, tmp_path / "new")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        save(convert(tiny("gpt_oss")), tmp_path / "new", tokenizer=Overtaken())
    assert_same(load(tmp_path / "new"), model)


def test_a_saver_that_cannot_get_its_turn_says_so(model, tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "_LOCK_SECONDS", 0.05)
    with SoftFileLock(tmp_path / ".saving.lock"), pytest.raises(OSError, match="another process is saving"):
        save(model, tmp_path)
    assert not contents(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_editors_save_it_loads(model, encoding, tmp_path):
    save(model, tmp_path, max_shard_size=20_000)
    for path in tmp_path.glob("*.json"):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    assert_same(load(tmp_path), model)


def test_what_cannot_be_saved_is_refused_before_writing(model, tmp_path):
    with pytest.raises(ValueError, match="no MXFP4 layer"):
        save(tiny("llama"), tmp_path)
    with pytest.raises(TypeError, match="state_dict"):
        save(model.model.layers[0], tmp_path)
    with pytest.raises(ValueError, match="holds only a GPT-OSS model's experts"):
        save(model, tmp_path, format="gpt-oss")
    with pytest.raises(ValueError, match="format is 'gguf'"):
        save(model, tmp_path, format="gguf")
    sharded = copy.deepcopy(model)
    sharded.get_submodule(QUERY).collective = Collective(mesh=None)
    with pytest.raises(ValueError, match=f"{QUERY} is sharded"):
        save(sharded, tmp_path)
    assert not contents(tmp_path)
