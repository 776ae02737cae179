"""A checkpoint's files: finding and opening them, and replacing them all or not at all."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import SoftFileLock, Timeout
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_WEIGHT_FILES = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
# Tokenizers, processors, chat templates, their code and the licence.
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.spm", "*.py", "LICENSE*", "NOTICE*"]
_TEMPLATES = "additional_chat_templates/*.jinja"
_LOCK, _LOCK_SECONDS = ".saving.lock", 30


def locate(source: str | os.PathLike[str], revision: str | None, *, weights: bool) -> Path:
    """The folder itself, or the hub's copy of a repository: its small files, and its weights if asked."""
    path = Path(source).expanduser()
    if path.is_dir():
        if not (path / CONFIG).is_file():
            raise FileNotFoundError(f"{path} has no {CONFIG}, so it is not a model's folder")
        return path
    if path.exists():
        raise NotADirectoryError(f"{path} is a file; give the folder that holds {CONFIG}")
    if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source):
        raise FileNotFoundError(f"there is no folder {path}")
    patterns = [*_SMALL_FILES, _TEMPLATES, *(["model*.safetensors"] if weights else [])]
    others = ["*/*.json", "*/*.txt", "*/*.model", "*/*.py", "*/*.safetensors"]
    try:
        return Path(
            snapshot_download(source, revision=revision, allow_patterns=patterns, ignore_patterns=others)
        )
    except OSError as error:
        raise FileNotFoundError(f"{source} is not a folder, and the hub did not give it: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    """Given bytes, `json` reads a byte order mark and UTF-16, as some editors save."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from None


def copy_small_files(source: Path, destination: Path) -> None:
    """What lies beside a model's weights and configs. JSON becomes plain UTF-8, which transformers needs."""
    for path in {path for pattern in (*_SMALL_FILES, _TEMPLATES) for path in source.glob(pattern)}:
        ours = path.name in (CONFIG, "generation_config.json") or path.name.endswith(".index.json")
        if path.is_file() and not ours and not path.name.startswith("."):
            content, copy = path.read_bytes(), destination / path.relative_to(source)
            if path.suffix == ".json":
                content = content.decode(json.detect_encoding(content)).encode()
            copy.parent.mkdir(exist_ok=True)
            copy.write_bytes(content)


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """Every tensor, mapped from its file and not yet read."""
    listed: dict[str, str] = {}
    if not (folder / WEIGHTS).is_file():
        if not (folder / INDEX).is_file():
            raise FileNotFoundError(f"{folder} has no {WEIGHTS} or {INDEX}; pickled weights are never read")
        listed = read_json(folder / INDEX).get("weight_map")  # type: ignore[assignment]
        if not isinstance(listed, dict):
            raise ValueError(f"{folder / INDEX} is damaged: it has no weight_map")

    tensors: dict[str, Tensor] = {}
    for name in dict.fromkeys(listed.values()) or [WEIGHTS]:
        if not isinstance(name, str) or Path(name).name != name or not (folder / name).is_file():
            raise FileNotFoundError(f"{INDEX} lists {name}, which is not a file in {folder}")
        try:
            tensors |= load_file(folder / name)
        except SafetensorError as error:
            raise ValueError(f"{folder / name} is truncated or damaged: {error}") from None
    for key, name in listed.items():
        if key not in tensors:
            raise ValueError(f"the tensor {key} is missing from {folder / name}")
    return tensors


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """An empty folder to write a checkpoint in. If all goes well it replaces the one in `folder`.

    Other files in `folder` stay. The work is done inside it, as it may be a mount point of its own.
    Savers write side by side, and take turns to put their files in place.
    """
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; a checkpoint is a folder")
    existed = folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    work = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))
    new, old = work / "new", work / "old"
    try:
        new.mkdir()
        with _naming_system_errors(folder):
            yield new
        old.mkdir()
        with _one_at_a_time(folder):
            _swap(folder, new, old)
        shutil.rmtree(work)
    except BaseException:
        # If even putting them back failed, `old` has the only copy of the earlier files.
        if not any(old.glob("*")):
            shutil.rmtree(work)
        if not existed:
            with suppress(OSError):  # another saver has files there
                folder.rmdir()
        raise


@contextmanager
def _naming_system_errors(folder: Path) -> Iterator[None]:
    """safetensors and tokenizers report a full disk in exceptions of their own, and Python with no name."""
    try:
        yield
    except Exception as error:
        if found := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1])), str(folder)) from error
        if isinstance(error, OSError) and error.errno and not error.filename:
            error.filename = str(folder)
        raise


@contextmanager
def _one_at_a_time(folder: Path) -> Iterator[None]:
    # A soft lock works on network file systems, and leaves no file behind.
    try:
        with SoftFileLock(folder / _LOCK, timeout=_LOCK_SECONDS):
            yield
    except Timeout:
        raise TimeoutError(
            f"another process is saving to {folder}; if none is, delete {folder / _LOCK}"
        ) from None


def _swap(folder: Path, new: Path, old: Path) -> None:
    # The config leaves first and arrives last, so that a killed process leaves no mixture that loads.
    arriving = sorted(os.listdir(new), key=lambda name: name == CONFIG)
    leaving = [name for name in os.listdir(folder) if name in arriving or _WEIGHT_FILES.fullmatch(name)]
    moves = [(folder / name, old / name) for name in sorted(leaving, key=lambda name: name != CONFIG)]
    moves += [(new / name, folder / name) for name in arriving]
    try:
        for source, destination in moves:
            source.rename(destination)
    except BaseException:
        for source, destination in reversed(moves):
            if not os.path.lexists(source):
                destination.rename(source)
        raise
