"""Tracing a launch: which ways its workgroups take through the code, and what each way costs."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fp4gemm.sim.clock.caches import Footprints
from fp4gemm.sim.clock.chip import SIMD_REGISTERS, SIMD_WAVES, SIMDS
from fp4gemm.sim.clock.operations import Operation, Unit, operations_of
from fp4gemm.sim.clock.records import Trace, Transfer
from fp4gemm.sim.clock.stretches import gather_stretches
from fp4gemm.sim.clock.walk import Leg, Walk, is_table
from fp4gemm.sim.dispatch import Dispatch
from fp4gemm.sim.resources import COMPUTE_UNITS, DIES, LDS_LIMIT, Resources

_BATCH_WAVES = 512
_SPREAD_SAMPLE = 8


class _Way(NamedTuple):
    """The positions that a workgroup's longest wave passes, and how many waves access memory as it does."""

    positions: list[int]
    accessing_waves: float


def occupancy_limits(resources: Resources) -> dict[str, int]:
    """How many workgroups each of a compute unit's resources has room for at once."""
    registers = max(-(-resources.vgprs // 8) * 8, 8)
    return {
        "wave slots": SIMDS * SIMD_WAVES // resources.waves_per_workgroup,
        "registers": SIMDS * (SIMD_REGISTERS // registers) // resources.waves_per_workgroup,
        "LDS": LDS_LIMIT // max(resources.lds_bytes, 1),
    }


def trace_launch(dispatch: Dispatch, keep_tables: bool) -> Trace:
    """With tables to read or write, every workgroup is walked. Without, a sample stands for the rest."""
    resources, operations = dispatch.record.resources, operations_of(dispatch.kernel)
    count, waves, resident = (
        resources.workgroups,
        resources.waves_per_workgroup,
        max(1, min(occupancy_limits(resources).values())),
    )
    tables = [tensor for tensor in dispatch.tensors.values() if is_table(tensor)]
    saved = [(table, table.clone()) for table in tables if keep_tables]
    together = None if tables else np.arange(0, min(count, COMPUTE_UNITS * resident), DIES)
    spread = np.linspace(0, count - 1, _SPREAD_SAMPLE).astype(int)
    walked = np.arange(count) if together is None else np.union1d(together, spread)

    footprints, lds_cycles = Footprints(dispatch.memory, waves, resident), dict[int, int]()
    ways: dict[tuple[int, ...], _Way] = {}
    kinds: list[tuple[int, ...]] = []
    for workgroups in np.array_split(walked, -(-len(walked) * waves // _BATCH_WAVES)):
        legs = Walk(dispatch, workgroups, footprints, lds_cycles).run()
        kinds += _sort_into_ways(operations, legs, len(workgroups), waves, ways)
    for table, before in saved:
        if not table.equal(before):
            table.copy_(before)

    numbers = {kind: number for number, kind in enumerate(ways)}
    nearest = np.searchsorted((walked[1:] + walked[:-1]) / 2, np.arange(count))
    path_of = np.array([numbers[kind] for kind in kinds], np.int32)[nearest]
    executions: Counter[int] = Counter()
    for way, takers in zip(ways.values(), np.bincount(path_of), strict=True):
        for position, visits in Counter(way.positions).items():
            if operations[position].unit is Unit.VECTOR_MEMORY:
                executions[position] += round(visits * takers * way.accessing_waves)
    transfers = footprints.transfers(operations, executions, together)
    paths = [
        gather_stretches(operations, way.positions, lds_cycles, _for_waves(transfers, way.accessing_waves))
        for way in ways.values()
    ]
    return Trace(dispatch.kernel.name, paths, path_of, waves, resident)


def _sort_into_ways(
    operations: list[Operation],
    legs: list[Leg],
    workgroups: int,
    waves: int,
    ways: dict[tuple[int, ...], _Way],
) -> Iterator[tuple[int, ...]]:
    """Each workgroup's kind: its longest wave's MFMAs, LDS and memory accesses. New kinds join `ways`."""
    counted = [
        [each.unit is unit for unit in (Unit.MFMA, Unit.LDS, Unit.VECTOR_MEMORY)] for each in operations
    ]
    before = np.cumsum([[False] * 3, *counted], 0)
    totals = np.zeros((workgroups * waves, 3), int)
    for ids, start, stop in legs:
        totals[ids] += before[stop] - before[start]
    for first in range(0, len(totals), waves):
        own = totals[first : first + waves]
        longest = int(own.sum(1).argmax())
        kind = tuple(own[longest].tolist())
        if kind not in ways:
            positions = [at for ids, *ends in legs if first + longest in ids for at in range(*ends)]
            ways[kind] = _Way(positions, float(own[:, 2].sum() / max(kind[2], 1)))
        yield kind


def _for_waves(transfers: dict[int, Transfer], waves: float) -> dict[int, Transfer]:
    return {position: Transfer(*(waves * part for part in each)) for position, each in transfers.items()}
