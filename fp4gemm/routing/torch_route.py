"""The `torch` route, which takes every problem on every device."""

from fp4gemm.routing.route import Route, RouteSet

TORCH_ROUTES = RouteSet(
    (Route("linear", "torch", "torch"), Route("moe", "torch", "torch")), lambda problem, target: ("torch",)
)
