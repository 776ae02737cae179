"""`per_token`: its tiles, and when it beats `two_stage`. Both were set by estimate, and never timed."""

from collections.abc import Iterator
from dataclasses import asdict, replace

from fp4gemm.backends.gfx950.builders import build_per_token
from fp4gemm.backends.gfx950.kernels.specs import per_token_tilings
from fp4gemm.backends.gfx950.tiles import tile_fault
from fp4gemm.backends.route import Config, Route
from fp4gemm.problem import MoeProblem, precision_of
from fp4gemm.target import Target

_OPTIONS = {
    "slices": (1, 2, 4, 8),
    "num_warps": (1, 2, 4, 8),
    "lds_stages": (1, 2, 3, 4),
    "down_slots": (1, 2, 4, 8, 16),
    "down_num_warps": (1, 2, 4, 8),
    "down_lds_stages": (1, 2, 3, 4),
    "non_temporal": (False, True),
}
_MOST_TOKENS = 16
# HBM reads this much in the 7 us that `two_stage` spends on its sort, its sum and their round trips.
_SPARE_BYTES = 40e6


def _tokens_bucket(problem: MoeProblem) -> int:
    return 1 << (problem.m - 1).bit_length()


def suits_per_token(problem: MoeProblem, target: Target) -> bool:
    """Whether reading again the experts that tokens share should cost less than the launches saved."""
    tokens = _tokens_bucket(problem)
    if tokens > _MOST_TOKENS or _rejects(_complete({}, problem, target), problem, target):
        return False
    experts = problem.experts * problem.sparsity  # on all the ranks
    shared = experts % 2 == 1 and experts >= problem.top_k > 1  # as in 257 experts, top-9
    experts, top_k = experts - shared, problem.top_k - shared
    distinct = shared + experts * (1 - max(1 - top_k / experts, 0) ** tokens)
    expert_bytes = (problem.activation.projections + 1) * problem.n * problem.k * 17 / 32
    return (tokens * problem.top_k - distinct) * expert_bytes <= _SPARE_BYTES * problem.sparsity


def _complete(given: Config, problem: MoeProblem, target: Target) -> Config:
    """A workgroup that has a compute unit to itself keeps it busy alone. Otherwise small ones take turns."""
    crowded = (
        _tokens_bucket(problem) * problem.top_k * problem.n // 32 > target.compute_units * problem.sparsity
    )
    waves = 1 if precision_of(problem).quantizes else 2  # upcasting the weights is work for more of them
    slices = given.get("slices", (2 if crowded else 4) // waves)
    # Several turns of 8 slots would spill scalar registers.
    turns = problem.top_k > (8 if crowded else 16)
    slots = given.get("down_slots", 4 if turns else 1 << (problem.top_k - 1).bit_length())
    return {
        "slices": slices,
        "num_warps": min(slices * waves * waves, 8),
        "lds_stages": 3 if slices == 4 or slices < waves else 2,
        "down_slots": slots,
        "down_num_warps": min(slots * waves, 8),
        "down_lds_stages": 2 if slots > 4 or turns else 3,
        "non_temporal": True,
        **given,
    }


def _rejects(config: Config, problem: MoeProblem, target: Target) -> str | None:
    gemms = zip(per_token_tilings(problem, config), (False, precision_of(problem).quantizes), strict=True)
    faults = (
        tile_fault((tile.block_m, tile.block_n, tile.block_k), asdict(tile), problem, packed=packed)
        for tile, packed in gemms
    )
    return next(filter(None, faults), None)


def _variations(config: Config, problem: MoeProblem, target: Target) -> Iterator[Config]:
    for option, values in _OPTIONS.items():
        place = values.index(config[option])
        yield from ({**config, option: values[at]} for at in (place - 1, place + 1) if 0 <= at < len(values))


def per_token_route(sorting: Route) -> Route:
    """It takes what the sorting route takes, but only prepared weights."""
    return replace(
        sorting,
        name="per_token",
        build=build_per_token,
        sum_order=None,
        supports={**sorting.supports, "layout": ("aiter",)},
        options=_OPTIONS,
        complete=_complete,
        rejects=_rejects,
        candidates=lambda problem, target: [{}] * (problem.m <= _MOST_TOKENS),
        variations=_variations,
    )
