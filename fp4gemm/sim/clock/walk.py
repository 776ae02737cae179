"""Walking workgroups through a kernel without its bulk data.

Branches and addresses come from arguments and from tables: small integer tensors, such as a routing. So only
tables are read and written. Whatever is loaded from another tensor, or multiplied by a matrix core, is
unknown, and an instruction that needs an unknown register is passed over. That leaves little of a GEMM.
"""

import re

import numpy as np
import torch

from fp4gemm.sim.clock.caches import Footprints
from fp4gemm.sim.clock.operations import Operation, Unit, operations_of
from fp4gemm.sim.decode import M0, Instruction
from fp4gemm.sim.dispatch import Dispatch
from fp4gemm.sim.errors import SimulationError
from fp4gemm.sim.scheduler import Outcome, schedule
from fp4gemm.sim.waves import LANE, Waves, select

_TABLE_TYPES = (torch.int16, torch.int32, torch.int64, torch.uint16, torch.uint32, torch.uint64)
_TABLE_BYTES = 4 << 20
_ONE = 0x3F800000  # what a comparison takes an unknown value to be
_LDS_BANKS = 64
_MOST_INSTRUCTIONS = 1 << 25  # for one batch

Leg = tuple[np.ndarray, int, int]  # waves, and the positions that they ran from and to


def is_table(tensor: torch.Tensor) -> bool:
    return tensor.dtype in _TABLE_TYPES and 0 < tensor.nbytes <= _TABLE_BYTES


class Walk:
    """One batch of workgroups."""

    def __init__(
        self, dispatch: Dispatch, workgroups: np.ndarray, footprints: Footprints, lds_cycles: dict[int, int]
    ) -> None:
        self.kernel, self.operations = dispatch.kernel, operations_of(dispatch.kernel)
        self.workgroups, self.footprints, self.lds_cycles = workgroups, footprints, lds_cycles
        self.waves_each = dispatch.record.resources.waves_per_workgroup
        self.bulk = {address for address, tensor in dispatch.tensors.items() if not is_table(tensor)}
        self.batch = dispatch.start(workgroups)
        self.legs: list[Leg] = []
        self.walked = 0
        self.known_lds = np.zeros((len(workgroups), self.batch.lds.size // 4 + 1), bool)  # by dword
        self.moves_known: dict[int, bool] = {}  # for each memory instruction, as found at its first visit

    def run(self) -> list[Leg]:
        self.footprints.start_batch(self.workgroups)
        with np.errstate(all="ignore"):
            schedule(self.kernel, self.batch, self._walk, self.batch.lds.forget_accesses)
        return self.legs

    def _walk(self, waves: Waves, start: int, stop: int) -> tuple[int, Outcome]:
        position, outcome = start, None
        try:
            while outcome is None and position != stop:
                operation = self.operations[position]
                if self._can_compute(waves, position, operation):
                    outcome = operation.step(waves)
                    waves.unknown &= ~operation.writes
                    if operation.unit is not Unit.SALU and operation.unit is not Unit.VALU:
                        waves.outstanding.wait_for_all(waves.ids)
                else:
                    waves.unknown |= operation.writes
                position += 1
        except SimulationError as error:
            raise type(error)(f"kernel {self.kernel.name}, {operation.line}: {error}") from None
        self.legs.append((waves.ids, start, position))
        self.walked += position - start
        if self.walked > _MOST_INSTRUCTIONS:
            raise SimulationError(
                f"kernel {self.kernel.name} is still running after {_MOST_INSTRUCTIONS} instructions; the "
                "clock cannot follow a loop that waits for another workgroup, or for floating-point data"
            )
        return position, outcome

    def _can_compute(self, waves: Waves, position: int, operation: Operation) -> bool:
        unit = operation.unit
        if unit is Unit.MFMA or unit is Unit.WAIT:
            return False
        if unit is Unit.VECTOR_MEMORY:
            return self._visit_memory(waves, position, operation)
        if operation.addresses_lds:
            return self._visit_lds(waves, position, operation)
        if not operation.reads & waves.unknown:
            return True
        if operation.writes:
            return False
        # Scalar registers steer the wave, so they are always given a value.
        for operand in operation.operands:
            if operand.kind == "vector" and operand.register_set & waves.unknown:
                waves.set_vector(operand.first, np.full(1, _ONE, np.uint32))
        return True

    def _visit_memory(self, waves: Waves, position: int, operation: Operation) -> bool:
        name = operation.line.mnemonic
        if name.startswith("scratch") or not operation.operands:  # spilled addresses, or cache control
            return True
        if operation.reads & waves.unknown:
            return False
        tensor = self.footprints.visit(waves, position, operation)
        if position not in self.moves_known and tensor is not None:
            self.moves_known[position] = tensor not in self.bulk
            if operation.loads_to_lds:
                width = operation.access[1]
                self._mark_lds(
                    waves, (waves.scalars(M0) & 0x3FFFF) + width * LANE, width, tensor not in self.bulk
                )
        return self.moves_known.get(position, True)  # so far every lane has been masked

    def _visit_lds(self, waves: Waves, position: int, operation: Operation) -> bool:
        address, *data = operation.operands[bool(operation.writes) :]
        if address.register_set & waves.unknown:
            return False
        stores_known = any(each.register_set & ~waves.unknown for each in data)
        if position not in self.moves_known and (waves.active is None or waves.active.any()):
            addresses, width = _lds_addresses(operation, waves.vector(address.first))
            active = np.ones(addresses.shape[1:], bool) if waves.active is None else waves.active
            busiest = active.sum(1).argmax()
            dwords = _dwords(addresses[:, busiest, active[busiest]], width)
            self.lds_cycles.setdefault(position, int(np.bincount(dwords % _LDS_BANKS).max()))
            owner = waves.ids[busiest] // self.waves_each
            self.moves_known[position] = bool(self.known_lds[owner].take(dwords, mode="clip").any())
            if data:
                for each in addresses:
                    self._mark_lds(waves, each, width, stores_known)
        return stores_known if data else self.moves_known.get(position, False)

    def _mark_lds(self, waves: Waves, addresses: np.ndarray, width: int, known: bool) -> None:
        """To err towards known only costs time. So a whole span is marked, and only the sure cleared."""
        owners = waves.ids // self.waves_each
        if known:
            used = select(addresses, waves.active)
            self.known_lds[np.unique(owners), used.min() // 4 : (used.max() + width + 3) // 4] = True
        elif self.known_lds[owners[0]].any():
            first = owners == owners[0]
            used = select(addresses[first], None if waves.active is None else waves.active[first])
            dwords = np.minimum(_dwords(used, width), self.known_lds.shape[1] - 1)
            self.known_lds[np.ix_(np.unique(owners), dwords)] = False


def _lds_addresses(operation: Operation, base: np.ndarray) -> tuple[np.ndarray, int]:
    """[places, waves, 64] addresses, and the bytes at each."""
    name, instruction = operation.line.mnemonic, Instruction(operation.line)
    width = int(re.findall(r"_[biuf](\d+)", name)[0]) // 8
    offsets = [instruction.take("offset")]
    if re.match("ds_(read|write)2", name):
        offsets = [instruction.take(f"offset{at}") * width * (64 if "st64" in name else 1) for at in (0, 1)]
    return np.stack([base + offset for offset in offsets]).astype(np.int64), width


def _dwords(addresses: np.ndarray, width: int) -> np.ndarray:
    return np.unique(addresses.reshape(-1, 1) // 4 + np.arange(-(-width // 4)))
