import os
import warnings
from pathlib import Path

import pytest

from fp4gemm.backends.sm90 import cache, compiler

BINARY = bytes(range(256)) * 4


@pytest.fixture
def get(tmp_path, monkeypatch):
    """Asks the cache for a binary. `get.compiled` counts how often it had to be compiled."""
    monkeypatch.setenv("FP4GEMM_CACHE", str(tmp_path / "cache"))
    cache._warn_uncached.cache_clear()

    def compile_binary():
        get.compiled += 1
        return BINARY

    def get(inputs=b"source"):
        return cache.cached_binary("gemm", inputs, compile_binary)

    get.compiled = 0
    return get


@pytest.fixture
def no_home(monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    with pytest.raises(RuntimeError):
        Path.home()


def test_a_kernel_is_compiled_once_for_each_config(get, monkeypatch):
    configs = []
    monkeypatch.setattr(compiler, "_run_nvrtc", lambda *given: configs.append(given[2]["config.h"]) or BINARY)
    assert {compiler.compile_cubin.__wrapped__("direct", config) for config in "aaba"} == {BINARY}
    assert configs == [b"a", b"b"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: bytes(len(content)),
        lambda content: content[:99] + b"!" + content[100:],
        lambda content: cache._sealed("another kernel", BINARY[::-1]),
    ],
)
def test_a_damaged_file_is_compiled_again_and_mended(get, tmp_path, damage):
    get()
    (saved,) = (tmp_path / "cache").iterdir()
    saved.write_bytes(damage(saved.read_bytes()))
    assert (get(), get(), get.compiled) == (BINARY, BINARY, 2)


def test_a_named_folder_needs_no_home(get, no_home):
    with warnings.catch_warnings(action="error"):
        assert (get(), get(), get.compiled) == (BINARY, BINARY, 1)


@pytest.mark.parametrize("trouble", ["no home", "under a file", "read-only"])
def test_with_no_place_to_cache_there_is_one_warning(get, no_home, tmp_path, monkeypatch, trouble):
    def refuse(path, content):
        raise PermissionError(13, "Permission denied", str(path))

    if trouble == "no home":
        monkeypatch.delenv("FP4GEMM_CACHE")
    elif trouble == "under a file":
        (tmp_path / "cache").touch()
    else:  # Root can write anywhere, so a folder's mode would not do.
        monkeypatch.setattr(cache, "write_atomically", refuse)
    with pytest.warns(UserWarning, match="set FP4GEMM_CACHE") as caught:
        assert (get(b"one"), get(b"two")) == (BINARY, BINARY)
    assert len(caught) == 1
