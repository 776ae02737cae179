"""Two more linear routes for this machine's back end: one that never ends, and one that is wrong.

`python -m tests.report.planted` is `fp4gemm report` with them planted.
"""

import functools
import sys
import time
from dataclasses import replace
from importlib import import_module

import torch

from fp4gemm.backends import registry
from fp4gemm.backends.plain_torch.routes import PLAIN_TORCH
from fp4gemm.cli import app
from fp4gemm.reference import build_torch_linear
from fp4gemm.tools.bench import comparison
from fp4gemm.tools.report.running import run_steps


def build_hanging(problem, target):
    return lambda operands, out: torch.cuda._sleep(1 << 40) if out.is_cuda else time.sleep(600)


def build_wrong(problem, target):
    right = build_torch_linear(problem, target)
    return lambda operands, out: right(operands._replace(x=operands.x.roll(1, 0)), out)


def plant(patch=setattr):
    command = import_module("fp4gemm.cli.report")
    patch(command, "run_steps", functools.partial(run_steps, setup=plant))
    sound = PLAIN_TORCH.find("linear", "torch")
    builders = {"hangs": build_hanging, "wrong": build_wrong, "sound": build_torch_linear}
    planted = tuple(replace(sound, name=name, build=build) for name, build in builders.items())
    patch(registry, "PLAIN_TORCH", replace(PLAIN_TORCH, routes=PLAIN_TORCH.routes + planted))
    if not torch.cuda.is_available():
        patch(comparison, "time_cold", lambda call, repeats: 7.0)
        patch(command, "gpu_target", lambda _: registry.named_target("cpu"))
        patch(command, "describe_machine", lambda: {"gpu": "Fake"})


if __name__ == "__main__":
    plant()
    app(["report", *sys.argv[1:]])
