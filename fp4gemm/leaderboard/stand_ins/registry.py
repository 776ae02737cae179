"""This board's routes, natively on gfx950 and in their portable form on any other GPU."""

from fp4gemm.backends.gfx950.aiter.asm_gemm import HIP_ASM
from fp4gemm.backends.gfx950.aiter.ck_moe import AITER_CK
from fp4gemm.backends.gfx950.routes import DIRECT, SPLIT_K, TWO_PASS, TWO_STAGE, linear_rule, moe_rule
from fp4gemm.backends.gfx950.tiles import GFX950_COMPUTE_UNITS
from fp4gemm.backends.portable.routes import USUAL_COMPUTE_UNITS, portable_route
from fp4gemm.backends.route import Backend

BOARD_BACKEND = Backend(
    routes=(DIRECT, SPLIT_K, TWO_PASS, HIP_ASM, TWO_STAGE, AITER_CK),
    rules={"linear": linear_rule, "moe": moe_rule},
    compute_units=GFX950_COMPUTE_UNITS,
)
_PORTABLE_BOARD_BACKEND = Backend(
    routes=tuple(portable_route(route) for route in BOARD_BACKEND.routes if not route.needs),
    rules=BOARD_BACKEND.rules,
    compute_units=USUAL_COMPUTE_UNITS,
)


def backends_for(arch: str) -> tuple[Backend, ...]:
    return (BOARD_BACKEND if arch == "gfx950" else _PORTABLE_BOARD_BACKEND,)
