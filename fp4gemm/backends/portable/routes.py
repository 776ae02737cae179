"""gfx950's Triton routes and rule without AMD's instructions, for any GPU."""

import functools
from dataclasses import replace
from typing import Any

from fp4gemm.backends.gfx950.routes import DIRECT, SPLIT_K, TWO_PASS, TWO_STAGE, linear_rule, moe_rule
from fp4gemm.backends.gfx950.tiles import row_weight
from fp4gemm.backends.route import Backend, Config, Route
from fp4gemm.problem import Problem
from fp4gemm.target import Target

USUAL_COMPUTE_UNITS = 128
_GFX950_ONLY_OPTIONS = ("waves_per_eu", "non_temporal")
# The portable form holds both operands as bf16. Within these bounds they fit in 64 KB of shared memory.
_PORTABLE_BOUNDS = {
    "block_m": (16, 64),
    "busy_block_m": (16, 64),
    "block_n": (32, 64),
    "down_block_n": (32, 64),
    "block_k": (128, 128),
    "down_block_k": (128, 128),
    "num_warps": (4, 4),
    "down_num_warps": (4, 4),
    "num_stages": (1, 2),
}


def portable_config(native: Config) -> dict[str, Any]:
    config = {option: value for option, value in native.items() if option not in _GFX950_ONLY_OPTIONS}
    for option, (low, high) in _PORTABLE_BOUNDS.items():
        if option in config:
            config[option] = min(max(config[option], low), high)
    return config


def portable_route(native: Route) -> Route:
    """The same route on any GPU. It takes gfx950's configs, and shrinks their tiles to fit."""

    def complete(given: Config, problem: Problem, target: Target) -> Config:
        config = portable_config(native.complete(given, problem, target))
        if problem.rotation and row_weight(problem) > 1 and problem.op == "linear":
            config["block_m"] = min(config["block_m"], 32)  # x is there as loaded, and twice more as bf16
        return config

    def candidates(problem: Problem, target: Target) -> list[Config]:
        configs = (complete(config, problem, target) for config in native.candidates(problem, target))
        return list({frozenset(config.items()): config for config in configs}.values())

    return replace(
        native,
        form="portable",
        build=functools.partial(native.build, native=False),
        complete=complete,
        rejects=lambda config, problem, target: None,
        candidates=candidates,
    )


PORTABLE = Backend(
    routes=tuple(map(portable_route, (DIRECT, SPLIT_K, TWO_PASS, TWO_STAGE))),
    rules={"linear": linear_rule, "moe": moe_rule},
    compute_units=USUAL_COMPUTE_UNITS,
)
