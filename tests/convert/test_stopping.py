"""A conversion that stops, for whatever reason, leaves OUT as it was and loses no finished shard."""

import os
import pathlib
import resource
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from filelock import FileLock

from fp4gemm.integrations.transformers.converting import destination
from tests.convert.sources import add_tokenizer, converted, deepseek, files_in, refused, run, write_text

KILLED_AS_IT_WRITES = """
import os, signal, sys
from fp4gemm.cli import main
from fp4gemm.integrations.transformers.converting import destination

def save_file(tensors, path, metadata, save=destination.save_file):
    save(tensors, path, metadata)
    if "model.layers.2.input_layernorm.weight" in tensors:
        os.truncate(path, 1000)
        os.kill(os.getpid(), signal.SIGKILL)

destination.save_file = save_file
main()
"""


def stop_at(monkeypatch, count):
    write, written = destination.Destination.write, []

    def stopping(*arguments):
        if len(written) == count:
            raise KeyboardInterrupt
        written.append(write(*arguments))

    monkeypatch.setattr(destination.Destination, "write", stopping)


@pytest.mark.slow
def test_killed_and_run_again_it_gives_the_same_bytes(tmp_path, out):
    source = deepseek(tmp_path / "source", num_hidden_layers=4)
    flags = ["--self-calibrate", "--calibration-tokens", "256", "--precision", "a4w4", "--smooth"]
    threads = f"import torch; torch.set_num_threads({torch.get_num_threads()})"
    killed = subprocess.run(
        [sys.executable, "-c", threads + KILLED_AS_IT_WRITES, "convert", source, out, *flags]
    )
    assert killed.returncode == -signal.SIGKILL and os.listdir(out) == [".converting"]
    output = converted(source, out, *flags)
    assert "carrying on: 4 of 6 shards" in output and "sampling" not in output and "layers.1 " not in output
    unbroken = converted(source, tmp_path / "unbroken", *flags)
    assert files_in(out) == files_in(tmp_path / "unbroken")
    assert output.splitlines()[-2:] == unbroken.splitlines()[-2:]


@pytest.mark.parametrize("calibrated", [False, True])
def test_stopped_after_every_shard_it_gives_the_same_bytes(
    calibrated, source, text, tmp_path, out, monkeypatch
):
    flags = ["--include-head", *["--calibrate", text] * calibrated]
    converted(source, tmp_path / "unbroken", *flags)
    for _ in range(3):
        with monkeypatch.context() as patch:
            stop_at(patch, 1)
            assert run(source, out, *flags).exit_code != 0 and os.listdir(out) == [".converting"]
    assert "carrying on: 3 of 4" in converted(source, out, *flags)
    assert files_in(out) == files_in(tmp_path / "unbroken")


def test_stopped_as_it_puts_files_in_place_it_is_never_a_mixture(source, llama, tmp_path, out, monkeypatch):
    converted(llama, tmp_path / "unbroken")
    converted(source, out)
    rename, states = pathlib.Path.rename, []

    dead_locks = shutil.ignore_patterns(".saving.lock")  # it names this process, which lives on

    def copying(path, target):
        """What a kill at this moment would leave."""
        result = rename(path, target)
        states.append(shutil.copytree(out, tmp_path / f"state{len(states)}", ignore=dead_locks))
        return result

    with monkeypatch.context() as patch:
        patch.setattr(pathlib.Path, "rename", copying)
        converted(llama, out, "--overwrite")
    assert [(each / "config.json").exists() for each in states] == [False] * (len(states) - 1) + [True]
    for state in (states[0], states[-2], states[-1]):
        assert "carrying on: 3 of 3" in converted(llama, state)
        assert files_in(state) == files_in(tmp_path / "unbroken")


def test_other_work_is_neither_mixed_in_nor_thrown_away_unasked(llama, tmp_path, out, monkeypatch):
    add_tokenizer(llama)
    flags = ["--calibrate", write_text(tmp_path / "text.txt")]
    with monkeypatch.context() as patch:
        stop_at(patch, 2)
        run(llama, out, *flags)
    before = files_in(out)
    assert "in its --precision" in refused(llama, out, *flags, "--precision", "a4w4")
    write_text(flags[1], 900)
    assert "in its --calibrate" in refused(llama, out, *flags)
    os.utime(llama / "model.safetensors", (1, 1))
    assert "in its source" in refused(llama, out, *flags)
    assert files_in(out) == before
    assert "carrying on" not in converted(llama, out, *flags, "--overwrite")


def test_a_finished_shard_that_was_damaged_is_made_again(llama, tmp_path, out, monkeypatch):
    converted(llama, tmp_path / "unbroken")
    with monkeypatch.context() as patch:
        stop_at(patch, 2)
        run(llama, out)
    shard = out / ".converting/model-00002-of-00003.safetensors"
    shard.write_bytes(shard.read_bytes()[:-8] + bytes(8))
    assert "does not load as it was saved" in refused(llama, out)
    converted(llama, out)
    assert files_in(out) == files_in(tmp_path / "unbroken")


def test_two_conversions_do_not_share_a_folder(llama, out):
    with FileLock(out / ".converting/lock"):
        assert "another conversion is writing" in refused(llama, out)


def test_room_on_the_disk_is_checked_first_and_rightly(tmp_path, out, monkeypatch):
    source, usage = deepseek(tmp_path / "source"), shutil.disk_usage(tmp_path)
    converted(source, tmp_path / "sized", "--rotation", 32)
    size = sum(map(len, files_in(tmp_path / "sized").values()))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=size))
    result = run(source, out, "--rotation", 32)
    assert "the result needs" in result.stderr and not result.stdout and not out.exists()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=1.1 * size))
    converted(source, out, "--rotation", 32)


def test_a_disk_that_fills_is_named_in_one_line(source, out):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        message = refused(source, out)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert message.endswith(f"error: {out}: File too large\n") and not out.exists()
