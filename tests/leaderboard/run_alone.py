"""Run as a script: `run_alone.py PACKAGE SUBMISSION INPUTS RESULTS`.

Calls a built file's `custom_kernel` on saved inputs, with its default row and a row of each route, in a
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


def main(package, submission, inputs, results):
    # An empty package in place of fp4gemm/__init__.py, which imports the library.
    sys.modules["fp4gemm"] = ModuleType("fp4gemm")
    sys.modules["fp4gemm"].__path__ = [package]
    sys.meta_path.insert(0, OnlyTheSimulator())
    sys.path.insert(0, str(Path(submission).parent))
    entry, simulator = map(importlib.import_module, (Path(submission).stem, "fp4gemm.sim"))

    outcomes, chip = {}, entry.Target("gfx950", 256)
    rows = {route: (route, config) for route, config in entry.ROWS.values()}
    rows["default"], entry.ROWS = entry.DEFAULT_ROW, {}
    for label, entry.DEFAULT_ROW in rows.items():
        # Told that it is on sm_90, the file takes the generic build.
        for form, target in ("native", chip), ("generic", chip._replace(arch="sm_90")):
            if form == "generic" and label in (*getattr(entry, "AITER_ROUTES", ()), "per_token", "default"):
                continue
            entry.target_for = lambda device, target=target: target
            getattr(entry, f"{Path(submission).stem}_launcher").cache_clear()
            # Each input costs a compilation, so only the row that must take any shape gets them all.
            for name, data in list(torch.load(inputs).items())[: None if label == "default" else 1]:
                with simulator.gfx950() as run:
                    result = entry.custom_kernel(data)
                outcomes[label, form, name] = result, sorted(run.instructions)
    torch.save(outcomes, results)


if __name__ == "__main__":
    main(*sys.argv[1:])
