"""Every architecture's routes."""

from fp4gemm.routing.gfx950 import GFX950_ROUTES, PORTABLE_ROUTES
from fp4gemm.routing.hopper import HOPPER_ROUTES
from fp4gemm.routing.route import RouteSet
from fp4gemm.routing.torch_route import TORCH_ROUTES

NATIVE_ROUTES = {"gfx950": GFX950_ROUTES, "sm_90": HOPPER_ROUTES}


def route_sets(arch: str) -> tuple[RouteSet, ...]:
    """The sets that run on an architecture, fastest first. Its table rows name routes of the first."""
    if arch == "cpu":
        return (TORCH_ROUTES,)
    native = (NATIVE_ROUTES[arch],) if arch in NATIVE_ROUTES else ()
    return (*native, PORTABLE_ROUTES, TORCH_ROUTES)
