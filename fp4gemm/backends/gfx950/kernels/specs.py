"""What a kernel is compiled for. Each record is one `tl.constexpr` argument, and none of them holds M.

They are tuples because Triton writes a kernel's constants as JSON whenever one of its hooks is set.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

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


class LoopSpec(NamedTuple):
    """The K loop of one GEMM."""

    k: int
    block_n: int
    block_k: int
    quantizer: QuantizerSpec
    fused: bool  # whether the quantiser runs in the loop
    shuffled_weights: bool
    scaled_mfma: bool
    non_temporal: bool
    ragged_n: bool  # whether the last tile of weight rows is partial
    shuffled_activation_scales: bool = False
    # If not 0, the second half of a tile's weight rows starts this far after the first: up after gate.
    pair_distance: int = 0


@dataclass(frozen=True, kw_only=True)
class Tiling:
    """The options that every Triton route has. The last two are gfx950's alone."""

    native: bool = True
    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    waves_per_eu: int = 0
    non_temporal: bool = False

    def quantizer(self, problem: Problem) -> QuantizerSpec:
        bits = precision_of(problem).activation_bits
        rounding = problem.rounding if bits == 4 else DEFAULT_ROUNDING
        carry, away = SCALE_CARRY[rounding.scale], rounding.ties == "away"
        return QuantizerSpec(bits, carry, away, problem.rotation is not None, self.native)

    def loop(self, problem: Problem, n: int, k: int, *, packed: bool, **rest: Any) -> LoopSpec:
        quantizer = self.quantizer(problem)
        return LoopSpec(
            k,
            self.block_n,
            self.block_k,
            quantizer,
            fused=quantizer.changes_values and not packed,
            shuffled_weights=problem.layout == "aiter",
            scaled_mfma=self.native,
            non_temporal=self.non_temporal,
            ragged_n=n % self.block_n != 0,
            **rest,
        )

    def compiler_options(self) -> dict[str, int]:
        # aiter's shuffle is the operand order of the 16x16 MFMA.
        amd = {"waves_per_eu": self.waves_per_eu, "matrix_instr_nonkdim": 16} if self.native else {}
        # Fusing would reach inside `exp`, and move SiLU some ulps away from aiter's.
        return {"num_warps": self.num_warps, "num_stages": self.num_stages, "enable_fp_fusion": False, **amd}
