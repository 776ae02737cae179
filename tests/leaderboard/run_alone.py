"""Run as a script: `run_alone.py PACKAGE SUBMISSION INPUTS RESULTS`.

Calls a built file's `custom_kernel` on each saved input, once for every route that the file holds, in a
process that can import no part of fp4gemm but the simulator.
"""

import importlib
import sys
from pathlib import Path
from types import ModuleType

import torch


class OnlyTheSimulator:
    def find_spec(self, name, path, target=None):
        if name.startswith("fp4gemm.") and name.split(".")[1] != "sim":
            raise ImportError(f"{name} is not on the runner")


def held_routes(entry):
    for arch in ("gfx950", "sm_90"):
        for route in entry.backends_for(arch)[0].routes:
            yield arch, route


def main(package, submission, inputs, results):
    # An empty package in place of fp4gemm/__init__.py, which imports the library.
    sys.modules["fp4gemm"] = ModuleType("fp4gemm")
    sys.modules["fp4gemm"].__path__ = [package]
    sys.meta_path.insert(0, OnlyTheSimulator())
    sys.path.insert(0, str(Path(submission).parent))
    entry, simulator = map(importlib.import_module, (Path(submission).stem, "fp4gemm.sim"))

    outcomes, taken, decide = {}, [], entry.decide_as_gfx950
    entry.decide_as_gfx950 = lambda *arguments: taken.append(decide(*arguments)) or taken[-1]
    for arch, route in held_routes(entry):
        # One row for every shape. Told that it is on sm_90, the file takes the portable form,
        # which gets one input only: each costs a compilation.
        entry.BOARD_ROWS = (entry.Row("gfx950", route.op, {}, route.name),)
        entry.target_of = lambda device, arch=arch: entry.named_target(arch)
        getattr(entry, f"plan_{route.op}").cache_clear()
        for name, data in list(torch.load(inputs).items())[: None if arch == "gfx950" else 1]:
            taken.clear()
            with simulator.gfx950() as run:
                result = entry.custom_kernel(data)
            outcomes[taken[0].route.name, taken[0].route.form, name] = result, sorted(run.instructions)
    torch.save(outcomes, results)


if __name__ == "__main__":
    main(*sys.argv[1:])
