"""The files that belong with a model's weights. Nothing else in its folder is published."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fp4gemm.integrations.transformers.checkpoints.folders import CONFIG, TOKENIZER_FILES, read_json

# Loaders act on these.
_LOADED = [*TOKENIZER_FILES, "generation_config.json", "source.spm", "target.spm", "normalizer.json"]
# These are for people, and a folder may have its own.
_PAPERS = [
    "README.md",
    *(f"{name}{end}" for name in ("LICEN[CS]E", "NOTICE", "USE_POLICY") for end in ("", "[-_.]*")),
]
_RELATIVE_IMPORT = re.compile(rb"^\s*from\s+\.(\w*)\s+import\s+\(?([\w, ]*)", re.MULTILINE)


def loaded_files(folder: Path) -> list[str]:
    """The tokenizer's and the processor's files, and the generation settings."""
    return _matching(folder, [*_LOADED, "additional_chat_templates/*.jinja"])


def side_files(folder: Path) -> dict[str, bytes]:
    """By name, with JSON in the plain UTF-8 that transformers needs."""
    names = [*loaded_files(folder), *code_files(folder), *_matching(folder, _PAPERS)]
    contents = {name: (folder / name).read_bytes() for name in names}
    for name, content in contents.items():
        if name.endswith(".json"):
            contents[name] = content.decode(json.detect_encoding(content)).encode()
    return contents


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _matching(folder: Path, patterns: list[str]) -> list[str]:
    paths = {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def code_files(folder: Path) -> list[str]:
    """The modules that the configs' `auto_map` names, and those that they import. None is run here."""
    configs = _matching(folder, [CONFIG, "tokenizer_config.json", "*processor_config.json"])
    wanted = [each.partition(".")[0] for name in configs for each in _mapped(read_json(folder / name))]
    found = set()
    while wanted:
        name = f"{wanted.pop()}.py"
        if re.fullmatch(r"\w+\.py", name) and name not in found and (folder / name).is_file():
            found.add(name)
            for module, members in _RELATIVE_IMPORT.findall((folder / name).read_bytes()):
                wanted += (module or members.replace(b",", b" ")).decode().split()
    return sorted(found)


def _mapped(entry: Any, inside: bool = False) -> Iterator[str]:
    if isinstance(entry, dict):
        for key, value in entry.items():
            yield from _mapped(value, inside or key == "auto_map")
    elif inside and isinstance(entry, list):
        yield from (each for each in entry if isinstance(each, str))
    elif inside and isinstance(entry, str):
        yield entry
