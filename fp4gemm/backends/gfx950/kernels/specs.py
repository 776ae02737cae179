"""What a kernel is compiled for. Each record is one `tl.constexpr` argument, and none of them holds M.

They are tuples because Triton writes a kernel's constants as JSON whenever one of its hooks is set.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from fp4gemm.backends.common.quantizer_spec import QuantizerSpec, quantizer_spec
from fp4gemm.format.layouts import ceil_div
from fp4gemm.problem import MoeProblem, Problem, precision_of

FUSED_SORT_TOKENS = 16  # the most whose numbers fit the hex digits of an int64
_BANDS = 8  # so a wave has 16 rows of each


class LoopSpec(NamedTuple):
    """The K loop of one GEMM."""

    k: int
    block_m: int
    block_n: int
    block_k: int
    steps: int  # of block_k, in one split of K
    lds_stages: int
    lanes: int
    waves_down: int  # of the ring's grid of waves
    quantizer: QuantizerSpec
    fused: bool  # whether the quantiser runs in the loop
    shuffled_weights: bool
    scaled_mfma: bool
    non_temporal: bool
    ragged_n: bool  # whether the last tile of weight rows is partial
    ragged_split: bool  # whether the last split has fewer steps
    # If not 0, the second half of a tile's weight rows starts this far after the first: up after gate.
    pair_distance: int = 0
    # A step of the ring takes this many runs of block_k. Each has a row of x, and a share of the weight rows.
    slices: int = 1
    gathered: bool = False  # whether each 32 weight rows of the ring's tile come from another expert
    bands: int = 1  # in which the ring multiplies the tile's rows


def waves_down(block_m: int, block_n: int, warps: int, x_bits: int, upcasts: bool) -> int:
    """The height of the grid of waves in which each reads the least of LDS, and upcasts the least."""
    weight_cost = 32 if upcasts else 4  # in bits read
    heights = (down for down in (1, 2, 4, 8) if down <= min(warps, max(block_m // 16, 1)))
    return min(
        heights, key=lambda down: block_m // down * x_bits + max(block_n * down // warps, 16) * weight_cost
    )


def in_bands(block_m: int, x_bits: int, config: Mapping[str, Any]) -> bool:
    """Whether a tile takes the banded ring, if x needs no work in the loop. Its three stages fill the LDS."""
    shape = config["block_n"], config["block_k"], config["num_warps"], config["lds_stages"]
    return shape == (256, 128, 8, 3) and block_m * x_bits == 2048


def down_block_m(problem: MoeProblem, busy_block_m: int, gate_up: Mapping[str, Any]) -> int:
    """Over down's shorter K, a tile as tall as a banded one would leave its compute unit often idle."""
    return busy_block_m // (1 + in_bands(busy_block_m, precision_of(problem).activation_bits, gate_up))


def busy_block_k(problem: Problem, block_k: int, lds_stages: int) -> int:
    """A busy MoE tile has less room for its steps than a light one."""
    return min(block_k, 256 if lds_stages or precision_of(problem).quantizes else 128)


@dataclass(frozen=True, kw_only=True)
class Tiling:
    """The options that every Triton route has. The last three are gfx950's alone."""

    native: bool = True
    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    waves_per_eu: int = 0
    non_temporal: bool = False
    lds_stages: int = 0

    def quantizer(self, problem: Problem) -> QuantizerSpec:
        return quantizer_spec(problem, hardware=self.native)

    def loop(
        self, problem: Problem, n: int, k: int, *, packed: bool, splits: int = 1, slices: int = 1, **rest: Any
    ) -> LoopSpec:
        all_steps = ceil_div(k, self.block_k * slices)
        quantizer, steps = self.quantizer(problem), ceil_div(all_steps, splits)
        fused, stages = quantizer.changes_values and not packed, min(self.lds_stages, steps) * self.native
        x_bits = quantizer.bits if packed else 16
        banded = (
            in_bands(self.block_m, x_bits, vars(self) | {"lds_stages": stages}) and not fused and splits == 1
        )
        down = waves_down(self.block_m, self.block_n, self.num_warps, x_bits, quantizer.bits == 16)
        return LoopSpec(
            k,
            self.block_m,
            self.block_n,
            self.block_k,
            steps,
            stages,
            64 * self.num_warps,
            self.block_m // (16 * _BANDS) if banded else down,
            quantizer,
            fused=fused,
            shuffled_weights=problem.layout == "aiter",
            scaled_mfma=self.native,
            non_temporal=self.non_temporal,
            ragged_n=n % self.block_n != 0,
            ragged_split=all_steps % steps != 0,
            slices=slices,
            bands=_BANDS if banded else 1,
            **rest,
        )

    def compiler_options(self) -> dict[str, int]:
        # aiter's shuffle is the operand order of the 16x16 MFMA.
        amd = {"waves_per_eu": self.waves_per_eu, "matrix_instr_nonkdim": 16} if self.native else {}
        # Fusing would reach inside `exp`, and move SiLU some ulps away from aiter's.
        return {"num_warps": self.num_warps, "num_stages": self.num_stages, "enable_fp_fusion": False, **amd}


def per_token_tilings(problem: MoeProblem, options: Mapping[str, Any]) -> tuple[Tiling, Tiling]:
    """Gate/up's tile has 32 rows of each projection for each slice, and down's has 32 for each slot."""
    widths = {"": options["slices"] * problem.activation.projections, "down_": options["down_slots"]}
    gate_up, down = (
        Tiling(
            block_m=16,
            block_n=32 * width,
            block_k=256,
            num_warps=options[stage + "num_warps"],
            num_stages=1,
            non_temporal=options["non_temporal"],
            lds_stages=options[stage + "lds_stages"],
        )
        for stage, width in widths.items()
    )
    return gate_up, down
