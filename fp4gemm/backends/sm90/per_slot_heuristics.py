"""When sm_90's rule takes `per_slot`, and its options where a row or a caller omits them."""

import itertools
from collections.abc import Iterator

from fp4gemm.backends.route import Config
from fp4gemm.backends.sm90.cost_model import blocks_at_once
from fp4gemm.backends.sm90.geometry.per_slot import slot_down_pipeline, slot_gate_up_pipeline
from fp4gemm.backends.sm90.layout import STEP
from fp4gemm.format.layouts import ceil_div
from fp4gemm.problem import MoeProblem
from fp4gemm.target import Target

MOST_SPLITS = 8
# The rule takes it for no more tokens, so the same kernels serve any larger M.
_MOST_TOKENS = 2
# With more weights than this, two_stage's persistent kernels make up for its launches.
_MOST_WEIGHTS = 220_000_000
_BLOCK_START_BYTES = 16 * 1024  # what starting a block costs, as weights to read


def suits_per_slot(problem: MoeProblem) -> bool:
    """It reads an expert's weights once for each slot, so it wants few slots to share one."""
    slots = problem.m * problem.top_k
    seldom_shared = problem.m == 1 or (problem.m <= _MOST_TOKENS and 8 * slots <= problem.experts)
    return (
        seldom_shared
        and slots * (problem.activation.projections + 1) * problem.n * problem.k <= _MOST_WEIGHTS
    )


def complete_per_slot(given: Config, problem: MoeProblem, target: Target) -> Config:
    tokens, given = min(problem.m, _MOST_TOKENS), {"fp8": True, **given}

    def busiest_sm(config: Config) -> tuple[bool, bool, int]:
        """The weights that it reads, after whether the block fits."""
        up = slot_gate_up_pipeline(problem, config)
        column_tiles = ceil_div(problem.activation.projections * problem.n, up.block_n)
        blocks = tokens * problem.top_k * column_tiles * up.splits
        waves = ceil_div(blocks, max(blocks_at_once(target, 1, up.splits), 1))
        return (
            bool(up.fault()),
            up.resident == 1,
            waves * (up.tile_stages * up.stage_weight_bytes + _BLOCK_START_BYTES),
        )

    up = min(({**tiling, **given} for tiling in gate_up_tilings()), key=busiest_sm)
    downs = ({**tiling, **given} for tiling in _down_tilings(problem, tokens, target))
    return {**up, **min(downs, key=lambda config: bool(slot_down_pipeline(problem, config).fault()))}


def gate_up_tilings() -> Iterator[Config]:
    """Fewer splits have less to add up, and wider tiles prepare x less often."""
    for splits, block_n in itertools.product((1, 2, 4, MOST_SPLITS), (192, 128, 64)):
        yield {"up_block_n": block_n, "up_groups_k": 2 if block_n == 64 else 1, "up_splits": splits}


def _down_tilings(problem: MoeProblem, tokens: int, target: Target) -> Iterator[Config]:
    """It runs after the hand-over, so it is spread thin: a block has about four steps of slots."""
    steps = ceil_div(problem.n, STEP)
    slots = max(ceil_div(4, steps), ceil_div(problem.top_k, MOST_SPLITS))
    splits, groups_k = ceil_div(problem.top_k, slots), 2 if steps >= 12 else 1
    is_crowded = tokens * ceil_div(problem.k, 64) * splits > 2 * target.compute_units
    yield {"down_block_n": 128 if is_crowded else 64, "down_groups_k": groups_k, "down_splits": splits}
    yield {"down_block_n": 64, "down_groups_k": 2, "down_splits": min(problem.top_k, MOST_SPLITS)}
