"""The blocks that a route's config describes."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from fp4gemm.backends.sm90.geometry import Pipeline, inbox_bytes
from fp4gemm.backends.sm90.layout import STEP
from fp4gemm.problem import LinearProblem, MoeProblem, Problem, precision_of

_PIPELINE_FIELDS = {field.name for field in fields(Pipeline)}


def direct_shared_bytes(config: Mapping[str, Any]) -> int:
    slices = config["warps_k"] * config["steps"] * config["block_m"] * STEP * 2
    fragments = config["block_m"] // 8 * config["block_n"] // 16
    return slices + inbox_bytes(fragments, config["warps_k"], 1)


def uses_fp8(problem: Problem, config: Mapping[str, Any]) -> bool:
    return precision_of(problem).quantizes and config["fp8"]


def dense_pipeline(problem: LinearProblem, config: Mapping[str, Any], role: str) -> Pipeline:
    shape = {name: value for name, value in config.items() if name in _PIPELINE_FIELDS}
    pipeline = Pipeline(problem.k, role=role, **shape | {"fp8": uses_fp8(problem, config)})
    return pipeline if pipeline.stages else pipeline.with_deepest_ring()


def moe_pipeline(problem: MoeProblem, config: Mapping[str, Any], stage: str) -> Pipeline:
    """`stage` is "up" for the gate/up GEMM, or "down"."""
    options = {name: config[f"{stage}_{name}"] for name in _PIPELINE_FIELDS if f"{stage}_{name}" in config}
    k = problem.k if stage == "up" else problem.n
    role = "down_rows" if stage == "down" and config.get("down_turns") == 0 else stage
    return Pipeline(k, uses_fp8(problem, config), config["block_m"], role=role, **options).with_deepest_ring()


def moe_pipelines(problem: MoeProblem, config: Mapping[str, Any]) -> tuple[Pipeline, Pipeline]:
    return moe_pipeline(problem, config, "up"), moe_pipeline(problem, config, "down")
