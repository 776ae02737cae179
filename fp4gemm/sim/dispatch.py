"""One launch under way: its arguments, the waves' first registers, and the grid in batches."""

import functools
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from fp4gemm.sim.code_object import Kernel
from fp4gemm.sim.decode import EXEC, FIRST_AGPR, SCALAR_REGISTERS
from fp4gemm.sim.lds import LocalMemory
from fp4gemm.sim.memory import Bytes, GlobalMemory
from fp4gemm.sim.report import Launch
from fp4gemm.sim.scheduler import run_batch
from fp4gemm.sim.waves import LANES, Batch

Size = tuple[int, int, int]

# Enough waves to hide numpy's cost for each call, and few enough for the registers in use to stay in cache.
_BATCH_WAVES = 256
_UNWRITTEN = 0xFFC0DEAD  # a NaN, and an address in no tensor
_ARGUMENT_PADDING = 64  # the compiler widens scalar loads past the last argument


@dataclass(frozen=True)
class Argument:
    name: str
    offset: int
    value: torch.Tensor | bytes


class Dispatch:
    def __init__(self, kernel: Kernel, record: Launch, block: Size, arguments: Sequence[Argument]) -> None:
        self.kernel, self.record, self.block = kernel, record, block
        self.memory = GlobalMemory()
        self.tensors: dict[int, torch.Tensor] = {}  # by device address
        self._register_file = np.empty(0, np.uint32)
        self.image_base = self.memory.map_constant("the code object", kernel.image)
        self.pointers = {
            "arguments": self.memory.map_constant("the argument block", self._argument_block(arguments)),
            "dispatch": self.memory.map_constant("the dispatch packet", self._dispatch_packet()),
        }

    def execute(self) -> None:
        resources = self.record.resources
        step = _BATCH_WAVES // resources.waves_per_workgroup
        executed = [0] * len(self.kernel.lines)
        with np.errstate(all="ignore"):
            for first in range(0, resources.workgroups, step):
                workgroups = np.arange(first, min(first + step, resources.workgroups))
                run_batch(self.kernel, self.start(workgroups), executed)
        for line, count in zip(self.kernel.lines, executed, strict=True):
            if count:
                self.record.instructions[line.mnemonic] += count
        for region in self.memory.regions.values():
            if region.traffic:
                region.traffic.distinct_read = region.distinct_bytes_read()
                self.record.traffic.append(region.traffic)

    def _argument_block(self, arguments: Sequence[Argument]) -> bytes:
        metadata = self.kernel.metadata
        block = bytearray(metadata[".kernarg_segment_size"] + _ARGUMENT_PADDING)
        for argument in arguments:
            value = argument.value
            if isinstance(value, torch.Tensor):
                address = self.memory.map_tensor(f"argument {argument.name}", value)
                self.tensors[address], value = value, struct.pack("<Q", address)
            block[argument.offset : argument.offset + len(value)] = value
        hidden = {"hidden_grid_dims": 3}
        for axis, count, size in zip("xyz", self.record.grid, self.block, strict=True):
            hidden |= {f"hidden_block_count_{axis}": count, f"hidden_group_size_{axis}": size}
        for slot in metadata.get(".args", []):
            if number := hidden.get(slot[".value_kind"]):
                offset, size = slot[".offset"], slot[".size"]
                block[offset : offset + size] = number.to_bytes(size, "little")
        return bytes(block)

    def _dispatch_packet(self) -> bytes:
        threads = (count * size for count, size in zip(self.record.grid, self.block, strict=True))
        return struct.pack("<4x3H2x3I40x", *self.block, *threads)

    def start(self, workgroups: np.ndarray) -> Batch:
        """A batch ends before the next starts, and hands on its registers' pages."""
        descriptor, resources = self.kernel.descriptor, self.record.resources
        per_workgroup = resources.waves_per_workgroup
        count = len(workgroups) * per_workgroup

        scalar = np.full((count, SCALAR_REGISTERS), _UNWRITTEN, np.uint32)
        for item, pointer in self.pointers.items():
            if (register := descriptor.user_registers.get(item)) is not None:
                scalar[:, register : register + 2] = pointer & 0xFFFFFFFF, pointer >> 32
        numbers = np.repeat(workgroups, per_workgroup)
        workgroup_ids = np.unravel_index(numbers, self.record.grid, order="F")
        for axis, register in descriptor.workgroup_id_registers.items():
            scalar[:, register] = workgroup_ids[axis]

        thread = np.tile(np.arange(per_workgroup * LANES), len(workgroups)).reshape(count, LANES)
        threads = math.prod(self.block)
        scalar[:, EXEC : EXEC + 2] = np.packbits(thread < threads, axis=1, bitorder="little").view(np.uint32)
        thread_ids = np.unravel_index(thread % threads, self.block, order="F")

        if self._register_file.size < 2 * FIRST_AGPR * count * LANES:
            self._register_file = np.empty(2 * FIRST_AGPR * count * LANES, np.uint32)
        vector = self._register_file[: 2 * FIRST_AGPR * count * LANES].reshape(-1, count, LANES)
        for used in _vector_registers(self.kernel):
            vector[used] = _UNWRITTEN
        vector[0] = sum(thread_ids[axis] << (10 * axis) for axis in range(descriptor.workitem_axes))

        lds = LocalMemory(resources.lds_bytes, len(workgroups), per_workgroup)
        scratch = Bytes(np.full(count * LANES * resources.scratch_bytes, 0xFF, np.uint8))
        scc = np.zeros(count, bool)
        memories = self.memory, lds, scratch, resources.scratch_bytes
        return Batch(
            vector, scalar, scc, *memories, self.image_base, numbers, np.full(count, descriptor.mode)
        )


@functools.cache
def _vector_registers(kernel: Kernel) -> tuple[slice, slice]:
    """The ordinary and the accumulation registers that a kernel may use. The others' pages stay untouched."""
    total = kernel.metadata[".vgpr_count"]
    return slice(min(total, FIRST_AGPR)), slice(
        FIRST_AGPR, FIRST_AGPR + kernel.metadata.get(".agpr_count", total)
    )
