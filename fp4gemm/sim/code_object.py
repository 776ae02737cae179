"""Reading kernels out of an AMD code object: their instructions, arguments and launch requirements."""

import functools
import re
import struct
from dataclasses import dataclass, field
from typing import Any

import yaml

from fp4gemm.sim.decode import Line, parse_listing
from fp4gemm.sim.toolchain import find_tool, run_tool, saved

_SYMBOL = re.compile(r"^\s*\d+: ([0-9a-f]{16})\s+\d+ (FUNC|OBJECT) .* (\S+)$", re.MULTILINE)
_LOAD_SEGMENT = re.compile(r"^\s*LOAD\s+(0x\w+) (0x\w+) 0x\w+ (0x\w+)", re.MULTILINE)
_METADATA = re.compile(r"^amdhsa\.kernels:.*?^\.\.\.$", re.MULTILINE | re.DOTALL)

# What the hardware can put in a wave's first scalar registers, in order, with each item's size in registers.
_USER_REGISTERS = {"private_segment": 4, "dispatch": 2, "queue": 2, "arguments": 2, "dispatch_id": 2}


@dataclass(frozen=True)
class Descriptor:
    """The fields of the 64-byte kernel descriptor that decide how a wave starts."""

    entry: int
    lds_bytes: int
    scratch_bytes: int
    user_registers: dict[str, int]  # item -> its first register
    workgroup_id_registers: dict[int, int]  # axis -> register
    workitem_axes: int
    mode: int  # the MODE register: how floats round and flush

    @classmethod
    def read(cls, image: bytes, address: int) -> "Descriptor":
        lds, scratch, entry_offset, rsrc1, rsrc2, properties = struct.unpack_from(
            "<II8xq24xIIH", image, address
        )
        user_registers, register = {}, 0
        for bit, (item, size) in enumerate(_USER_REGISTERS.items()):
            if properties >> bit & 1:
                user_registers[item] = register
                register += size
        # Preloaded arguments fill the other user registers. The code at `entry` loads those itself.
        user_count = rsrc2 >> 1 & 31
        axes = [axis for axis in range(3) if rsrc2 >> (7 + axis) & 1]
        ids = {axis: user_count + position for position, axis in enumerate(axes)}
        mode = rsrc1 >> 12 & 0xFF | (rsrc1 >> 21 & 1) << 8 | (rsrc1 >> 23 & 1) << 9
        return cls(address + entry_offset, lds, scratch, user_registers, ids, (rsrc2 >> 11 & 3) + 1, mode)


@dataclass(eq=False)
class Kernel:
    name: str
    lines: list[Line] = field(repr=False)
    descriptor: Descriptor
    metadata: dict[str, Any] = field(repr=False)
    image: bytes = field(repr=False)  # the code object as loaded, where kernels find their constant tables
    code_object: bytes = field(repr=False)
    hip_source: str = field(default="", repr=False)

    @functools.cached_property
    def position_of(self) -> dict[int, int]:
        """Address -> index in `lines`."""
        return {line.address: position for position, line in enumerate(self.lines)}

    @property
    def parameters(self) -> list[dict[str, Any]]:
        """The metadata of the arguments that the caller passes."""
        return [arg for arg in self.metadata.get(".args", []) if not arg[".value_kind"].startswith("hidden")]


@functools.cache
def load_kernels(code_object: bytes) -> dict[str, Kernel]:
    """Every kernel of a code object, by symbol. An object is disassembled once in a process."""
    with saved(code_object) as path:
        listing = run_tool(find_tool("llvm-objdump"), "-d", "-z", "--mcpu=gfx950", path)
        headers = run_tool(find_tool("llvm-readelf"), "--segments", "--dyn-syms", "--notes", path)

    image = _load_image(code_object, headers)
    addresses = {name: int(address, 16) for address, _, name in _SYMBOL.findall(headers)}
    lines = parse_listing(listing)
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    described = [k for note in _METADATA.findall(headers) for k in yaml.load(note, loader)["amdhsa.kernels"]]
    descriptors = [Descriptor.read(image, addresses[metadata[".symbol"]]) for metadata in described]

    kernels = {}
    for metadata, descriptor in zip(described, descriptors, strict=True):
        name = metadata[".symbol"].removesuffix(".kd")
        end = min(
            (other.entry for other in descriptors if other.entry > descriptor.entry), default=len(image)
        )
        own = [line for line in lines if descriptor.entry <= line.address < end]
        while own[-1].mnemonic == "s_nop":  # padding
            own.pop()
        kernels[name] = Kernel(name, own, descriptor, metadata, image, code_object)
    return kernels


def _load_image(code_object: bytes, headers: str) -> bytes:
    image = bytearray()
    for segment in _LOAD_SEGMENT.findall(headers):
        offset, address, size = (int(number, 16) for number in segment)
        image += bytes(address - len(image)) + code_object[offset : offset + size]
    return bytes(image)
