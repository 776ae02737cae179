"""The options that `batch_invariant` fixes on gfx950. Every tile has the same MFMA, and K is whole."""

from fp4gemm.backends.route import Config
from fp4gemm.problem import MoeProblem, Problem, precision_of
from fp4gemm.target import Target


def loop_sum_order(problem: Problem, target: Target) -> Config:
    """The ring and Triton's own loop may hand k to the MFMA in different orders, so a layer keeps to one."""
    if problem.layout == "aiter":
        return {"lds_stages": 2, "block_k": 256}
    return {"lds_stages": 0, "block_k": 256 if precision_of(problem).quantizes else 128}


def moe_sum_order(problem: MoeProblem, target: Target) -> Config:
    """Each tile's results share one scale until they are added, so its width is fixed too."""
    loop = loop_sum_order(problem, target)
    down = {f"down_{option}": value for option, value in {**loop, "block_n": 128}.items()}
    return {**loop, **down, "fused_sort": False, "combine_tokens": 0, "fp32_partials": False}
