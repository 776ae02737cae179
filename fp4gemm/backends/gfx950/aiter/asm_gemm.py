"""`hip_asm`: the HIP quantiser, then one of the tiles of aiter's ASM GEMM."""

from typing import NamedTuple

from fp4gemm.backends.gfx950.aiter.limits import AITER_PACKAGE, AITER_SUPPORTS, HIP_COMPILER, aiter_size_fault
from fp4gemm.backends.gfx950.builders import build_hip_asm
from fp4gemm.backends.route import Config, Route
from fp4gemm.format.layouts import ceil_div
from fp4gemm.format.rotation import ROTATIONS
from fp4gemm.format.rounding import Rounding
from fp4gemm.problem import LinearProblem
from fp4gemm.target import Target

# For each height of tile, the widest one. Widths go in steps of 128.
_ASM_WIDEST = {32: 1024, 64: 1024, 96: 640, 128: 512, 160: 384, 192: 256, 224: 256, 256: 256}
ASM_TILES = {f"{m}x{n}": (m, n) for m, widest in _ASM_WIDEST.items() for n in range(128, widest + 1, 128)}
# These do not bound their stores by N: the spare columns of a partial tile would overwrite the next row.
ASM_WHOLE_TILES = ("128x512", "192x256", "224x256", "256x256")


class AsmCosts(NamedTuple):
    x_row: float  # beside a weight row: x passes through LDS
    tile_224x256: float  # aiter's kernel for it is slow for its size


ASM_COSTS = AsmCosts(x_row=1.25, tile_224x256=1.1)  # fitted by scripts.asm_tile_rule


def _hip_asm_limits(problem: LinearProblem, target: Target) -> str | None:
    m, n, k = problem.m, problem.n, problem.k
    return aiter_size_fault(problem, 32, max(m * k // 2, n * k // 2, 2 * m * n))


def _hip_asm_rejects(config: Config, problem: LinearProblem, target: Target) -> str | None:
    tile = config["tile"]
    if tile in ASM_WHOLE_TILES and problem.n % (width := ASM_TILES[tile][1]):
        return f"N is {problem.n}; tile {tile} needs a multiple of {width}"
    # It steps its buffer bounds twice before it looks at K. With few rows they wrap, and it reads far out.
    if tile == "256x256" and problem.k < 512:
        return f"K is {problem.k}; tile 256x256 needs at least 512"
    return None


def ranked_asm_tiles(problem: LinearProblem, target: Target, costs: AsmCosts = ASM_COSTS) -> list[Config]:
    """Best first, by the rows of x and w that the busiest compute unit loads. See docs/aiter.md."""

    def rows_loaded(config: Config) -> float:
        height, width = ASM_TILES[config["tile"]]
        groups = ceil_div(problem.m, height) * ceil_div(problem.n, width)
        cost = (costs.x_row * height + width) * (costs.tile_224x256 if config["tile"] == "224x256" else 1)
        return ceil_div(groups, target.compute_units) * cost

    configs: list[Config] = [{"tile": tile} for tile in ASM_TILES]
    return sorted((c for c in configs if not _hip_asm_rejects(c, problem, target)), key=rows_loaded)


HIP_ASM = Route(
    op="linear",
    name="hip_asm",
    build=build_hip_asm,
    # No bias: the kernels for shuffled weights never read it.
    supports={**AITER_SUPPORTS, "rounding": (Rounding,), "rotation": ROTATIONS},
    needs=(AITER_PACKAGE, HIP_COMPILER),
    limits=_hip_asm_limits,
    options={"tile": tuple(ASM_TILES)},
    complete=lambda given, problem, target: given or ranked_asm_tiles(problem, target)[0],
    rejects=_hip_asm_rejects,
    candidates=lambda problem, target: ranked_asm_tiles(problem, target)[:8],
)
