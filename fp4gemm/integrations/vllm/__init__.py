"""The vLLM plugin. This module imports nothing of vLLM, and does nothing unless FP4GEMM_VLLM is set."""

import functools
import hashlib
import logging
import os
from pathlib import Path

from fp4gemm.precision import PRECISIONS

VARIABLE = "FP4GEMM_VLLM"
TESTED_VERSION = "0.36"
# vLLM's handlers and log level apply to its own logger's children.
logger = logging.getLogger("vllm.fp4gemm")


def read_setting() -> str | None:
    """None if the plugin is off, "1" for each checkpoint's own precision, or the precision to use instead."""
    setting = os.environ.get(VARIABLE, "")
    if setting not in ("", "0", "1", *PRECISIONS):
        raise ValueError(f"{VARIABLE} is {setting!r}; it must be 0, 1 or one of {', '.join(PRECISIONS)}")
    return None if setting in ("", "0") else setting


def why_untested(version: str) -> str | None:
    if version.split(".")[:2] == TESTED_VERSION.split("."):
        return None
    return f"fp4gemm's plugin is tested with vLLM {TESTED_VERSION}, and this is {version}"


def register() -> None:
    """The entry point."""
    if read_setting() is None:
        return
    import vllm.envs

    if untested := why_untested(vllm.__version__):
        logger.warning("%s. Check the model's answers, or unset %s", untested, VARIABLE)
    try:
        from fp4gemm.integrations.vllm.configs import register_configs
        from fp4gemm.integrations.vllm.untaken import watch_models
    except (ImportError, AttributeError) as error:
        raise RuntimeError(f"{untested or 'fp4gemm cannot load its plugin'}: {error}") from error
    register_configs()
    watch_models()
    # vLLM keys its compile cache by the variables in this table, and passes them on to Ray's workers.
    vllm.envs.environment_variables[VARIABLE] = lambda: (read_setting(), _source_digest())


@functools.cache
def _source_digest() -> str:
    """vLLM hashes only the files that it traces, but a compiled graph also holds the layouts' shapes."""
    sources = sorted(Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
