"""Where each memory instruction's bytes come from: L1, L2, another die's share of the caches, or HBM.

A few workgroups are watched line by line, which shows what they fetch again. Workgroups whose first
addresses agree are taken to read the same bytes, and so to share them.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from fp4gemm.sim.clock.chip import L1_BYTES, L2_BYTES, LINE_BYTES
from fp4gemm.sim.clock.operations import Operation
from fp4gemm.sim.clock.records import Transfer
from fp4gemm.sim.memory import GlobalMemory
from fp4gemm.sim.resources import COMPUTE_UNITS, DIES
from fp4gemm.sim.waits import Outstanding
from fp4gemm.sim.waves import LANES, Waves

_WATCHED_VISITS = 32  # of one instruction in one batch. Later turns of a loop are taken to be like these
_ADDRESS_BYTES_A_CYCLE = 64


@dataclass
class _Site:
    """One instruction. The sums are over the watched waves."""

    tensor: int | None = None  # its device address
    waves: int = 0
    lanes: int = 0
    address_cycles: float = 0
    l1_misses: int = 0  # lines
    new_lines: int = 0
    first_lines: list[np.ndarray] = field(default_factory=list)  # rows of (workgroup, line)


class Footprints:
    def __init__(self, memory: GlobalMemory, waves_each: int, resident: int) -> None:
        self.memory, self.waves_each, self.resident = memory, waves_each, resident
        self.sites: dict[int, _Site] = defaultdict(_Site)

    def start_batch(self, workgroups: np.ndarray) -> None:
        self.workgroups = workgroups
        self.visits: Counter[int] = Counter()
        self.fetched: dict[int, dict[int, int]] = defaultdict(dict)  # workgroup -> line -> when it came in
        self.fetches: Counter[int] = Counter()

    def visit(self, waves: Waves, position: int, operation: Operation) -> int | None:
        """Note an access, and return its tensor's address once any lane has taken part."""
        site = self.sites[position]
        self.visits[position] += 1
        if self.visits[position] == 1 or site.tensor is None:
            self._note_first_lines(site, waves, operation)
        if self.visits[position] <= _WATCHED_VISITS:
            self._watch(site, waves, operation)
        return site.tensor

    def _note_first_lines(self, site: _Site, waves: Waves, operation: Operation) -> None:
        owners, addresses = _lanes(waves, operation)
        if addresses.size:
            firsts = np.flatnonzero(np.diff(owners // self.waves_each, prepend=-1))
            workgroups = self.workgroups[owners[firsts] // self.waves_each]
            site.first_lines.append(np.stack([workgroups, addresses[firsts] // LINE_BYTES], 1))
            if region := self.memory.region_at(int(addresses[0])):
                site.tensor = region.base

    def _watch(self, site: _Site, waves: Waves, operation: Operation) -> None:
        workgroup = int(waves.ids[0]) // self.waves_each
        ids = waves.ids[: waves.ids.searchsorted((workgroup + 1) * self.waves_each)]
        owners, addresses = _lanes(Waves(waves.batch, ids, Outstanding()), operation)
        lines = addresses // LINE_BYTES
        lookups = len(set((lines * self.waves_each + owners % self.waves_each).tolist()))
        site.waves += len(ids)
        site.lanes += len(addresses)
        site.address_cycles += max(
            lookups, len(addresses) * max(operation.access[1], 4) / _ADDRESS_BYTES_A_CYCLE
        )
        fetched, now = self.fetched[workgroup], self.fetches[workgroup]
        oldest_kept = now - L1_BYTES // LINE_BYTES
        missing = [line for line in set(lines.tolist()) if fetched.get(line, oldest_kept) <= oldest_kept]
        lines_before = len(fetched)
        fetched.update(dict.fromkeys(missing, now))
        self.fetches[workgroup] += len(missing)
        site.l1_misses += len(missing)
        site.new_lines += len(fetched) - lines_before

    def transfers(
        self, operations: list[Operation], executions: Counter[int], together: np.ndarray | None
    ) -> dict[int, Transfer]:
        """For one wave at each position, given how many waves of the whole grid execute it.

        If only a sample was walked, `together` names those of it that run at once on one die.
        """
        asked: Counter[int | None] = Counter()
        for position, site in self.sites.items():
            if site.waves and "store" not in operations[position].line.mnemonic:
                asked[site.tensor] += executions[position] * site.new_lines * LINE_BYTES // site.waves
        return {
            position: self._transfer(operations[position], self.sites[position], asked, together)
            for position in executions
        }

    def _transfer(
        self, operation: Operation, site: _Site, asked: Counter[int | None], together: np.ndarray | None
    ) -> Transfer:
        name = operation.line.mnemonic
        if not operation.operands:
            return Transfer(1, 0, 0, 0, 0)
        width = operation.access[1]
        if not site.waves:  # scratch, or an address that comes from bulk data: taken to be dense, and in L2
            return Transfer(max(width, 4), width * LANES, 0, 0, 0, width * LANES)
        cycles, filled = site.address_cycles / site.waves, site.l1_misses * LINE_BYTES / site.waves
        if "_load" not in name:
            written = site.lanes * width / site.waves
            return Transfer(cycles, 0, 0, 0, written)
        region = self.memory.region_at(site.tensor or 0)
        if region is None:
            return Transfer(cycles, filled, 0, 0, 0)
        new = site.new_lines * LINE_BYTES / site.waves
        unshared_on_die, unshared_on_chip = self._unshared(site, together)
        once = region.data.size / max(asked[site.tensor], 1)  # each byte leaves HBM once
        from_hbm = new * min(unshared_on_chip, once)
        if region.data.size > L2_BYTES // 2:
            return Transfer(cycles, filled, new * unshared_on_die, from_hbm, 0, filled - new)
        missed = new * min(unshared_on_die, DIES * once)  # a small tensor stays in each L2
        return Transfer(cycles, filled, missed, from_hbm, 0, filled - missed)

    def _unshared(self, site: _Site, together: np.ndarray | None) -> tuple[float, float]:
        """The share of reads that are the first of their bytes: on one die at one time, and on the chip."""
        workgroups, lines = np.concatenate(site.first_lines).T
        on_chip = len(set(lines.tolist())) / len(lines)
        if together is not None and (chosen := np.isin(workgroups, together)).any():
            workgroups, lines = workgroups[chosen], lines[chosen]
        rounds = workgroups.argsort().argsort() // (COMPUTE_UNITS * self.resident)
        distinct = set(zip(rounds.tolist(), (workgroups % DIES).tolist(), lines.tolist(), strict=True))
        on_die = len(distinct) / len(lines)
        return on_die, min(on_die, on_chip)


def _lanes(waves: Waves, operation: Operation) -> tuple[np.ndarray, np.ndarray]:
    """The wave and the address of each lane that takes part."""
    _, addresses, lanes, _ = next(operation.access[0](waves))
    return np.repeat(waves.ids, LANES if lanes is None else lanes.sum(1)), addresses
