"""A wave's instructions, gathered into stretches, with each wait tied to the access that it waits for."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fp4gemm.sim.clock.operations import ISSUE_CYCLES, Operation, Unit
from fp4gemm.sim.clock.records import LdsWait, Stretch, Transfer

_MOST_TRANSFERS = 63  # in flight for one wave
_LEAST_LDS_CYCLES = 2


@dataclass
class _Draft:
    vmcnt: int | None = None
    awaited_lds: LdsWait | None = None
    awaits_scalars: bool = False
    barrier: bool = False
    new_code_bytes: int = 0
    issue_cycles: float = 0
    valu_cycles: float = 0
    mfma_cycles: float = 0
    lds_cycles: float = 0
    loads_scalars: bool = False
    transfer: Transfer | None = None
    positions: list[int] = field(default_factory=list)
    waits_at: list[int] = field(default_factory=lambda: [0, 0, 0])


class _Gatherer:
    def __init__(self) -> None:
        self.stretches: list[Stretch] = []
        self.draft = _Draft()
        self.has_work = False
        self.mfma_free_at = 0.0  # in the draft's issue cycles
        self.transfers = self.transfers_awaited = self.lds_awaited = 0
        self.lds_issued: list[
            tuple[int, float, float, int]
        ] = []  # stretch; issue and LDS cycles so far; position
        self.scalars_pending = False

    def close(self) -> None:
        if self.has_work:
            fields: dict[str, Any] = {
                name: tuple(getattr(self.draft, name)) for name in ("positions", "waits_at")
            }
            self.stretches.append(Stretch(**vars(self.draft) | fields))
            self.draft, self.has_work, self.mfma_free_at = _Draft(), False, 0.0

    def wait(self, position: int, vmcnt: int | None = None, lgkmcnt: int | None = None, **_: int) -> None:
        if vmcnt is not None and self.transfers - vmcnt > self.transfers_awaited:
            self.close()
            self.transfers_awaited = self.transfers - vmcnt
            self.draft.vmcnt, self.draft.waits_at[0] = vmcnt, position
        if lgkmcnt is not None and len(self.lds_issued) - lgkmcnt > self.lds_awaited:
            self.close()
            self.lds_awaited = len(self.lds_issued) - lgkmcnt
            index, issue_cycles, lds_cycles, awaited = self.lds_issued[self.lds_awaited - 1]
            whole = self.stretches[index]
            after = whole.issue_cycles - issue_cycles, whole.lds_cycles - lds_cycles
            self.draft.awaited_lds = LdsWait(len(self.stretches) - index, *after, awaited)
            self.draft.waits_at[1] = position
        if lgkmcnt == 0 and self.scalars_pending:
            self.close()
            self.draft.awaits_scalars, self.scalars_pending = True, False
            self.draft.waits_at[2] = position

    def add(self, position: int, operation: Operation, lds_cycles: int, transfer: Transfer | None) -> None:
        unit = operation.unit
        if unit is Unit.WAIT:
            self.wait(position, **operation.counts)
        elif unit is Unit.BARRIER:
            self.close()
            self.draft.barrier = True
        elif unit is Unit.VECTOR_MEMORY:
            self.wait(position, vmcnt=_MOST_TRANSFERS)
        draft = self.draft
        draft.positions.append(position)
        self.has_work |= unit is not Unit.WAIT
        if unit is Unit.MFMA:  # other instructions issue while the matrix core works
            start = max(draft.issue_cycles, self.mfma_free_at)
            self.mfma_free_at, draft.issue_cycles = start + operation.cycles, start + ISSUE_CYCLES
            draft.mfma_cycles += operation.cycles
            draft.valu_cycles += ISSUE_CYCLES
            return
        draft.issue_cycles += operation.cycles
        if unit is Unit.VALU:
            draft.valu_cycles += operation.cycles
        elif unit is Unit.LDS:
            draft.lds_cycles += max(lds_cycles * (1 if operation.writes else 2), _LEAST_LDS_CYCLES)
            self.lds_issued.append((len(self.stretches), draft.issue_cycles, draft.lds_cycles, position))
        elif unit is Unit.SCALAR_MEMORY:
            draft.loads_scalars = self.scalars_pending = True
            self.close()
        elif unit is Unit.VECTOR_MEMORY:
            draft.transfer = transfer
            self.transfers += 1
            self.close()


def gather_stretches(
    operations: list[Operation],
    path: Iterable[int],
    lds_cycles: Mapping[int, int],
    transfers: Mapping[int, Transfer],
) -> list[Stretch]:
    gatherer, fetched = _Gatherer(), set()
    for position in path:
        operation = operations[position]
        if position not in fetched:
            fetched.add(position)
            gatherer.draft.new_code_bytes += 4 * len(operation.line.words)
        gatherer.add(position, operation, lds_cycles.get(position, 0), transfers.get(position))
    gatherer.close()
    distinct: dict[Stretch, Stretch] = {}  # a loop repeats a few, so this saves most of the memory
    return [distinct.setdefault(stretch, stretch) for stretch in gatherer.stretches]
