"""The sm_90 routes."""

from fp4gemm.routing.route import RouteSet

HOPPER_ROUTES = RouteSet((), lambda problem, target: ())
