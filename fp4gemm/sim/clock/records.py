"""A trace: all that the replay needs of a launch. It holds no constant of the fit."""

from typing import NamedTuple

import numpy as np


class Transfer(NamedTuple):
    """One vector memory instruction, summed over a workgroup's waves."""

    address_cycles: float
    l1_fill_bytes: float
    l2_miss_bytes: float
    hbm_bytes: float
    written_bytes: float
    waiting_bytes: float = 0.0  # of those filled, what is waiting in L2 once the first workgroups have run


class LdsWait(NamedTuple):
    """The LDS instruction that is waited for: its stretch, and what follows it there."""

    stretches_back: int
    issue_cycles_after: float
    lds_cycles_after: float
    position: int


class Stretch(NamedTuple):
    """A run of one wave's instructions: first the waits, then arithmetic and LDS, then at most one access."""

    vmcnt: int | None  # how many transfers its wait leaves in flight
    awaited_lds: LdsWait | None
    awaits_scalars: bool
    barrier: bool
    new_code_bytes: int
    issue_cycles: float  # with the SIMD to itself
    valu_cycles: float
    mfma_cycles: float
    lds_cycles: float
    loads_scalars: bool
    transfer: Transfer | None
    positions: tuple[int, ...]  # of its instructions in the code. An access is the last
    waits_at: tuple[int, int, int]  # the positions of its waits for a transfer, for LDS and for scalars


class Trace(NamedTuple):
    name: str
    paths: list[list[Stretch]]  # the distinct ways through the code
    path_of: np.ndarray  # for each workgroup
    waves: int  # in a workgroup
    resident: int  # workgroups that fit a compute unit at once
    warm: bool = False  # the operands start in the Infinity Cache
