"""A checkpoint's files: finding and opening them, and replacing them all or not at all."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, SoftFileLock, Timeout
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
WEIGHT_FILES = [WEIGHTS, INDEX, "model-[0-9]*-of-[0-9]*.safetensors"]
# A loader prefers some of these to others, so one that an earlier model left could win over the new ones.
TOKENIZER_FILES = [
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "vocab.txt", "merges.txt", "spiece.model", "tekken.json"),
    *("sentencepiece.bpe.model", "tiktoken.model", "*processor_config.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates"),
]
# Tokenizers, processors, chat templates, their code and the licence.
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.spm", "*.py", "LICENSE*", "NOTICE*"]
_TEMPLATES = "additional_chat_templates/*.jinja"
_CARD_FILES = ["README.md", "LICENCE*", "USE_POLICY*"]
_LOCK, _LOCK_SECONDS = ".saving.lock", 30
_DEEPEST_JSON = 64


def locate(source: str | os.PathLike[str], revision: str | None, *, weights: bool) -> Path:
    """The folder itself, or the hub's copy of a repository: its small files, and its weights if asked."""
    path = Path(source).expanduser()
    if path.is_dir():
        if not (path / CONFIG).is_file():
            with suppress(OSError):  # a folder that cannot be written gets the advice below
                clear_killed_saves(path)
        if not (path / CONFIG).is_file():
            raise FileNotFoundError(_why_no_config(path))
        return path
    if path.exists():
        raise NotADirectoryError(f"{path} is a file; give the folder that holds {CONFIG}")
    if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source):
        raise FileNotFoundError(f"there is no folder {path}")
    patterns = [*_SMALL_FILES, *_CARD_FILES, _TEMPLATES, *(["model*.safetensors"] if weights else [])]
    others = ["*/*.json", "*/*.txt", "*/*.model", "*/*.py", "*/*.safetensors"]
    try:
        return Path(
            snapshot_download(source, revision=revision, allow_patterns=patterns, ignore_patterns=others)
        )
    except OSError as error:
        raise FileNotFoundError(f"{source} is not a folder, and the hub did not give it: {error}") from error


def _why_no_config(folder: Path) -> str:
    if earlier := next(folder.glob(f".saving-*/old/{CONFIG}"), None):
        return (
            f"a save to {folder} stopped as it put its files in place. To restore the earlier checkpoint, "
            f"move the files in {earlier.parent} back there"
        )
    return f"{folder} has no {CONFIG}, so it is not a model's folder"


def read_json(path: Path) -> dict[str, Any]:
    """Given bytes, `json` reads a byte order mark and UTF-16, as some editors save."""
    try:
        entries = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from None
    # transformers copies a config recursively, and fails at a depth that `json` still reads.
    level: list[Any] = [entries]
    for _ in range(_DEEPEST_JSON):
        values = (each.values() if isinstance(each, dict) else each for each in level)
        level = [inner for each in values for inner in each if isinstance(inner, dict | list)]
    if level:
        raise ValueError(f"{path} is damaged: it is nested more than {_DEEPEST_JSON} deep")
    return entries


def read_tensors(folder: Path, read: Callable[[Path], dict[str, Tensor]] = load_file) -> dict[str, Tensor]:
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
            tensors |= read(folder / name)
        except SafetensorError as error:
            raise ValueError(f"{folder / name} is truncated or damaged: {error}") from None
    for key, name in listed.items():
        if key not in tensors:
            raise ValueError(f"the tensor {key} is missing from {folder / name}")
    return tensors


@contextmanager
def replacing(folder: Path, stale: Iterable[str] = ()) -> Iterator[Path]:
    """An empty folder to write a checkpoint in. If all goes well it replaces the one in `folder`.

    Files that match the patterns in `stale` go with the old weights, and others stay. The work is done inside
    `folder`, as it may be a mount point of its own. Savers write side by side, and take turns at the end.
    """
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; a checkpoint is a folder")
    existed = folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    clear_killed_saves(folder)
    work = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))
    new, old = work / "new", work / "old"
    try:
        # The system frees this lock when the process ends, however it ends.
        with FileLock(work / "alive"):
            (work / "arriving").touch()
            new.mkdir()
            old.mkdir()
            with naming_system_errors(folder):
                yield new
            with one_at_a_time(folder):
                _swap(folder, work, [*WEIGHT_FILES, "generation_config.json", *stale])
        shutil.rmtree(work, ignore_errors=True)  # another saver may be clearing it too
    except BaseException:
        # If even putting them back failed, `old` has the only copy of the earlier files.
        if not any(old.glob("*")):
            shutil.rmtree(work, ignore_errors=True)
        if not existed:
            with suppress(OSError):  # another saver has files there
                folder.rmdir()
        raise


@contextmanager
def naming_system_errors(folder: Path) -> Iterator[None]:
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
def one_at_a_time(folder: Path) -> Iterator[None]:
    # A soft lock works on network file systems, and leaves no file behind.
    try:
        with SoftFileLock(folder / _LOCK, timeout=_LOCK_SECONDS):
            yield
    except Timeout:
        raise TimeoutError(
            f"another process is saving to {folder}; if none is, delete {folder / _LOCK}"
        ) from None


def _swap(folder: Path, work: Path, stale: list[str]) -> None:
    # The config leaves first and arrives last, so that a killed process leaves no mixture that loads.
    arriving = sorted(os.listdir(work / "new"), key=lambda name: name == CONFIG)
    leaving = {path.name for pattern in stale for path in folder.glob(pattern)}
    leaving |= set(arriving) & set(os.listdir(folder))
    (work / "arriving").write_text("\n".join(arriving))
    try:
        for name in sorted(leaving, key=lambda name: name != CONFIG):
            (folder / name).rename(work / "old" / name)
        for name in arriving:
            (work / "new" / name).rename(folder / name)
    except BaseException:
        _undo_swap(folder, work)
        raise


def _undo_swap(folder: Path, work: Path) -> None:
    """From any point of `_swap`, or of itself."""
    arrived = set((work / "arriving").read_text().splitlines()) - set(os.listdir(work / "new"))
    for name in sorted(arrived & set(os.listdir(folder)), key=lambda name: name != CONFIG):
        (folder / name).rename(work / "new" / name)
    for name in sorted(os.listdir(work / "old"), key=lambda name: name == CONFIG):
        (work / "old" / name).rename(folder / name)


def clear_killed_saves(folder: Path) -> None:
    """Puts back the earlier checkpoint if one of them was replacing it."""
    for work in (path.parent for path in folder.glob(".saving-*/arriving")):
        if any(path.is_symlink() for path in (work, *work.glob("*"))):
            continue
        with suppress(Timeout, FileNotFoundError), FileLock(work / "alive", timeout=0):
            if (work / "arriving").read_text() and not (folder / CONFIG).exists():
                _undo_swap(folder, work)
                (folder / _LOCK).unlink(missing_ok=True)  # it died in its turn
            (work / "arriving").unlink()
            shutil.rmtree(work, ignore_errors=True)
