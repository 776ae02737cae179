"""sm_90's rule for MoE shapes with no row, which also fills in the options that a row or a caller omits."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from fp4gemm.backends.route import Config
from fp4gemm.backends.sm90.cost_model import blocks_at_once
from fp4gemm.backends.sm90.geometry.moe import SUMS_OPTIONS, down_pipeline, gate_up_pipeline
from fp4gemm.backends.sm90.layout import STEP
from fp4gemm.backends.sm90.linear_heuristics import first_sound, smallest_holding
from fp4gemm.backends.sm90.per_slot_heuristics import suits_per_slot
from fp4gemm.format.layouts import ceil_div
from fp4gemm.problem import CHUNK_TOKENS, MoeProblem, precision_of
from fp4gemm.target import Target

MOST_SLABS = 64
SHORT_CHUNKS = (16, 32, 64, 128)
_CACHED_SUM_BYTES = 30_000_000
_SHARED_SUM_BYTES = 64 * 1024  # more would leave the ring too short
# From this many tokens, and this many for each expert, storing rows is faster than adding to sums.
_ROWS_TOKENS, _ROWS_LOAD = 512, 32
# And from fewer tokens if the intermediate is this wide, as rows are then few bytes beside the weights.
_WIDE_INTERMEDIATE, _WIDE_ROWS_TOKENS = 768, 256
_SLAB_BYTES = 300_000_000  # each further slab costs about 10 µs
# Only a measured row changes these.
_UNTUNED = {"down_pace": 0, "joint_sums": False, "overlap": False, "prepare_sms": 4, "late_percent": 7}


def moe_rule(problem: MoeProblem, target: Target) -> tuple[str, ...]:
    return ("per_slot", "two_stage") if suits_per_slot(problem) else ("two_stage",)


def complete_two_stage(given: Config, problem: MoeProblem, target: Target) -> Config:
    if given.get("joint_sums"):
        given = {"down_block_n": 128, "down_teams": 1, "shared_sums": False, **given}
    # Sums in shared memory must hold a whole chunk.
    short_chunk = given.get("chunk", smallest_holding(problem.m, (*SHORT_CHUNKS, 256, 512)))
    chunk = short_chunk if given.get("shared_sums") else given.get("chunk", CHUNK_TOKENS)
    problem = replace(problem, m=min(problem.m, chunk))
    given = {"down": given.get("down") or _down_kernel(given, problem, target), **given}

    row_bytes = (4 if given.get("fp32_partials") else 2) * problem.k if given["down"] == "rows" else 0
    slabs = min(max(ceil_div(problem.m * problem.top_k * row_bytes, _SLAB_BYTES), 1), MOST_SLABS)
    rest = {"down_slabs": slabs, "fp32_partials": False, "shared_sums": False, "chunk": chunk, **_UNTUNED}
    config = {
        **_blocks(given, problem, target),
        **{name: given.get(name, value) for name, value in rest.items()},
    }
    if given["down"] == "rows" or "shared_sums" in given:
        return config
    shared = {**config, "shared_sums": True, "chunk": short_chunk}
    down = down_pipeline(problem, shared)
    pays = 4 * short_chunk * down.block_n <= _SHARED_SUM_BYTES and not down.fault() and not down.is_cramped
    return shared if pays else config


def two_stage_sum_order(problem: MoeProblem, target: Target) -> Config:
    """Rows are added in the order of a token's slots, whichever tiles held them."""
    order = {"down": "rows", "fp32_partials": False, "up_groups_k": 1, "fp8": True}
    steps = {"up_steps": min(ceil_div(problem.k, STEP), 2), "down_steps": min(ceil_div(problem.n, STEP), 2)}
    return order | (steps if precision_of(problem).quantizes else {})


def _down_kernel(given: Config, problem: MoeProblem, target: Target) -> str:
    """Sums serve a few tokens, and small experts with few tokens each while the sums stay in L2."""
    if "down_turns" in given or any(given.get(name, off) != off for name, off in SUMS_OPTIONS.items()):
        return "sums"
    turns = _blocks({**given, "down": "sums"}, problem, target)["down_turns"]
    is_busy = problem.m >= _ROWS_TOKENS and problem.load >= _ROWS_LOAD
    is_wide = problem.m >= _WIDE_ROWS_TOKENS and problem.n >= _WIDE_INTERMEDIATE
    return "rows" if is_busy or is_wide or 4 * turns * problem.m * problem.k > _CACHED_SUM_BYTES else "sums"


