"""Saving destroys no model, leaves no stale file to win, and survives being killed."""

import multiprocessing
import os
import shutil
from pathlib import Path

import peft
import pytest
from transformers import AutoModelForCausalLM

from fp4gemm.nn import Fp4GemmConfig, convert, load, load_config, save
from tests.nn.folders import assert_same, contents, edit_config
from tests.nn.tiny_models import tiny
from tests.support import DATA

either_way = pytest.mark.parametrize(
    "write",
    [save, lambda model, *args, **options: model.save_pretrained(*args, **options)],
    ids=["save", "method"],
)


@pytest.fixture(scope="module")
def model():
    return convert(tiny("qwen3_moe"), rotation=32)


@either_way
@pytest.mark.parametrize("original", ["whole", "sharded", "pickled", "fp8"])
def test_a_model_that_is_not_mxfp4_is_never_replaced(write, original, tmp_path):
    mine = tmp_path / "mine"
    tiny("llama").save_pretrained(mine, max_shard_size=20_000 if original == "sharded" else "1GB")
    model = AutoModelForCausalLM.from_pretrained(mine, quantization_config=Fp4GemmConfig())
    if original == "pickled":
        (mine / "model.safetensors").rename(mine / "pytorch_model.bin")
    if original == "fp8":
        edit_config(mine, lambda config: config.update(quantization_config={"quant_method": "fp8"}))
    (tmp_path / "link").symlink_to(mine)
    before = contents(mine)
    merged = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    for each in convert(tiny("llama")), merged.merge_and_unload():
        with pytest.raises(ValueError, match="quantising cannot be undone"):
            write(each, tmp_path / "link")
    assert contents(mine) == before


@either_way
def test_no_earlier_weights_win_and_the_users_files_stay(write, model, tmp_path):
    write(convert(tiny("llama")), tmp_path)
    (tmp_path / "train.py").write_text("mine")
    write(model, tmp_path, max_shard_size=20_000)
    assert_same(load(tmp_path), model)
    assert (tmp_path / "train.py").read_text() == "mine" and not list(tmp_path.glob(".*"))


def test_the_earlier_tokenizer_goes_only_when_another_is_given(model, tmp_path):
    class Tokenizer:
        def save_pretrained(self, folder):
            (folder / "tokenizer.json").write_text("{}")

    save(model, tmp_path)
    (tmp_path / "chat_template.jinja").write_text("the earlier model's")
    save(model, tmp_path)
    assert (tmp_path / "chat_template.jinja").exists()
    save(model, tmp_path, tokenizer=Tokenizer())
    assert not (tmp_path / "chat_template.jinja").exists()


def test_save_pretrained_on_a_full_disk_leaves_the_earlier_checkpoint(model, tmp_path, monkeypatch):
    def full(*args, **options):
        raise OSError(28, "No space left on device")

    save(convert(tiny("llama")), tmp_path)
    before = contents(tmp_path)
    monkeypatch.setattr("transformers.modeling_utils.safe_save_file", full)
    with pytest.raises(OSError, match="No space"):
        model.save_pretrained(tmp_path)
    assert contents(tmp_path) == before


def die_at(move, model, folder):
    rename, moves = Path.rename, iter(range(100))
    Path.rename = lambda source, to: os._exit(9) if next(moves) == move else rename(source, to)
    save(model, folder)


@pytest.mark.parametrize("move", range(6))
def test_after_a_killed_save_the_earlier_checkpoint_opens(move, model, tmp_path):
    earlier = convert(tiny("llama"))
    save(earlier, tmp_path)
    before = contents(tmp_path)
    saver = multiprocessing.get_context("fork").Process(target=die_at, args=(move, model, tmp_path))
    saver.start()
    saver.join()
    assert saver.exitcode == 9
    assert_same(load(tmp_path), earlier)
    assert contents(tmp_path).items() >= before.items()
    save(model, tmp_path)
    assert not list(tmp_path.glob(".*"))


def test_a_save_that_cannot_be_undone_says_how(model, tmp_path):
    save(model, tmp_path / ".saving-x/old")
    with pytest.raises(FileNotFoundError, match=r"move the files in .*\.saving-x/old back"):
        load(tmp_path)
    save(model, tmp_path)
    assert (tmp_path / ".saving-x/old/model.safetensors").exists()


@pytest.mark.parametrize("format", ["quark", "compressed-tensors", "release 0.1"])
def test_saving_the_config_alone_keeps_the_checkpoint_and_its_guard(format, model, tmp_path):
    if format == "release 0.1":
        shutil.copytree(DATA / "releases/256827b/rotated", tmp_path, dirs_exist_ok=True)
    else:
        save(model, tmp_path, format=format)
        model.config.save_pretrained(tmp_path)
    loaded = load(tmp_path)
    for config in loaded.config, load_config(tmp_path):
        config.save_pretrained(tmp_path)
        assert_same(load(tmp_path), loaded)
        with pytest.raises(
            (ValueError, TypeError, ImportError), match=r"fp4gemm\.nn\.load|[Qq]uark|compressed.tensors>"
        ):
            AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("depth", [500, 100_000])
def test_a_deeply_nested_config_is_refused(depth, model, tmp_path):
    save(model, tmp_path)
    text = (tmp_path / "config.json").read_text()
    (tmp_path / "config.json").write_text(f'{{"deep": {"[" * depth}{"]" * depth}, {text[1:]}')
    with pytest.raises(ValueError, match=r"config\.json is .*damaged"):
        load(tmp_path)


@pytest.mark.parametrize("size", [10**12, 10**30])
@pytest.mark.parametrize(
    "field", ["vocab_size", "moe_intermediate_size", "num_hidden_layers", "num_local_experts"]
)
def test_a_huge_size_is_refused(field, size, model, tmp_path):
    save(model, tmp_path)
    edit_config(tmp_path, lambda config: config.update({field: size}))
    with pytest.raises(ValueError, match=r"cannot load|config\.json"):
        load(tmp_path)
