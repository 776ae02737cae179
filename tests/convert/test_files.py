"""What is copied beside the weights, and what in OUT is replaced."""

import json
import os
import stat

import pytest
import transformers

from tests.convert.sources import add_tokenizer, converted, files_in, refused
from tests.nn.any_model import any_model
from tests.nn.folders import edit_config, edit_tensors


def write(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(content)


def beside_the_weights(folder):
    return {name for name in os.listdir(folder) if "safetensors" not in name} - {"config.json"}


def test_only_the_models_own_files_are_published_and_each_is_listed(llama, out):
    add_tokenizer(llama)
    edit_config(
        llama, lambda config: config.update(auto_map={"AutoModel": "modeling_it.It", "Far": "../far.It"})
    )
    code = {"modeling_it.py": "from .layers import A\nfrom . import more", "layers.py": "", "more.py": ""}
    papers = {"README.md": "---\nlicense: mit\n---", "LICENSE-MODEL": "terms"}
    private = dict.fromkeys(["train.json", "notes.txt", "train.py", "trainer_state.json", ".env"], "{}")
    write(llama, code | papers | private)
    (llama.parent / "far.py").write_text("")
    output = converted(llama, out)
    expected = {*code, *papers, "tokenizer.json", "tokenizer_config.json", "generation_config.json"}
    assert beside_the_weights(out) == expected
    assert set(output.partition("\ncopied ")[2].splitlines()[0].split(", ")) == expected
    assert len({stat.S_IMODE(path.stat().st_mode) for path in out.iterdir()}) == 1


def test_a_processor_and_its_templates_come_too(tmp_path, out):
    source = tmp_path / "llava"
    any_model("llava", "image").save_pretrained(source)
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 28})
    templates = {"default": "{{ messages }}", "tools": "{{ tools }}"}
    processor = transformers.LlavaProcessor(images, add_tokenizer(source), 14, chat_template=templates)
    processor.save_pretrained(source)
    (source / "pytorch_model.bin").write_text("the float weights again")
    converted(source, out)
    processor = transformers.AutoProcessor.from_pretrained(out)
    assert (processor.patch_size, processor.chat_template) == (14, templates)
    assert not (out / "pytorch_model.bin").exists()


def test_the_users_files_are_never_replaced(llama, out):
    write(llama, {"train.py": "theirs", "README.md": "theirs", "LICENSE": "theirs"})
    mine = {"train.py": "mine", "README.md": "mine"}
    write(out, mine)
    assert "did not copy README.md" in converted(llama, out)
    (out / "LICENSE").write_text(mine.setdefault("LICENSE", "theirs, and my additions"))
    assert "did not copy LICENSE, README.md" in converted(llama, out, "--overwrite")
    assert {name: (out / name).read_text() for name in mine} == mine


def test_a_file_that_would_be_loaded_as_the_models_is_neither_replaced_nor_left(llama, out):
    write(out, {"chat_template.jinja": "mine", "modeling_it.py": "mine"})
    before = files_in(out)
    assert "holds chat_template.jinja" in refused(llama, out)
    edit_config(llama, lambda config: config.update(auto_map={"AutoModel": "modeling_it.It"}))
    write(llama, {"modeling_it.py": "theirs"})
    assert "holds modeling_it.py" in refused(llama, out, "--overwrite")
    assert files_in(out) == before


def test_the_old_models_files_go_with_its_weights(source, llama, out, tmp_path):
    add_tokenizer(source)
    edit_config(source, lambda config: config.update(auto_map={"AutoModel": "modeling_it.It"}))
    write(source, dict.fromkeys(["chat_template.jinja", "README.md", "NOTICE", "modeling_it.py"], "first"))
    write(source / "additional_chat_templates", {"tools.jinja": "first"})
    write(llama, {"README.md": "second"})
    converted(source, out, "--include-head")
    converted(llama, out, "--overwrite")
    converted(llama, tmp_path / "fresh")
    assert files_in(out) == files_in(tmp_path / "fresh")


def test_it_replaces_a_model_only_when_told_to_and_never_its_source(llama, out, tmp_path):
    converted(llama, out)
    assert "--overwrite" in refused(llama, out)
    assert "own folder" in refused(llama, llama / ".." / llama.name, "--overwrite")
    assert "is a file" in refused(llama, out / "config.json" / "inside")
    assert "already quantised" in refused(out, tmp_path / "again")


def test_names_from_the_source_are_shown_as_text(llama, out):
    edit_tensors(llama, lambda tensors: tensors.update({"mtp\x1b[2J": tensors["model.norm.weight"].clone()}))
    assert r"such as mtp\x1b[2J" in converted(llama, out)


@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json"])
def test_a_damaged_config_is_named(llama, out, name):
    add_tokenizer(llama)
    (llama / name).write_text(json.dumps({"a": 1})[:-1])
    assert f"{name} is truncated or damaged" in refused(llama, out)