def _blocks(given: Config, problem: MoeProblem, target: Target) -> Config:
    """A tile holds nearly every routed expert's tokens, and is large enough for a shared expert's."""
    load = problem.load
    may_share_many = problem.top_k > 1 and problem.m > 256 * problem.sparsity
    wanted = min(max(load + 2 * load**0.5, 64 if may_share_many else 32), problem.m)
    # In 16 bits, the rows kernel spills with 160 tokens.
    tallest = () if given["down"] == "rows" and not precision_of(problem).quantizes else (160,)
    block_m = given.get("block_m", smallest_holding(wanted, (8, 16, 32, 48, 64, 80, 96, 128, 144, *tallest)))
    shared = {"block_m": block_m, "fp8": True}

    # Decoding to 16 bits takes as long as the loads do, so it wants every SM, and to run a step ahead.
    decodes_slowly = not (precision_of(problem).quantizes and given.get("fp8", True))
    active = min(problem.experts, problem.expected_slots)

    def gemm_config(gemm: str, blocks: Iterable[Config]) -> Config:
        k, pipeline = (problem.k, gate_up_pipeline) if gemm == "up" else (problem.n, down_pipeline)
        may_decode_ahead = decodes_slowly and k >= 8 * STEP and f"{gemm}_steps" not in given
        options = (
            {**block, "steps": steps, "ahead": ahead, "evict": load <= block_m}
            for block in blocks
            for steps, ahead in _loops(k, block_m, block["block_n"], may_decode_ahead)
        )
        configs = (
            {**shared, **{f"{gemm}_{name}": value for name, value in option.items()}, **given}
            for option in options
        )
        return first_sound(configs, lambda config: pipeline(problem, config))

    up = gemm_config("up", _gate_up_blocks(problem, target, block_m, active))
    # Teams hide one another's epilogues, but want a ring that holds a whole tile for each.
    widths = (128, 192) if decodes_slowly and block_m <= 48 else (128,)
    widest = min(widths, key=lambda width: width * ceil_div(active, _most_turns(problem, target, width)))
    shapes = [(128, 1), (64, 1)] if given["down"] == "rows" else [(64, 3), (64, 2), (widest, 1), (128, 1)]
    down = gemm_config("down", [{"block_n": block_n, "teams": teams} for block_n, teams in shapes])
    turns = _most_turns(problem, target, down["down_block_n"])
    config = {**up, **down, "down_turns": turns if given["down"] == "sums" else 1}
    return {
        name: given.get(name, config[name])
        for name in sorted(config, key=lambda name: name.startswith("up_") + 2 * name.startswith("down_"))
    }


def _loops(k: int, block_m: int, block_n: int, may_decode_ahead: bool) -> Iterator[tuple[int, bool]]:
    """`steps` and `ahead`, best first."""
    if may_decode_ahead and block_n > 64:
        yield (2 if block_m <= 16 and block_n == 128 else 1), True
    if 2 * STEP < k <= 3 * STEP:
        yield 3, False
    if k > STEP:
        yield 2, False
    yield 1, False


def _gate_up_blocks(problem: MoeProblem, target: Target, block_m: int, active: int) -> list[Config]:
    small, large, largest = (
        {"block_n": block_n, "groups_k": groups_k, "resident": 1}
        for block_n, groups_k in ((64, 2), (128, 1), (192, 1))
    )
    rows = active * problem.activation.projections * problem.n
    if block_m <= 16 and 0.85 < rows / 192 / target.compute_units <= 1:  # one full round
        return [largest, large, small]
    # With few rounds, small jobs keep the last one short. With a short K, their epilogues soon cost more.
    has_few_rounds = rows / 128 / target.compute_units < (5 if problem.k >= 4096 else 2)
    return [small, large] if block_m <= 64 and has_few_rounds else [large, small]


def _most_turns(problem: MoeProblem, target: Target, block_n: int) -> int:
    """The largest cluster of the down kernel at which all its blocks run at once."""
    column_tiles = ceil_div(problem.k, block_n)
    fitting = (turns for turns in range(2, 9) if column_tiles * turns <= blocks_at_once(target, 1, turns))
    return max(fitting, default=1)
