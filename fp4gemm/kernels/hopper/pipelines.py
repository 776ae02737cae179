"""The blocks that a route's config describes."""

from collections.abc import Mapping
from typing import Any

from fp4gemm.format.hopper_layout import STEP
from fp4gemm.kernels.hopper.geometry import Pipeline, inbox_bytes
from fp4gemm.problem import LinearProblem, MoeProblem, Problem


def direct_shared_bytes(config: Mapping[str, Any]) -> int:
    slices = config["warps_k"] * config["steps"] * config["block_m"] * STEP * 2
    fragments = config["block_m"] // 8 * config["block_n"] // 16
    return slices + inbox_bytes(fragments, config["warps_k"], config.get("splits", 1))


def uses_fp8(problem: Problem, config: Mapping[str, Any]) -> bool:
    return problem.precision == "a4w4" and config["fp8"]


def dense_pipeline(problem: LinearProblem, config: Mapping[str, Any]) -> Pipeline:
    same = ("block_m", "block_n", "steps", "ahead", "resident", "groups_k", "batch", "splits", "multicast")
    pipeline = Pipeline(
        problem.k,
        uses_fp8(problem, config),
        stages=config.get("stages", 0),
        **{key: config[key] for key in same},
    )
    return pipeline if pipeline.stages else pipeline.with_deepest_ring()


def moe_pipelines(problem: MoeProblem, config: Mapping[str, Any]) -> tuple[Pipeline, Pipeline]:
    """The gate/up block and the down block."""

    def pipeline(stage: str, k: int) -> Pipeline:
        options = {key: config[f"{stage}_{key}"] for key in ("block_n", "steps", "ahead", "resident")}
        fp8 = uses_fp8(problem, config)
        return Pipeline(k, fp8, config["block_m"], gather=stage == "up", **options).with_deepest_ring()

    return pipeline("up", problem.k), pipeline("down", problem.n)
