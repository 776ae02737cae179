"""The routes that call aiter."""

from fp4gemm.routing.route import Route

AITER_ROUTES: tuple[Route, ...] = ()
