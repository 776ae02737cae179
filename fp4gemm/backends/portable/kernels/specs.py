"""What a kernel is compiled for. Each record is one `tl.constexpr` argument, and none of them holds M."""

from typing import Any, NamedTuple

from fp4gemm.backends.portable.chips import uses_wgmma
from fp4gemm.backends.route import Config
from fp4gemm.format.layouts import LAYOUTS, Addressing
from fp4gemm.problem import Problem
from fp4gemm.target import Target


class GemmSpec(NamedTuple):
    k: int
    block_m: int
    block_n: int
    block_k: int
    warps_k: int
    addressing: Addressing
    wgmma: bool


def gemm_spec(problem: Problem, k: int, target: Target, tile: Config) -> GemmSpec:
    sizes = tile["block_m"], tile["block_n"], tile["block_k"], tile.get("warps_k", 1)
    return GemmSpec(k, *sizes, LAYOUTS[problem.layout].addressing(k), uses_wgmma(target, tile))


def compiler_options(tile: Config) -> dict[str, Any]:
    return {"num_warps": tile["num_warps"], "num_stages": tile["num_stages"]}
