"""`fp4gemm doctor`."""

import importlib.util
import os
import platform
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import entry_points
from pathlib import Path
from typing import NamedTuple

import torch
import typer

import fp4gemm
from fp4gemm.backends.gfx950.aiter.bridge import why_aiter_is_missing
from fp4gemm.backends.gfx950.aiter.limits import HIP_COMPILER
from fp4gemm.cli.common import show
from fp4gemm.format.tensor import prepared_layout
from fp4gemm.integrations import vllm as vllm_plugin
from fp4gemm.ops.planning import decide_here
from fp4gemm.problem import LinearProblem, MoeProblem
from fp4gemm.routing.router import routes_for
from fp4gemm.routing.table.files import SHIPPED_TABLE, overlay_path, read_rows
from fp4gemm.routing.table.format import label
from fp4gemm.target import Target, installed_version, target_of, triton_version
from fp4gemm.tools.estimate.simulator import NO_TRITON, aiter_kernel_folder, why_no_aiter_kernels
from fp4gemm.tools.harness.cases import Case
from fp4gemm.tools.harness.machine import default_device

# Each optional package, and what it is for.
_EXTRAS = {
    "transformers": "fp4gemm convert; pip install 'fp4gemm[models]'",
    "matplotlib": "bench --plot; pip install 'fp4gemm[bench]'",
    "humming-kernels": "bench's peer on NVIDIA GPUs; pip install 'fp4gemm[peers]'",
    "kernelguard": "submission check; pip install 'fp4gemm[leaderboard]'",
}
_TRIALS = (LinearProblem(4, 256, 512), LinearProblem(256, 256, 512), MoeProblem(4, 256, 256, 4, 2))


class Finding(NamedTuple):
    subject: str
    text: str
    broken: bool = False


def doctor() -> None:
    """Show what is installed, which routes can run here, and whether they give right results."""
    device = default_device()
    target = target_of(device)
    broken = False
    for part in (
        _software(),
        _hardware(device, target),
        _tables(target),
        _simulator(),
        [_vllm()],
        _trials(device, target),
    ):
        for finding in part:
            text = finding.text.replace("\n", "\n" + " " * 17)
            show(f"{finding.subject:<17}{'BROKEN: ' * finding.broken}{text}")
            broken |= finding.broken
    raise typer.Exit(int(broken))


def _software() -> Iterator[Finding]:
    build = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    yield Finding(
        "fp4gemm", f"{installed_version('fp4gemm') or 'a checkout'}, in {Path(fp4gemm.__file__).parent}"
    )
    yield Finding("python", platform.python_version())
    yield Finding(
        "torch", f"{torch.__version__}, {build if torch.version.hip or torch.version.cuda else 'CPU only'}"
    )
    yield Finding("triton", triton_version() or "not installed (for GPU routes and the simulator)")
    for name, use in _EXTRAS.items():
        yield Finding(name, installed_version(name) or f"not installed (for {use})")


def _hardware(device: torch.device, target: Target) -> Iterator[Finding]:
    if device.type == "cuda":
        chip = f"{torch.cuda.get_device_name()}, {target.arch}, {target.compute_units} compute units"
        yield Finding("device", f"{chip}; {torch.cuda.device_count()} visible")
    else:
        yield Finding("device", "no GPU that torch can use; calls run on the CPU")
    for op in "linear", "moe":
        yield Finding(
            f"{op} routes", ", ".join(dict.fromkeys(route.name for route in routes_for(op, target.arch)))
        )
    if reason := why_aiter_is_missing():
        yield Finding(
            "aiter", f"{reason}. On gfx950, two_pass runs in place of hip_asm, and aiter_ck cannot run"
        )
    else:
        yield Finding("aiter", "imports, so hip_asm and aiter_ck can run on gfx950")
    if target.arch == "gfx950" and (reason := HIP_COMPILER.why_missing()):
        yield Finding("hiprtc", f"{reason}. hip_asm is passed over, and two_pass quantises with Triton")


def _tables(target: Target) -> Iterator[Finding]:
    for subject, path in ("route table", SHIPPED_TABLE), ("overlay", overlay_path()):
        if path is None:
            yield Finding(subject, "none (FP4GEMM_ROUTES is not set)")
            continue
        try:
            rows = read_rows(Path(path))
        except (ValueError, OSError) as error:
            yield Finding(subject, str(error), broken=True)
        else:
            here = sum(row.arch == target.arch for row in rows)
            yield Finding(subject, f"{path}: {len(rows)} rows, {here} for {target.arch}")


def _simulator() -> Iterator[Finding]:
    if not importlib.util.find_spec("triton"):
        yield Finding("simulator", NO_TRITON)
        return
    from fp4gemm.sim.toolchain import find_tool

    try:
        tools = [find_tool(name) for name in ("llvm-objdump", "llvm-readelf", "clang", "ld.lld")]
    except fp4gemm.sim.MissingTool as error:
        yield Finding("simulator", str(error))
    else:
        yield Finding("simulator", f"ready, with {', '.join(Path(tool).name for tool in tools)}")
        yield Finding("aiter's kernels", why_no_aiter_kernels() or f"in {aiter_kernel_folder()}, to simulate")


def _vllm() -> Finding:
    try:
        setting = vllm_plugin.read_setting()
    except ValueError as error:
        return Finding("vllm", str(error), broken=True)
    version, allowed = installed_version("vllm"), os.environ.get("VLLM_PLUGINS", "fp4gemm")
    if version is None:
        return Finding("vllm", f"not installed (for serving, with {vllm_plugin.VARIABLE}=1)")
    obstacle = None
    if "fp4gemm" not in entry_points(group="vllm.general_plugins").names:
        obstacle = "vLLM cannot find the plugin; pip install fp4gemm into its environment"
    elif "fp4gemm" not in allowed.split(","):
        obstacle = "VLLM_PLUGINS leaves out fp4gemm"
    if obstacle:
        state = obstacle
    elif setting is None:
        state = f"the plugin is off; {vllm_plugin.VARIABLE}=1 turns it on"
    else:
        state = "the plugin is on, in " + ("each checkpoint's precision" if setting == "1" else setting)
    text = "\n".join(filter(None, [f"{version}: {state}", vllm_plugin.why_untested(version)]))
    return Finding("vllm", text, broken=bool(setting and obstacle))


def _trials(device: torch.device, target: Target) -> Iterator[Finding]:
    for problem in _TRIALS:
        problem = replace(problem, layout=prepared_layout(target.arch))
        call = f"{problem.op} {label(problem)}"
        try:
            Case(problem, device.type).check(problem.precision, None)
        except Exception as error:  # whatever stops a kernel is the finding, and fails the command
            yield Finding("trial", f"{call}: {type(error).__name__}: {error}", broken=True)
            return
        yield Finding("trial", f"{call} on {decide_here(problem, target).route.name}: right")
