"""The routes of gfx950, and of GPUs with none of their own, which get the Triton kernels' portable form."""

from fp4gemm.routing.aiter_routes import AITER_LINEAR_ROUTES, AITER_MOE_ROUTES
from fp4gemm.routing.route import RouteSet
from fp4gemm.routing.triton_linear import TRITON_LINEAR_ROUTES, triton_linear_rule
from fp4gemm.routing.triton_moe import TWO_STAGE_ROUTE, triton_moe_rule
from fp4gemm.routing.triton_tiles import portable_route

# A leaderboard submission holds one op, so each op has its own sets.
GFX950_LINEAR_ROUTES = RouteSet(TRITON_LINEAR_ROUTES + AITER_LINEAR_ROUTES, triton_linear_rule)
GFX950_MOE_ROUTES = RouteSet((TWO_STAGE_ROUTE, *AITER_MOE_ROUTES), triton_moe_rule)
PORTABLE_LINEAR_ROUTES = RouteSet(tuple(map(portable_route, TRITON_LINEAR_ROUTES)), triton_linear_rule)
PORTABLE_MOE_ROUTES = RouteSet((portable_route(TWO_STAGE_ROUTE),), triton_moe_rule)


def _both_ops(linear: RouteSet, moe: RouteSet) -> RouteSet:
    rules = {"linear": linear.rule, "moe": moe.rule}
    return RouteSet(linear.routes + moe.routes, lambda problem, target: rules[problem.op](problem, target))


GFX950_ROUTES = _both_ops(GFX950_LINEAR_ROUTES, GFX950_MOE_ROUTES)
PORTABLE_ROUTES = _both_ops(PORTABLE_LINEAR_ROUTES, PORTABLE_MOE_ROUTES)
