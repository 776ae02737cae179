"""Runs a page's examples as a reader would: in order, in one folder, and in one Python session."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import fp4gemm
from fp4gemm.routing.table.files import parse_rows
from tests.cli.invoke import invoke
from tests.docs.pages import ROOT, commands_in
from tests.docs.reading import words_of
from tests.nn.tiny_models import tiny

SETUPS = Path(__file__).parent / "setups"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_INSTALLERS_AND_SERVERS = r"(^|&&|\|)\s*(\w+=\S+ )*(pip|make|git|apt-get|vllm|torchrun|popcorn-cli)\b"


def furnish(folder):
    """A tiny random model under the hub's name that the pages use, a text, and parts of a checkout."""
    tiny("llama").save_pretrained(folder / MODEL)
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(128)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder / MODEL)
    (folder / "text.txt").write_text(" ".join(f"w{index * index % 127}" for index in range(4096)))
    for name in "routes.yaml", "pyproject.toml":
        shutil.copy(ROOT / name, folder)
    for name in "benchmarks", "examples", "scripts", "tests":
        (folder / name).symlink_to(ROOT / name)


def run_examples(page, examples):
    namespace = {"torch": torch, "fp4gemm": fp4gemm}
    if (setup := SETUPS / f"{page.stem.lower()}.py").exists():
        exec(compile(setup.read_text(), setup, "exec"), namespace)
    for example in examples:
        try:
            _run(example, namespace)
        except Exception as error:
            error.add_note(f"in the example at {example.place}")
            raise


def _run(example, namespace):
    if example.language == "python":
        exec(compile("\n" * example.line + example.code, example.page, "exec"), namespace)
    elif example.language == "sh":
        for command in commands_in(example.code):
            _run_command(command)
    elif example.language == "yaml" and example.code.startswith("version:"):
        assert parse_rows(example.code.encode(), example.place)


def _run_command(command):
    """Our own command runs in this process, which saves importing torch for each."""
    line = command.splitlines()[0]
    assert not re.search(_INSTALLERS_AND_SERVERS, line), f"mark the block of `{line}` as not run"
    variables, words = words_of(line.replace("$PWD", os.getcwd()))
    if words[:1] == ["export"]:
        os.environ.update(word.split("=", 1) for word in words[1:])
    elif words[:1] == ["fp4gemm"] and not re.search(r"[|<>&$]", shlex.join(words)):
        before = os.environ.copy()
        os.environ.update(variables)
        fp4gemm.reload_routes()
        invoke(shlex.join(words[1:]))
        os.environ.clear()
        os.environ.update(before)
    else:
        tools = (f'{name}() {{ "{sys.executable}" {how} "$@"; }}' for name, how in _PYTHON_TOOLS.items())
        script = "\n".join([*tools, command])
        subprocess.run(["bash", "-eo", "pipefail", "-c", script], check=True, timeout=300)


_PYTHON_TOOLS = {"python": "", "pytest": "-m pytest", "fp4gemm": "-m fp4gemm"}
