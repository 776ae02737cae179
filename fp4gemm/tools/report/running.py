"""Runs a report's steps, and keeps its file."""

import contextlib
import functools
import getpass
import hashlib
import itertools
import json
import os
import platform
import re
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from importlib import metadata
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import torch

import fp4gemm
from fp4gemm.routing.table.files import SHIPPED_TABLE
from fp4gemm.target import Target, installed_version, triton_version
from fp4gemm.tools.harness.compiling import compile_trial
from fp4gemm.tools.harness.workers import CallFailedError, Worker, WorkerPool
from fp4gemm.tools.report.steps import SLOW_FACTOR, Result, Step

Setup = Callable[[], object] | None  # runs first in each worker process
REPORT_VERSION = 1
_COMPILE_AHEAD_SECONDS = 30.0
_PACKAGE = Path(fp4gemm.__file__).parent


def heading(target: Target, gpu: str) -> dict[str, Any]:
    versions = {name: installed_version(name) for name in ("fp4gemm", "amd-aiter")} | {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": triton_version(),
        "rocm": torch.version.hip,
        "cuda": torch.version.cuda,
    }
    chip = {"gpu": gpu, "arch": target.arch, "compute_units": target.compute_units}
    source = {"commit": _commit(), "kernels_sha256": kernels_digest()}
    return {"kind": "report", "version": REPORT_VERSION, **source, **chip, "versions": versions}


def kernels_digest() -> str:
    """Says which kernels ran, where there is no commit or the checkout had changes."""
    digest = hashlib.sha256()
    for folder in _PACKAGE / "backends", SHIPPED_TABLE.with_name("hip"):
        for path in sorted(folder.rglob("*")):
            if path.suffix in (".py", ".cu", ".cuh", ".hip"):
                digest.update(path.read_bytes())
    return digest.hexdigest()


def _commit() -> str | None:
    if (_PACKAGE.parent / ".git").exists():
        describe = "git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"
        with contextlib.suppress(FileNotFoundError):
            return (
                subprocess.run(describe, cwd=_PACKAGE, capture_output=True, text=True).stdout.strip() or None
            )
    # pip notes the commit of a package that it installed from git.
    origins = (found.read_text("direct_url.json") for found in metadata.distributions(name="fp4gemm"))
    return json.loads(next(origins, None) or "{}").get("vcs_info", {}).get("commit_id")


def load_report(path: Path) -> dict[str, Any]:
    try:
        report = json.loads(path.read_bytes())
        if (report["kind"], report["version"]) != ("report", REPORT_VERSION):
            raise ValueError(f"it is version {report['version']} of {report['kind']}'s")
        if missing := {"commit", "kernels_sha256", "gpu", "arch", "versions"} - report.keys():
            raise KeyError(min(missing))
        if not all(isinstance(result, dict) for result in report["steps"].values()):
            raise TypeError("a step has no result")
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not a file that `fp4gemm report` wrote ({error!r})") from None
    return report


def run_steps(
    steps: Sequence[Step], target: Target, device: str, timeout: float, jobs: int, setup: Setup = None
) -> Iterator[tuple[Step, Result]]:
    """Each step as it ends. One that failed beside others comes again, with its result when alone."""
    run = functools.partial(_run_step, timeout=timeout, setup=setup)
    # Whatever goes wrong here does so again in the shape's own step, which reports it.
    trials = list(dict.fromkeys((step.timed, None) for step in steps if step.timed and not step.slow))
    compile_one = functools.partial(compile_trial, target=target, device=device, load="even")
    with contextlib.closing(WorkerPool(jobs, setup)) as pool:
        deadline = time.monotonic() + _COMPILE_AHEAD_SECONDS
        for _ in pool.run(compile_one, trials, min(timeout, _COMPILE_AHEAD_SECONDS)):
            if time.monotonic() > deadline:
                break
    for timed, group in itertools.groupby(steps, lambda step: bool(step.timed)):
        alone = list(group)
        if not timed and min(jobs, len(alone)) > 1:
            failed = []
            with ThreadPool(jobs) as threads:
                for step, result in threads.imap_unordered(run, alone):
                    yield step, result
                    failed += [(step, result["failure"])] if "failure" in result else []
            # A neighbour may have reset the GPU or filled its memory. But a lone hang has none to blame.
            hung = [step for step, failure in failed if failure.startswith("hang")]
            alone = [step for step, _ in failed if [step] != hung]
        yield from map(run, alone)


def _run_step(step: Step, timeout: float, setup: Setup) -> tuple[Step, Result]:
    """Its result has `failure` if it was wrong, raised, crashed or hung."""
    began = time.monotonic()
    with contextlib.closing(Worker(setup)) as worker:
        try:
            limit = timeout * (SLOW_FACTOR if step.slow else 1)
            result = worker.call(step.function, *step.arguments, timeout=limit) or {}
        except CallFailedError as failure:
            result = {"failure": str(failure)}
    texts = {key: anonymous(result[key]) for key in ("failure", "not_run", "output") if key in result}
    return step, result | texts | {"seconds": round(time.monotonic() - began, 1)}


def anonymous(text: str) -> str:
    """Messages from compilers and drivers quote paths and hosts. A path keeps only its last part."""
    text = re.sub(r"(?<![\w.])/(?:[^\s/'\"]+/)+", ".../", text)
    names = dict.fromkeys([host := platform.node(), host.partition(".")[0]], "HOST")
    names[os.path.basename(os.path.expanduser("~"))] = "USER"
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        names[getpass.getuser()] = "USER"
    for name in filter(None, names):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])", names[name], text)
    return text
