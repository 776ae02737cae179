"""Which line of source each instruction came from, by the code object's line tables."""

import json
from typing import NamedTuple

from fp4gemm.sim.code_object import Kernel
from fp4gemm.sim.toolchain import find_tool, run_tool, saved


class Frame(NamedTuple):
    file: str  # as the compiler knew it
    line: int


def source_frames(kernel: Kernel) -> list[list[Frame]]:
    """For each instruction: its line, then the calls that it was inlined through. Empty if it has none."""
    with saved(kernel.code_object) as path:
        addresses = (hex(line.address) for line in kernel.lines)
        found = run_tool(find_tool("llvm-symbolizer"), "--output-style=JSON", f"--obj={path}", *addresses)
    return [
        [Frame(frame["FileName"], frame["Line"]) for frame in entry.get("Symbol", ()) if frame["Line"]]
        for entry in json.loads(found)
    ]
