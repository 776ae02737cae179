"""The back ends, and which of them serve an architecture."""

from fp4gemm.backends.gfx950.routes import GFX950
from fp4gemm.backends.plain_torch.routes import PLAIN_TORCH
from fp4gemm.backends.portable.routes import PORTABLE
from fp4gemm.backends.route import Backend
from fp4gemm.backends.sm90.routes import SM90
from fp4gemm.format.layouts import register_layout
from fp4gemm.target import Target

NATIVE_BACKENDS = {"gfx950": GFX950, "sm_90": SM90}

for _arch, _backend in NATIVE_BACKENDS.items():
    register_layout(_arch, _backend.layout)


def backends_for(arch: str) -> tuple[Backend, ...]:
    """Fastest first. The architecture's table rows name routes of the first."""
    if arch == "cpu":
        return (PLAIN_TORCH,)
    native = (NATIVE_BACKENDS[arch],) if arch in NATIVE_BACKENDS else ()
    return (*native, PORTABLE, PLAIN_TORCH)


def named_target(arch: str) -> Target:
    """The usual chip of an architecture, for asking about a GPU that is not in this machine."""
    return Target(arch, backends_for(arch)[0].compute_units)
