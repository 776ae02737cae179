"""Keeps compiled kernels on disk. The cache only saves time, so nothing that befalls it stops a call."""

import contextlib
import functools
import hashlib
import os
import warnings
from collections.abc import Callable
from pathlib import Path

from fp4gemm.files import write_atomically

_DIGEST_BYTES = hashlib.sha256().digest_size


def cached_binary(name: str, inputs: bytes, compile_binary: Callable[[], bytes]) -> bytes:
    """A file holds a binary and then a digest, as the driver can crash on a damaged binary."""
    key = hashlib.sha256(inputs).hexdigest()[:32]
    with contextlib.suppress(OSError, RuntimeError):
        content = (cache_folder() / f"{name}-{key}.kernel").read_bytes()
        if content == _sealed(key, binary := content[:-_DIGEST_BYTES]):
            return binary
    binary = compile_binary()
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        write_atomically(cache_folder() / f"{name}-{key}.kernel", _sealed(key, binary))
    except (OSError, RuntimeError) as error:  # Path.home raises the second
        _warn_uncached(getattr(error, "strerror", None) or str(error))
    return binary


def cache_folder() -> Path:
    if named := os.environ.get("FP4GEMM_CACHE"):
        return Path(named)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fp4gemm")


def _sealed(key: str, binary: bytes) -> bytes:
    return binary + hashlib.sha256(key.encode() + binary).digest()


@functools.cache
def _warn_uncached(cause: str) -> None:
    warnings.warn(
        f"compiled kernels cannot be kept ({cause}), so each process compiles them again; "
        "set FP4GEMM_CACHE to a writable folder",
        stacklevel=1,
    )
