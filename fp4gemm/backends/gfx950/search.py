"""The configs that the tuner tries: the likeliest, then small changes to the best of them.

A candidate costs a compile, so those that cannot win are left out here.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from fp4gemm.backends.common.gfx950_options import MOE_OPTIONS, TILE_OPTIONS
from fp4gemm.backends.gfx950.cost_model import modelled_us
from fp4gemm.backends.gfx950.shortlist import ranked_configs
from fp4gemm.backends.gfx950.tiles import rows_bucket, tile_fault
from fp4gemm.backends.route import Config
from fp4gemm.format.layouts import ceil_div, round_up
from fp4gemm.problem import LinearProblem, MoeProblem, precision_of
from fp4gemm.target import Target

# Of the best modelled time. That is over twice the cost model's error at p90.
_HOPELESS = 1.3
_MOST_CANDIDATES, _MOST_VARIATIONS = 4, 6


def linear_candidates(route: str, problem: LinearProblem, target: Target) -> list[Config]:
    if route == "two_pass" and not (precision_of(problem).quantizes or problem.rotation):
        return []  # the same kernel as direct
    ranked = ranked_configs(problem, target)
    hopeful = (each for each in ranked if each.us <= _HOPELESS * ranked[0].us)
    return [each.config for each in hopeful if each.route == route][:_MOST_CANDIDATES]


def linear_variations(route: str, config: Config, problem: LinearProblem, target: Target) -> list[Config]:
    """The likeliest changes of the tile, and the options that the cost model cannot see."""
    changes = [
        change for name in ("block_m", "block_n", "block_k", "num_warps") for change in _steps(name, config)
    ]
    changes += _with_warps("", config)
    changes += [{"lds_stages": stages} for stages in {0, 2, 3} - {config["lds_stages"]}]
    if splits := config.get("splits"):
        changes += [
            {"splits": other} for other in (splits // 2, splits * 3 // 2, splits * 2) if 1 < other <= 64
        ]
    packed = route == "two_pass" and precision_of(problem).quantizes

    def fits(tile: Config) -> bool:
        return not tile_fault(
            (tile["block_m"], tile["block_n"], tile["block_k"]), tile, problem, packed=packed
        )

    def us(tile: Config) -> float:
        return modelled_us(route, tile, problem, target)

    tiles = sorted(filter(fits, ({**config, **change} for change in changes)), key=us)
    unseen: list[Config] = [
        {"non_temporal": not config["non_temporal"]},
        {"waves_per_eu": 1 if config["waves_per_eu"] > 1 else 2},
    ]
    hopeful: list[Config] = [tile for tile in tiles[:_MOST_VARIATIONS] if us(tile) <= _HOPELESS * us(config)]
    return [*hopeful, *({**config, **change} for change in unseen)]


def moe_candidates(problem: MoeProblem, target: Target) -> Iterator[Config]:
    """A tile far from an average expert's load either multiplies padding or reads its weights many times."""
    load = problem.load
    heights = [
        rows
        for rows in MOE_OPTIONS["busy_block_m"]
        if min(load / 2, 64) <= rows <= min(3 * load + 16, rows_bucket(problem.m))
    ]
    yield {}
    for light, busy in itertools.combinations_with_replacement(heights, 2):
        if light in MOE_OPTIONS["block_m"] and busy <= 2 * light:
            yield {"block_m": light, "busy_block_m": busy}
    yield from ({"fused_sort": fused} for fused in (False, True) if problem.m <= 16)
    fewest = max(rows_bucket(problem.m), 64)
    if fewest in MOE_OPTIONS["combine_tokens"]:
        yield from ({"combine_tokens": tokens} for tokens in (0, fewest))


def moe_variations(config: Config, problem: MoeProblem, target: Target) -> Iterator[Config]:
    """The two GEMMs do not affect each other, so the tuner's blend of good steps joins their gains."""
    tiles = min(problem.experts, slots := problem.m * problem.top_k) + slots // config["busy_block_m"]
    gemms = {"": (problem.activation.projections * problem.n, problem.k), "down_": (problem.k, problem.n)}
    if problem.m <= config["combine_tokens"]:
        del gemms["down_"]  # that kernel has no options
    for stage, (n, k) in gemms.items():
        stages = config[f"{stage}lds_stages"]
        changes = _with_warps(stage, config) + _steps(f"{stage}block_k", config)
        changes += [{f"{stage}lds_stages": other} for other in (stages - 1, stages + 1) if 0 <= other <= 4]
        for varied in ({**config, **change} for change in changes):
            width, step, depth = (varied[stage + name] for name in ("block_n", "block_k", "lds_stages"))
            idles = (
                width > config[f"{stage}block_n"] and 2 * tiles * ceil_div(n, width) < target.compute_units
            )
            pads = step > config[f"{stage}block_k"] and round_up(k, step) > 1.25 * k
            if width in MOE_OPTIONS[f"{stage}block_n"] and not (idles or pads or depth > ceil_div(k, step)):
                yield varied
    yield {**config, "non_temporal": not config["non_temporal"]}


def _steps(option: str, config: Config) -> list[Config]:
    return [{option: value} for value in _beside(config[option], TILE_OPTIONS[option.removeprefix("down_")])]


def _with_warps(stage: str, config: Config) -> list[Config]:
    """A wider or narrower tile, in which each wave keeps its share where it can."""
    width, warps = config[f"{stage}block_n"], config[f"{stage}num_warps"]
    return [
        {f"{stage}block_n": other, f"{stage}num_warps": min(max(warps * other // width, 2), 8)}
        for other in _beside(width, TILE_OPTIONS["block_n"])
    ]


def _beside(value: int, values: Sequence[Any]) -> list[int]:
    return [other for other in (value // 2, value * 2) if other in values]
