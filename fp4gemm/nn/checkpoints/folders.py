"""A checkpoint's files: finding and opening them, and replacing them all or not at all."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_WEIGHT_FILES = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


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
    patterns = ["*.json", "*.jinja", "*.txt", "*.model", *(["model*.safetensors"] if weights else [])]
    try:
        return Path(
            snapshot_download(source, revision=revision, allow_patterns=patterns, ignore_patterns="*/*")
        )
    except OSError as error:
        raise FileNotFoundError(f"{source} is not a folder, and the hub did not give it: {error}") from error


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """Every tensor, mapped from its file and not yet read."""
    listed: dict[str, str] = {}
    if not (folder / WEIGHTS).is_file():
        if not (folder / INDEX).is_file():
            raise FileNotFoundError(f"{folder} has no {WEIGHTS} or {INDEX}; pickled weights are never read")
        try:
            listed = dict(json.loads((folder / INDEX).read_bytes())["weight_map"])
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{folder / INDEX} is truncated or damaged: {error}") from None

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
    """
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; a checkpoint is a folder")
    existed = folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    work = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))
    new, old = work / "new", work / "old"
    try:
        new.mkdir()
        yield new
        old.mkdir()
        _swap(folder, new, old)
        shutil.rmtree(work)
    except BaseException:
        # If even putting them back failed, `old` has the only copy of the earlier files.
        if not any(old.glob("*")):
            shutil.rmtree(work if existed else folder)
        raise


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
