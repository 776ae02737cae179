"""OUT: the unfinished work that is kept inside it, and putting the finished model in place."""

import errno
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from glob import escape
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors.torch import save_file
from torch import Tensor

from fp4gemm.files import write_atomically
from fp4gemm.integrations.transformers.checkpoints.folders import (
    CONFIG,
    INDEX,
    WEIGHT_FILES,
    naming_system_errors,
    read_json,
    replacing,
)
from fp4gemm.integrations.transformers.converting.side_files import (
    code_files,
    digest,
    loaded_files,
    write_files,
)
from fp4gemm.integrations.transformers.converting.source_schemes import MODELOPT_CONFIG

WORK = ".converting"
# In the index's metadata: a digest of each file that came with the model, to tell it from the user's own.
COPIED = "fp4gemm_copied_files"
_SETTINGS, _LOCK, _RECORDS = "settings.json", "lock", "*.safetensors.json"


def check_destination(out: Path, source: Path, overwrite: bool) -> None:
    nearest = next(path for path in (out, *out.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise ValueError(f"{nearest} is a file; OUT must be a folder")
    if out.exists() and source.exists() and out.samefile(source):
        raise ValueError(f"{out} is the model's own folder; quantising cannot be undone, so name another")
    if _holds_a_model(out) and not overwrite and not _was_putting_in_place(out):
        raise ValueError(f"{out} already holds a model; pass --overwrite to replace it")


def check_other_files(out: Path, files: Mapping[str, bytes], overwrite: bool) -> None:
    """A file in OUT that a loader would take for the new model's is neither replaced unasked nor left."""
    if _was_putting_in_place(out):
        return
    code = [name for name in files if name.endswith(".py") and os.path.lexists(out / name)]
    replaceable = _model_files(out)
    for name in [*loaded_files(out), *code]:
        if name in files and _holds(out / name, digest(files[name])):
            continue
        if not (overwrite and name in replaceable):
            advice = "pass --overwrite to replace it" if name in replaceable else "move it away"
            raise ValueError(f"{out} holds {name}, which would be loaded as the new model's; {advice}")


def _model_files(out: Path) -> set[str]:
    """What goes with the weights in OUT. A card or licence does only if it came with them unedited."""
    names = {*loaded_files(out), MODELOPT_CONFIG}
    with suppress(OSError, ValueError, KeyError, TypeError):  # there is no model, or a damaged one
        names.update(code_files(out))
        copied = dict(read_json(out / INDEX)["metadata"][COPIED])
        names.update(name for name in os.listdir(out) if _holds(out / name, copied.get(name)))
    return names


def _holds_a_model(out: Path) -> bool:
    return any(any(out.glob(pattern)) for pattern in (CONFIG, *WEIGHT_FILES))


def _was_putting_in_place(out: Path) -> bool:
    ours, theirs = out / WORK / CONFIG, out / CONFIG
    if not ours.is_file():
        return False
    return theirs.read_bytes() == ours.read_bytes() if theirs.exists() else any(out.glob(".saving-*"))


@dataclass
class Record:
    """What is known of a finished shard's layers, by their names."""

    sizes: dict[str, tuple[int, int]] = field(default_factory=dict)
    checksums: dict[str, int] = field(default_factory=dict)
    uncalibrated: dict[str, str] = field(default_factory=dict)
    smoothed: dict[str, str] = field(default_factory=dict)
    bytes: int = 0


class Destination:
    """A shard is finished once its record lies beside it."""

    def __init__(self, out: Path) -> None:
        self.out, self.work = out, out / WORK
        self.records: dict[str, Record] = {}
        for path in self.work.glob(_RECORDS):
            record, shard = Record(**read_json(path)), path.with_suffix("")
            if shard.is_file() and shard.stat().st_size == record.bytes:
                self.records[shard.name] = record

    def write(self, file: str, tensors: dict[str, Tensor], record: Record) -> None:
        self.forget(file)
        # One entry of metadata, as safetensors writes several in any order.
        save_file(tensors, self.work / file, {"format": "pt"})
        # safetensors makes files that only their owner can read.
        shutil.copymode(self.work / _SETTINGS, self.work / file)
        with (self.work / file).open("rb+") as written:
            os.fsync(written.fileno())
        record.bytes = (self.work / file).stat().st_size
        self.write_json(f"{file}.json", asdict(record))
        self.records[file] = record

    def forget(self, file: str) -> None:
        for name in (f"{file}.json", file):
            (self.work / name).unlink(missing_ok=True)

    def write_json(self, name: str, entries: Mapping[str, Any]) -> None:
        content = (json.dumps(entries, indent=2) + "\n").encode()
        if not (self.work / name).is_file() or (self.work / name).read_bytes() != content:
            write_atomically(self.work / name, content)

    def check_room(self, needed: int) -> None:
        if needed > (free := shutil.disk_usage(self.work).free):
            reason = (
                f"the result needs {needed / 1e9:,.2f} GB more, and the disk has {free / 1e9:,.2f} GB free"
            )
            raise OSError(errno.ENOSPC, reason, str(self.out))

    def put_in_place(self, shards: list[str], files: Mapping[str, bytes]) -> list[str]:
        """Returns the names among `files` that the user has in OUT, and that stay as they are."""
        stale: list[str] = []
        with replacing(self.out, stale) as staging:
            old = _model_files(self.out)
            stale += [escape(name.partition("/")[0]) for name in old]
            taken = [name for name in files if name not in old and os.path.lexists(self.out / name)]
            new = {name: content for name, content in files.items() if name not in taken}
            write_files(staging, new)
            index = read_json(self.work / INDEX)
            index["metadata"][COPIED] = {name: digest(content) for name, content in new.items()}
            (staging / INDEX).write_text(json.dumps(index, indent=2) + "\n")
            for name in (*shards, CONFIG):
                # With links, a stop here loses no finished shard. Not every file system has them.
                try:
                    os.link(self.work / name, staging / name)
                except OSError:
                    (self.work / name).rename(staging / name)
        return [name for name in taken if not _holds(self.out / name, digest(files[name]))]


def _holds(path: Path, expected: str | None) -> bool:
    return expected is not None and path.is_file() and digest(path.read_bytes()) == expected


@contextmanager
def working_in(out: Path, settings: Mapping[str, Any], overwrite: bool) -> Iterator[Destination]:
    """Takes up the work of a run that had these settings. After a stop, what is finished stays."""
    made = [path for path in (out, *out.parents) if not path.exists()]
    work = out / WORK
    if work.is_symlink():
        raise ValueError(f"{work} is a link; remove it")
    work.mkdir(parents=True, exist_ok=True)
    try:
        # The system frees this lock when the process ends, however it ends.
        lock = FileLock(work / _LOCK).acquire(timeout=0)
    except Timeout:
        raise ValueError(f"another conversion is writing to {out}") from None
    with lock, naming_system_errors(out):
        earlier = read_json(work / _SETTINGS) if (work / _SETTINGS).is_file() else {}
        changed = [key for key, value in settings.items() if key not in earlier or earlier[key] != value]
        if changed and earlier and _has_shards(work) and not overwrite:
            raise ValueError(
                f"{out} holds an unfinished conversion that differs from this one in its {changed[0]}; "
                "run that command again to finish it, or pass --overwrite to start afresh"
            )
        # Hidden files are those that a killed process was in the middle of writing.
        for path in work.glob("*" if changed else ".*"):
            if path.name != _LOCK:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        try:
            destination = Destination(out)
            destination.write_json(_SETTINGS, settings)
            yield destination
        except BaseException:
            if not _has_shards(work):
                shutil.rmtree(work, ignore_errors=True)
                with suppress(OSError):
                    for path in made:
                        path.rmdir()
            raise
        shutil.rmtree(work, ignore_errors=True)


def _has_shards(work: Path) -> bool:
    return any(work.glob(_RECORDS))
