from typing import NamedTuple

from fp4gemm.problem import LinearProblem

Problem = LinearProblem


class Precision(NamedTuple):
    activation_bits: int = 4
    quantizes: bool = True


def precision_of(problem: Problem) -> Precision:
    return Precision()
