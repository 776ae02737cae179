"""The way from each route to its launcher. The imports are late because they bring in CUDA's bindings."""

from typing import Any

from fp4gemm.backends.route import Config
from fp4gemm.problem import LinearLauncher, LinearProblem, MoeLauncher, MoeProblem, Problem
from fp4gemm.target import Target


def build_direct(problem: LinearProblem, target: Target, **config: Any) -> LinearLauncher:
    from fp4gemm.backends.sm90.launchers.dense import build_hopper_direct

    return build_hopper_direct(problem, target, **config)


def build_split_k(problem: LinearProblem, target: Target, **config: Any) -> LinearLauncher:
    from fp4gemm.backends.sm90.launchers.dense import build_hopper_split_k

    return build_hopper_split_k(problem, target, **config)


def build_one_pass(problem: LinearProblem, target: Target, **config: Any) -> LinearLauncher:
    from fp4gemm.backends.sm90.launchers.dense import build_hopper_one_pass

    return build_hopper_one_pass(problem, target, **config)


def build_two_pass(problem: LinearProblem, target: Target, **config: Any) -> LinearLauncher:
    from fp4gemm.backends.sm90.launchers.dense import build_hopper_two_pass

    return build_hopper_two_pass(problem, target, **config)


def build_two_stage(problem: MoeProblem, target: Target, **config: Any) -> MoeLauncher:
    from fp4gemm.backends.sm90.launchers.two_stage import build_hopper_two_stage

    return build_hopper_two_stage(problem, target, **config)


def build_per_slot(problem: MoeProblem, target: Target, **config: Any) -> MoeLauncher:
    from fp4gemm.backends.sm90.launchers.per_slot import build_hopper_per_slot

    return build_hopper_per_slot(problem, target, **config)


def compile_route(name: str, problem: Problem, config: Config) -> dict[str, bytes]:
    """The machine code of each kernel that a route launches with a complete config. This needs no GPU."""
    from fp4gemm.backends.sm90.compiler import compile_cubin
    from fp4gemm.backends.sm90.launchers.dense import (
        direct_specs,
        one_pass_specs,
        split_k_specs,
        two_pass_specs,
    )
    from fp4gemm.backends.sm90.launchers.per_slot import per_slot_specs
    from fp4gemm.backends.sm90.launchers.two_stage_specs import two_stage_specs

    specs: dict[str, Any] = {
        "direct": direct_specs,
        "split_k": split_k_specs,
        "one_pass": one_pass_specs,
        "two_pass": two_pass_specs,
        "two_stage": two_stage_specs,
        "per_slot": per_slot_specs,
    }
    return {spec.name: compile_cubin(spec.name, spec.config) for spec in specs[name](problem, **config)}
