"""Global memory: each tensor argument, in place, in an address range of its own."""

import ctypes
from collections.abc import Callable, Iterator

import numpy as np
import torch

from fp4gemm.sim.errors import OutOfBounds
from fp4gemm.sim.loops import call_loop, dense
from fp4gemm.sim.report import Traffic, extent

Combine = Callable[[np.ndarray, np.ndarray], np.ndarray]

# Regions lie 1 TiB apart, so a stray access never lands in a neighbour and the top bits name the region.
_REGION_BITS = 40
# Each starts just under a multiple of 4 GiB, so that address arithmetic which drops a carry goes wrong.
_REGION_START = (1 << (_REGION_BITS - 1)) - 512
_CACHE_LINE = 128


class Bytes:
    """A flat array of bytes, moved in items of any width at any offset. Offsets are checked by the caller."""

    def __init__(self, data: np.ndarray) -> None:
        self.data = data

    def read(self, offsets: np.ndarray, width: int) -> np.ndarray:
        """[n] offsets -> [n, width] bytes."""
        items = self._gather(offsets, width, 0, None)
        assert items is not None
        return items

    def _gather(
        self, addresses: np.ndarray, width: int, base: int, lines: np.ndarray | None
    ) -> np.ndarray | None:
        items = np.empty((addresses.size, width), np.uint8)
        memory = self.data, base, self.data.size, lines
        return items if call_loop("gather", items, dense(addresses), len(items), width, *memory) else None

    def write(self, offsets: np.ndarray, items: np.ndarray) -> None:
        call_loop("scatter", self.data, dense(offsets), *items.shape, dense(items, np.uint8))

    def update(self, offsets: np.ndarray, operands: np.ndarray, width: int, combine: Combine) -> np.ndarray:
        """Atomics: lanes that share an offset take turns, in order. Returns what each lane found."""
        order = np.argsort(offsets, kind="stable")
        in_order = offsets[order]
        turn = np.arange(offsets.size) - np.searchsorted(in_order, in_order)
        found = np.empty((offsets.size, width), np.uint8)
        for lanes in np.split(order[np.argsort(turn, kind="stable")], np.cumsum(np.bincount(turn))[:-1]):
            found[lanes] = old = self.read(offsets[lanes], width)
            self.write(offsets[lanes], combine(old, operands[lanes]))
        return found


class Region(Bytes):
    def __init__(self, name: str, base: int, data: np.ndarray, traffic: Traffic | None) -> None:
        super().__init__(data)
        self.name = name
        self.base = base
        self.traffic = traffic
        self._lines_read = np.zeros(-(-data.size // _CACHE_LINE), bool)

    def distinct_bytes_read(self) -> int:
        """In whole cache lines, counted from the region's first byte."""
        overhang = -self.data.size % _CACHE_LINE * bool(self._lines_read[-1:].any())
        return int(np.count_nonzero(self._lines_read)) * _CACHE_LINE - overhang

    def load(self, addresses: np.ndarray, width: int) -> np.ndarray | None:
        """Read and count an access. None if any of it lies outside the region."""
        items = self._gather(addresses, width, self.base, self._lines_read)
        if items is not None and self.traffic is not None:
            self.traffic.read_by_width[width] += items.size
        return items

    def offsets(self, addresses: np.ndarray, width: int, writing: bool) -> np.ndarray:
        """Check an access, and count a write."""
        offsets = addresses - self.base
        lowest, highest = int(offsets.min()), int(offsets.max())
        if lowest < 0 or highest + width > self.data.size:
            raise OutOfBounds(
                f"{'write' if writing else 'read'} of {width} bytes at offset "
                f"{lowest if lowest < 0 else highest} of {self.name}, which spans {self.data.size} bytes"
            )
        if writing:
            if self.traffic is None:
                raise OutOfBounds(f"write to {self.name}, which is read-only")
            self.traffic.written += width * offsets.size
        return offsets


class GlobalMemory:
    def __init__(self) -> None:
        self.regions: dict[int, Region] = {}

    def map_tensor(self, name: str, tensor: torch.Tensor) -> int:
        """Give a tensor, which the caller keeps alive, a device address with the alignment that it has."""
        if tensor.device.type != "cpu":
            raise ValueError(f"the simulator executes on CPU tensors, but {name} is on {tensor.device}")
        span = extent(tensor)
        data = np.ctypeslib.as_array((ctypes.c_uint8 * len(span)).from_address(span.start))
        return self._map(name, data, span.start % 64, Traffic(tensor))

    def map_constant(self, name: str, data: bytes) -> int:
        return self._map(name, np.frombuffer(data, np.uint8), 0, None)

    def _map(self, name: str, data: np.ndarray, misalignment: int, traffic: Traffic | None) -> int:
        number = len(self.regions) + 1
        base = (number << _REGION_BITS) + _REGION_START + misalignment
        self.regions[number] = Region(name, base, data, traffic)
        return base

    def read(self, addresses: np.ndarray, width: int) -> np.ndarray:
        """[n] addresses -> [n, width] bytes."""
        first = self.region_at(int(addresses[0])) if addresses.size else None
        if first and (items := first.load(addresses, width)) is not None:
            return items
        items = np.empty((addresses.size, width), np.uint8)
        for region, lanes in self._by_region(addresses):
            region.offsets(addresses[lanes], width, writing=False)
            items[lanes] = region.load(addresses[lanes], width)
        return items

    def write(self, addresses: np.ndarray, items: np.ndarray) -> None:
        for region, lanes in self._by_region(addresses):
            region.write(region.offsets(addresses[lanes], items.shape[1], writing=True), items[lanes])

    def update(self, addresses: np.ndarray, operands: np.ndarray, width: int, combine: Combine) -> np.ndarray:
        found = np.empty((addresses.size, width), np.uint8)
        for region, lanes in self._by_region(addresses):
            offsets = region.offsets(addresses[lanes], width, writing=True)
            found[lanes] = region.update(offsets, operands[lanes], width, combine)
        return found

    def region_at(self, address: int) -> Region | None:
        return self.regions.get(address >> _REGION_BITS)

    def _by_region(self, addresses: np.ndarray) -> Iterator[tuple[Region, slice | np.ndarray]]:
        if addresses.size == 0:
            return
        numbers = addresses >> _REGION_BITS
        only_one = numbers.min() == numbers.max()
        for number in numbers[:1] if only_one else np.unique(numbers):
            if number not in self.regions:
                raise OutOfBounds(f"address {addresses[numbers == number][0]:#x} is in no tensor argument")
            yield self.regions[number], slice(None) if only_one else numbers == number
