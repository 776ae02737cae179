"""The Triton routes, native on gfx950 and portable elsewhere."""

from fp4gemm.routing.aiter_routes import AITER_ROUTES
from fp4gemm.routing.route import RouteSet

GFX950_ROUTES = RouteSet(AITER_ROUTES, lambda problem, target: ())
PORTABLE_ROUTES = RouteSet((), lambda problem, target: ())
