"""sm_90's rule for MoE shapes with no row, which also fills in the options that a row or a caller omits."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from fp4gemm.backends.route import Config
from fp4gemm.backends.sm90.cost_model import blocks_at_once
from fp4gemm.backends.sm90.geometry.moe import down_pipeline, gate_up_pipeline
from fp4gemm.backends.sm90.layout import STEP
from fp4gemm.backends.sm90.linear_heuristics import first_sound, smallest_holding
from fp4gemm.format.layouts import ceil_div
from fp4gemm.problem import CHUNK_TOKENS, MoeProblem, precision_of
from fp4gemm.target import Target

MOST_SLABS = 64
SHORT_CHUNKS = (16, 32, 64, 128)
_CACHED_SUM_BYTES = 30_000_000
_SHARED_SUM_BYTES = 64 * 1024  # more would leave the ring too short
# Only a measured row changes these.
_UNTUNED = {
    "down_pace": 0,
    "joint_sums": False,
    "prefetch_kb": 96,
    "overlap": False,
    "prepare_sms": 4,
    "late_percent": 7,
}


def complete_two_stage(given: Config, problem: MoeProblem, target: Target) -> Config:
    """The sums of few tokens go in shared memory, which must hold those of a whole chunk."""
    if given.get("joint_sums"):
        given = {"down_block_n": 128, "down_teams": 1, "shared_sums": False, **given}
    chunk = given.get("chunk", smallest_holding(problem.m, (*SHORT_CHUNKS, 256, 512)))
    if given.get("shared_sums"):
        return _complete({**given, "chunk": chunk}, problem, target)
    config = _complete(given, problem, target)
    shared = {**config, "shared_sums": True, "chunk": chunk}
    down = down_pipeline(problem, shared)
    pays = 4 * chunk * down.block_n <= _SHARED_SUM_BYTES and not down.fault() and not down.is_cramped
    return shared if given.get("shared_sums", pays) else config


def _complete(given: Config, problem: MoeProblem, target: Target) -> Config:
    """The down kernel adds into sums if they stay in L2, or chunks keep them there. Else it stores rows."""
    with_sums = {name: value for name, value in given.items() if (name, value) != ("down_turns", 0)}
    turns = _blocks(with_sums, problem, target)["down_turns"]
    fitting = _CACHED_SUM_BYTES // (4 * turns * problem.k)
    # Under 1,024 tokens, the launches of each further chunk cost more than L2 saves.
    short_chunk = min(max(fitting // 256 * 256, 1024), CHUNK_TOKENS)
    chunks_pay = turns == 1 and short_chunk * problem.top_k >= 128 * problem.experts
    chunk = given.get("chunk", short_chunk if chunks_pay else CHUNK_TOKENS)
    problem = replace(problem, m=min(problem.m, chunk))
    needs_sums = given.get("down_teams", 1) > 1 or given.get("overlap") or given.get("joint_sums")
    if problem.m > fitting and not chunks_pay and not needs_sums:
        given = {"down_turns": 0, **given}
    config = _blocks(given, problem, target)

    # Enough slabs that the rows take no more memory than the sums would.
    column_tiles = ceil_div(problem.k, config["down_block_n"])
    fp32 = given.get("fp32_partials", False)
    slabs = ceil_div(column_tiles, max(column_tiles * turns * (1 if fp32 else 2) // problem.top_k, 1))
    slabs = given.get("down_slabs", 1 if config["down_turns"] else min(slabs, MOST_SLABS))
    shared_sums = given.get("shared_sums", False)
    sums = {"down_slabs": slabs, "fp32_partials": fp32, "shared_sums": shared_sums, "chunk": chunk}
    return {**config, **sums, **{name: given.get(name, value) for name, value in _UNTUNED.items()}}


def _blocks(given: Config, problem: MoeProblem, target: Target) -> Config:
    """A tile holds nearly every routed expert's tokens, and is large enough for a shared expert's."""
    load = problem.m * problem.top_k / problem.experts
    wanted = min(max(load + 2 * load**0.5, 32 if problem.m <= 256 else 64), problem.m)
    block_m = given.get("block_m", smallest_holding(wanted, (8, 16, 32, 48, 64, 96, 128, 144, 160)))
    shared = {"block_m": block_m, "fp8": True, "sort_threads": 512}

    # Decoding to 16 bits takes as long as the loads do, so it wants every SM, and to run a step ahead.
    decodes_slowly = not (precision_of(problem).quantizes and given.get("fp8", True))
    active = min(problem.experts, problem.m * problem.top_k)

    def gemm_config(gemm: str, blocks: Iterable[Config]) -> Config:
        k, pipeline = (problem.k, gate_up_pipeline) if gemm == "up" else (problem.n, down_pipeline)
        may_decode_ahead = decodes_slowly and k >= 8 * STEP and f"{gemm}_steps" not in given
        options = (
            {**block, "steps": steps, "ahead": ahead, "resident": 1, "evict": load <= 2 * block_m}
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
    widest = min(widths, key=lambda width: width * ceil_div(active, _most_turns(problem, target, width, 1)))
    shapes = (
        [(128, 1), (64, 1)] if given.get("down_turns") == 0 else [(64, 3), (64, 2), (widest, 1), (128, 1)]
    )
    down = gemm_config("down", [{"block_n": block_n, "teams": teams} for block_n, teams in shapes])
    turns = _most_turns(problem, target, down["down_block_n"], down["down_resident"])
    config = {**up, **down, "down_turns": turns}
    return {
        name: given.get(name, config[name])
        for name in sorted(config, key=lambda name: name.startswith("up_") + 2 * name.startswith("down_"))
    }


def _loops(k: int, block_m: int, block_n: int, may_decode_ahead: bool) -> Iterator[tuple[int, bool]]:
    """`steps` and `ahead`, best first."""
    if may_decode_ahead and block_n > 64:
        yield (2 if block_m <= 16 and block_n == 128 else 1), True
    if k > STEP:
        yield 2, False
    yield 1, False


def _gate_up_blocks(problem: MoeProblem, target: Target, block_m: int, active: int) -> list[Config]:
    small, large, largest = (
        {"block_n": block_n, "groups_k": groups_k} for block_n, groups_k in ((64, 2), (128, 1), (192, 1))
    )
    rows = active * problem.activation.projections * problem.n
    if block_m <= 16 and 0.85 < rows / 192 / target.compute_units <= 1:  # one full round
        return [largest, large, small]
    # With few rounds, small jobs keep the last one short. With a short K, their epilogues soon cost more.
    has_few_rounds = rows / 128 / target.compute_units < (5 if problem.k >= 4096 else 2)
    return [small, large] if block_m <= 64 and has_few_rounds else [large, small]


def _most_turns(problem: MoeProblem, target: Target, block_n: int, resident: int) -> int:
    """The largest cluster of the down kernel at which all its blocks run at once."""
    column_tiles = ceil_div(problem.k, block_n)
    fitting = (
        turns for turns in range(2, 9) if column_tiles * turns <= blocks_at_once(target, resident, turns)
    )
    return max(fitting, default=1)
