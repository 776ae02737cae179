"""Launchers of the dense kernels: `direct`, `split_k` and `two_pass`."""

from typing import Any

import torch

from fp4gemm.backends.sm90.geometry import Pipeline
from fp4gemm.backends.sm90.launchers.shared_specs import (
    Scratch,
    pipeline_spec,
    rounding_constants,
    staging_constants,
    staging_threads,
)
from fp4gemm.backends.sm90.pipelines import dense_pipeline, direct_shared_bytes
from fp4gemm.backends.sm90.runtime import KernelSpec, Launch, config_header
from fp4gemm.format.layouts import ceil_div, round_up
from fp4gemm.problem import LinearLauncher, LinearOperands, LinearProblem
from fp4gemm.target import Target


def direct_specs(problem: LinearProblem, **config: Any) -> tuple[KernelSpec]:
    warps_n = config["block_n"] // 16
    constants = {
        **rounding_constants(problem),
        "N": problem.n,
        "K": problem.k,
        "BIAS": problem.bias,
        "BLOCK_M": config["block_m"],
        "WARPS_N": warps_n,
        "WARPS_K": config["warps_k"],
        "ROUND_STEPS": config["steps"],
        "SPLITS": 1,
        "EVICT": config["evict"],
    }
    threads = 32 * warps_n * config["warps_k"]
    return (KernelSpec("direct", config_header(constants), threads, direct_shared_bytes(config)),)


def split_k_specs(problem: LinearProblem, **config: Any) -> tuple[KernelSpec]:
    return (_gemm_spec("split_k", problem, dense_pipeline(problem, config, "fused"), config["evict"]),)


def _gemm_spec(name: str, problem: LinearProblem, pipeline: Pipeline, evict: bool) -> KernelSpec:
    return pipeline_spec(
        name, problem, pipeline, pipeline.splits, N=problem.n, BIAS=problem.bias, EVICT=evict
    )


def build_hopper_direct(problem: LinearProblem, target: Target, **config: Any) -> LinearLauncher:
    return _one_launch(*direct_specs(problem, **config), problem, config)


def build_hopper_split_k(problem: LinearProblem, target: Target, **config: Any) -> LinearLauncher:
    return _one_launch(*split_k_specs(problem, **config), problem, config)


def _one_launch(spec: KernelSpec, problem: LinearProblem, config: dict[str, Any]) -> LinearLauncher:
    m = problem.m
    tiles = ceil_div(m, config["block_m"]) * ceil_div(problem.n, config["block_n"])
    kernel = Launch(spec, tiles * config.get("splits", 1))

    def launch(operands: LinearOperands, out: torch.Tensor) -> None:
        x, w, bias = operands
        bias_address = 0 if bias is None else bias.data_ptr()
        kernel(w.data.data_ptr(), w.scales.data_ptr(), x.data_ptr(), bias_address, out.data_ptr(), m)

    return launch


def two_pass_specs(problem: LinearProblem, **config: Any) -> tuple[KernelSpec, KernelSpec]:
    pipeline = dense_pipeline(problem, config, "gemm")
    threads = staging_threads(problem.k, config["staging_threads"])
    staging = config_header({**staging_constants(problem, pipeline), "THREADS": threads})
    stage = KernelSpec("stage", staging, threads, shares_sm=config["share_sm"])
    return stage, _gemm_spec("gemm", problem, pipeline, config["evict"])


def build_hopper_two_pass(problem: LinearProblem, target: Target, **config: Any) -> LinearLauncher:
    pipeline, m = dense_pipeline(problem, config, "gemm"), problem.m
    clusters = ceil_div(m, pipeline.block_m) * ceil_div(problem.n, pipeline.block_n)
    if not pipeline.is_split:
        clusters = min(clusters, target.compute_units * pipeline.resident)
    stage_spec, gemm_spec = two_pass_specs(problem, **config)
    stage, gemm = Launch(stage_spec, m), Launch(gemm_spec, clusters * pipeline.splits)
    rows, scratch = round_up(m, pipeline.block_m), Scratch()
    panels, factors, lifts = scratch.reserve_staged(rows, pipeline)

    def launch(operands: LinearOperands, out: torch.Tensor) -> None:
        x, w, bias = operands
        memory = w.data.new_empty(scratch.nbytes)
        base = memory.data_ptr()
        staged = base + panels, base + factors, base + lifts, rows
        stage(x.data_ptr(), *staged)
        bias_address = 0 if bias is None else bias.data_ptr()
        gemm(w.data.data_ptr(), w.scales.data_ptr(), *staged, bias_address, out.data_ptr(), m)

    return launch
