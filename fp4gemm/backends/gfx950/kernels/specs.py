"""What a kernel is compiled for. Each record is one `tl.constexpr` argument, and none of them holds M."""

from dataclasses import dataclass
from typing import Any, Literal

from fp4gemm.format.rounding import SCALE_CARRY, Rounding
from fp4gemm.problem import Problem, precision_of


@dataclass(frozen=True)
class QuantizerSpec:
    scale_carry: int
    ties_away: bool
    hardware: bool  # gfx950's FP4 conversion instead of arithmetic


@dataclass(frozen=True)
class LoopSpec:
    """The K loop of one GEMM."""

    k: int
    block_n: int
    block_k: int
    # The activations are multiplied as they are, quantised in the loop, or already codes and scales.
    activations: Literal["unquantized", "fused", "packed"]
    quantizer: QuantizerSpec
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

    def quantizer(self, rounding: Rounding) -> QuantizerSpec:
        return QuantizerSpec(SCALE_CARRY[rounding.scale], rounding.ties == "away", self.native)

    def loop(self, problem: Problem, n: int, k: int, *, packed: bool, **rest: Any) -> LoopSpec:
        return LoopSpec(
            k,
            self.block_n,
            self.block_k,
            ("packed" if packed else "fused") if precision_of(problem).quantizes else "unquantized",
            self.quantizer(problem.rounding),
            shuffled_weights=problem.layout == "aiter",
            scaled_mfma=self.native,
            non_temporal=self.non_temporal,
            ragged_n=n % self.block_n != 0,
            **rest,
        )

    def compiler_options(self) -> dict[str, int]:
        # aiter's shuffle is the operand order of the 16x16 MFMA.
        amd = {"waves_per_eu": self.waves_per_eu, "matrix_instr_nonkdim": 16} if self.native else {}
        return {"num_warps": self.num_warps, "num_stages": self.num_stages, **amd}
