"""What a kernel needs and holds, read from its code without executing it."""

import functools
import itertools
from collections import Counter
from dataclasses import dataclass

from fp4gemm.sim.code_object import Kernel

LDS_LIMIT = 160 * 1024
COMPUTE_UNITS = 256
DIES = 8  # XCDs, each with its own L2. Workgroups are dealt to them in turn


class InstructionCounts(Counter[str]):
    """A Counter of mnemonics (without `_e32`, `_e64`, `_sdwa` or `_dpp`) that also totals them by kind."""

    def starting_with(self, *prefixes: str) -> int:
        return sum(count for mnemonic, count in self.items() if mnemonic.startswith(prefixes))

    @property
    def mfma(self) -> int:
        return self.starting_with("v_mfma")

    @property
    def valu(self) -> int:
        """Vector instructions other than MFMAs."""
        return self.starting_with("v_") - self.mfma

    @property
    def loads(self) -> int:
        """Vector loads from global memory, including those that go straight to LDS."""
        return self.starting_with("buffer_load", "global_load", "flat_load")

    @property
    def stores(self) -> int:
        return self.starting_with("buffer_store", "global_store", "flat_store")

    @property
    def lds(self) -> int:
        return self.starting_with("ds_")


@dataclass(frozen=True)
class Resources:
    vgprs: int  # for each lane, accumulation registers included
    sgprs: int
    spills: int  # vector and scalar registers that the compiler spilled
    scratch_bytes: int  # for each lane
    lds_bytes: int  # for each workgroup
    workgroups: int
    waves_per_workgroup: int
    instructions: InstructionCounts  # each instruction of the code, once
    k_loop: InstructionCounts | None  # the same for the innermost loop that holds MFMAs, if there is one


def resources_of(kernel: Kernel, workgroups: int, waves_per_workgroup: int, dynamic_lds: int) -> Resources:
    metadata = kernel.metadata
    instructions, k_loop = _static_counts(kernel)
    return Resources(
        vgprs=metadata[".vgpr_count"],
        sgprs=metadata[".sgpr_count"],
        spills=metadata.get(".vgpr_spill_count", 0) + metadata.get(".sgpr_spill_count", 0),
        scratch_bytes=kernel.descriptor.scratch_bytes,
        lds_bytes=kernel.descriptor.lds_bytes + dynamic_lds,
        workgroups=workgroups,
        waves_per_workgroup=waves_per_workgroup,
        instructions=instructions.copy(),
        k_loop=k_loop and k_loop.copy(),
    )


@functools.cache
def _static_counts(kernel: Kernel) -> tuple[InstructionCounts, InstructionCounts | None]:
    blocks, successors = _control_flow(kernel)

    def count(starts: set[int]) -> InstructionCounts:
        return InstructionCounts(kernel.lines[at].mnemonic for start in starts for at in blocks[start])

    loops = [loop for loop in _loops(successors) if count(loop).mfma]
    innermost = [count(loop) for loop in loops if not any(other < loop for other in loops)]
    return count(set(successors)), max(innermost, key=lambda counts: counts.mfma, default=None)


def _control_flow(kernel: Kernel) -> tuple[dict[int, range], dict[int, list[int]]]:
    """The basic blocks, each named by its first position, and the successors of the reachable ones."""
    exits: dict[int, list[int]] = {}
    for position, line in enumerate(kernel.lines):
        if line.branch_target is not None:
            falls_through = line.mnemonic != "s_branch"
            exits[position] = [kernel.position_of[line.branch_target]] + [position + 1] * falls_through
        elif line.mnemonic in ("s_endpgm", "s_setpc_b64"):
            exits[position] = []
    end = len(kernel.lines)
    starts = sorted(
        {0, end, *(at + 1 for at in exits), *(to for targets in exits.values() for to in targets)}
    )
    blocks = {start: range(start, stop) for start, stop in itertools.pairwise(starts)}

    successors: dict[int, list[int]] = {}
    unvisited = [0]
    while unvisited:
        if (start := unvisited.pop()) not in successors:
            stop = blocks[start].stop
            successors[start] = [to for to in exits.get(stop - 1, [stop]) if to != end]
            unvisited += successors[start]
    return blocks, successors


def _loops(successors: dict[int, list[int]]) -> list[set[int]]:
    """The natural loops. Block order says little: the compiler moves latches and rare blocks about."""
    predecessors: dict[int, list[int]] = {block: [] for block in successors}
    for block, targets in successors.items():
        for target in targets:
            predecessors[target].append(block)

    def reaching(block: int, avoiding: int) -> set[int]:
        found, unvisited = {avoiding}, [block]
        while unvisited:
            if (current := unvisited.pop()) not in found:
                found.add(current)
                unvisited += predecessors[current]
        return found

    loops: dict[int, set[int]] = {}
    for header, sources in predecessors.items():
        if len(sources) > 1:
            for latch in sources:
                body = reaching(latch, avoiding=header)
                if 0 not in body:  # the entry gets to the latch only through the header
                    loops.setdefault(header, set()).update(body)
    return list(loops.values())
