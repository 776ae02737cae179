"""The memory operations that waves have issued and not yet waited for.

A load takes effect at once here, but its destination is out of bounds until an `s_waitcnt` covers it.
"""

from itertools import zip_longest
from typing import Literal, NamedTuple

import numpy as np

from fp4gemm.sim.decode import Line
from fp4gemm.sim.errors import MissingWait

Queue = Literal["vector", "lds", "scalar"]

# A wave stalls rather than let a counter overflow.
_DEPTH: dict[Queue, int] = {"vector": 63, "lds": 15}


class Operation(NamedTuple):
    lines: tuple[Line, ...] = ()
    registers: int = 0
    transfers: tuple[np.ndarray, ...] = ()  # the in-flight flags of loads into LDS


class Outstanding:
    def __init__(self) -> None:
        self._queues: dict[Queue, list[Operation]] = {"vector": [], "lds": [], "scalar": []}  # newest first
        self.registers = 0

    def issue(self, queue: Queue, operation: Operation, waves: np.ndarray) -> None:
        if operation.registers & self.registers:
            # Within the vector or the LDS queue results arrive in order, so the later load wins.
            self.check(operation.registers, ignoring=queue if queue in _DEPTH else None)
        self._queues[queue].insert(0, operation)
        self.registers |= operation.registers
        if queue in _DEPTH:
            self.wait(queue, _DEPTH[queue], waves)

    def wait(self, queue: Queue, allowed: int, waves: np.ndarray) -> None:
        """Retire all but the `allowed` newest operations."""
        operations = self._queues[queue]
        if len(operations) <= allowed:
            return
        if retired := [flags for operation in operations[allowed:] for flags in operation.transfers]:
            # Where paths of different lengths have met, one load stands at two places, and the newer counts.
            newer = {id(flags) for operation in operations[:allowed] for flags in operation.transfers}
            for in_flight in retired:
                if id(in_flight) not in newer:
                    in_flight[waves] = False
        del operations[allowed:]
        self.registers = 0
        for operations in self._queues.values():
            for operation in operations:
                self.registers |= operation.registers

    def wait_for_all(self, waves: np.ndarray) -> None:
        for queue in self._queues:
            self.wait(queue, 0, waves)

    def check(self, registers: int, ignoring: Queue | None = None) -> None:
        for queue, operations in self._queues.items():
            for operation in operations:
                if queue != ignoring and operation.registers & registers:
                    loads = " or ".join(map(str, operation.lines))
                    raise MissingWait(f"no s_waitcnt has covered {loads}, which fills a register used here")

    def joined(self, other: "Outstanding") -> "Outstanding":
        """What may be outstanding where two paths meet. The compiler places its waits by the same rule."""
        both = Outstanding()
        both.registers = self.registers | other.registers
        for queue, operations in self._queues.items():
            pairs = zip_longest(operations, other._queues[queue], fillvalue=Operation())
            both._queues[queue] = [_either(*pair) for pair in pairs]
        return both

    def copy(self) -> "Outstanding":
        return self.joined(self)


def _either(first: Operation, second: Operation) -> Operation:
    if first is second:
        return first
    transfers = {id(flags): flags for flags in first.transfers + second.transfers}
    lines = dict.fromkeys(first.lines + second.lines)
    return Operation(tuple(lines), first.registers | second.registers, tuple(transfers.values()))
