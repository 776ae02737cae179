"""How a Triton kernel rounds its activations. The record is one `tl.constexpr` argument."""

from typing import NamedTuple

from fp4gemm.format.rounding import DEFAULT_ROUNDING, SCALE_CARRY
from fp4gemm.problem import Problem, precision_of


class QuantizerSpec(NamedTuple):
    bits: int  # with 16, the values are at most rotated
    scale_carry: int
    ties_away: bool
    rotates: bool
    hardware: bool  # gfx950's conversions instead of arithmetic

    @property
    def changes_values(self) -> bool:
        return self.bits < 16 or self.rotates


def quantizer_spec(problem: Problem, hardware: bool = False) -> QuantizerSpec:
    bits = precision_of(problem).activation_bits
    rounding = problem.rounding if bits == 4 else DEFAULT_ROUNDING
    carry, away = SCALE_CARRY[rounding.scale], rounding.ties == "away"
    return QuantizerSpec(bits, carry, away, problem.rotation is not None, hardware)
