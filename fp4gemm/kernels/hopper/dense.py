"""Launchers of the dense kernels: `direct` and `split_k`, and `two_pass`."""

from typing import Any

import torch

from fp4gemm.format.layouts import ceil_div, round_up
from fp4gemm.format.tensor import MXFP4Tensor
from fp4gemm.kernels.hopper.pipelines import dense_pipeline, direct_shared_bytes
from fp4gemm.kernels.hopper.runtime import KernelSpec, Launch, config_header
from fp4gemm.kernels.hopper.shared_specs import (
    Scratch,
    pipeline_spec,
    rounding_constants,
    staging_constants,
    staging_threads,
)
from fp4gemm.problem import LinearLauncher, LinearProblem
from fp4gemm.target import Target


def direct_specs(problem: LinearProblem, **config: Any) -> tuple[KernelSpec]:
    warps_n, splits = config["block_n"] // 16, config.get("splits", 1)
    constants = {
        **rounding_constants(problem),
        "N": problem.n,
        "K": problem.k,
        "BIAS": problem.bias,
        "BLOCK_M": config["block_m"],
        "WARPS_N": warps_n,
        "WARPS_K": config["warps_k"],
        "ROUND_STEPS": config["steps"],
        "SPLITS": splits,
        "EVICT": config["evict"],
    }
    threads = 32 * warps_n * config["warps_k"]
    return (KernelSpec("direct", config_header(constants, splits), threads, direct_shared_bytes(config)),)


def build_hopper_direct(problem: LinearProblem, target: Target, **config: Any) -> LinearLauncher:
    m = problem.m
    tiles = ceil_div(m, config["block_m"]) * ceil_div(problem.n, config["block_n"])
    direct = Launch(*direct_specs(problem, **config), tiles * config.get("splits", 1))

    def launch(x: torch.Tensor, w: MXFP4Tensor, bias: torch.Tensor | None, out: torch.Tensor) -> None:
        bias_address = 0 if bias is None else bias.data_ptr()
        direct(w.data.data_ptr(), w.scales.data_ptr(), x.data_ptr(), bias_address, out.data_ptr(), m)

    return launch


def two_pass_specs(problem: LinearProblem, **config: Any) -> tuple[KernelSpec, KernelSpec]:
    pipeline = dense_pipeline(problem, config)
    threads = staging_threads(problem.k, config["staging_threads"])
    staging = config_header({**staging_constants(problem, pipeline), "THREADS": threads})
    cluster = pipeline.splits * pipeline.multicast
    return (
        KernelSpec("stage", staging, threads, shares_sm=config["share_sm"]),
        pipeline_spec(
            "gemm", problem, pipeline, cluster, N=problem.n, BIAS=problem.bias, EVICT=config["evict"]
        ),
    )


def build_hopper_two_pass(problem: LinearProblem, target: Target, **config: Any) -> LinearLauncher:
    pipeline, m = dense_pipeline(problem, config), problem.m
    clusters = ceil_div(m, pipeline.block_m) * ceil_div(problem.n, pipeline.block_n * pipeline.multicast)
    if not pipeline.is_split:
        clusters = min(clusters, target.compute_units * pipeline.resident // pipeline.multicast)
    stage_spec, gemm_spec = two_pass_specs(problem, **config)
    stage, gemm = Launch(stage_spec, m), Launch(gemm_spec, clusters * pipeline.splits * pipeline.multicast)
    rows, scratch = round_up(m, pipeline.block_m), Scratch()
    panels, factors, lifts = scratch.reserve_staged(rows, pipeline)

    def launch(x: torch.Tensor, w: MXFP4Tensor, bias: torch.Tensor | None, out: torch.Tensor) -> None:
        memory = w.data.new_empty(scratch.nbytes)
        base = memory.data_ptr()
        staged = base + panels, base + factors, base + lifts, rows
        stage(x.data_ptr(), *staged)
        bias_address = 0 if bias is None else bias.data_ptr()
        gemm(w.data.data_ptr(), w.scales.data_ptr(), *staged, bias_address, out.data_ptr(), m)

    return launch
