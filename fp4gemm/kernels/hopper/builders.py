"""The sm_90 routes' launcher builders."""

from collections.abc import Callable, Mapping
from typing import Any

from fp4gemm.kernels.hopper.dense import (
    build_hopper_direct,
    build_hopper_split_k,
    build_hopper_two_pass,
    direct_specs,
    split_k_specs,
    two_pass_specs,
)
from fp4gemm.kernels.hopper.moe import build_hopper_two_stage, two_stage_specs
from fp4gemm.kernels.hopper.runtime import KernelSpec, compile_cubin
from fp4gemm.problem import Problem

HOPPER_BUILDERS: dict[tuple[str, str], Callable[..., Any]] = {
    ("linear", "direct"): build_hopper_direct,
    ("linear", "split_k"): build_hopper_split_k,
    ("linear", "two_pass"): build_hopper_two_pass,
    ("moe", "two_stage"): build_hopper_two_stage,
}
HOPPER_SPECS: dict[str, Callable[..., tuple[KernelSpec, ...]]] = {
    "direct": direct_specs,
    "split_k": split_k_specs,
    "two_pass": two_pass_specs,
    "two_stage": two_stage_specs,
}


def compile_hopper(problem: Problem, route_name: str, config: Mapping[str, Any]) -> dict[str, bytes]:
    """The machine code of each kernel that a route launches with a complete config. This needs no GPU."""
    return {
        spec.name: compile_cubin(spec.name, spec.config)
        for spec in HOPPER_SPECS[route_name](problem, **config)
    }
