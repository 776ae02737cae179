"""Launchers of the dense kernels: `direct`, `split_k`, `one_pass` and `two_pass`."""

from typing import Any

import torch

from fp4gemm.backends.sm90.compiler import config_header
from fp4gemm.backends.sm90.geometry.chip import FRAGMENT_ROWS, WARP_THREADS
from fp4gemm.backends.sm90.geometry.dense import (
    DensePipeline,
    FusedPipeline,
    InPlacePipeline,
    direct_shared_bytes,
    direct_warps,
)
from fp4gemm.backends.sm90.geometry.pipeline import token_threads
from fp4gemm.backends.sm90.launchers.shared_specs import (
    Scratch,
    dense_tile_spec,
    rounding_constants,
    token_constants,
)
from fp4gemm.backends.sm90.runtime import KernelSpec, Launch
from fp4gemm.backends.sm90.tensor_map import panel_map
from fp4gemm.format.layouts import ceil_div, round_up
from fp4gemm.problem import LinearLauncher, LinearOperands, LinearProblem
from fp4gemm.target import Target


def direct_specs(problem: LinearProblem, **config: Any) -> tuple[KernelSpec]:
    constants = {
        **rounding_constants(problem),
        "N": problem.n,
        "K": problem.k,
        "BIAS": problem.bias,
        "BLOCK_M": config["block_m"],
        "WARPS_N": config["block_n"] // FRAGMENT_ROWS,
        "WARPS_K": config["warps_k"],
        "ROUND_STEPS": config["steps"],
        "SPLITS": 1,
        "EVICT": config["evict"],
    }
    threads = WARP_THREADS * direct_warps(config)
    return (KernelSpec("direct", config_header(constants), threads, direct_shared_bytes(config)),)


def split_k_specs(problem: LinearProblem, **config: Any) -> tuple[KernelSpec]:
    return (_gemm_spec("split_k", problem, FusedPipeline.of(problem, problem.k, config), config["evict"]),)


def _gemm_spec(name: str, problem: LinearProblem, pipeline: DensePipeline, evict: bool) -> KernelSpec:
    return dense_tile_spec(name, problem, pipeline, N=problem.n, BIAS=problem.bias, EVICT=evict)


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


def _blocks(problem: LinearProblem, pipeline: DensePipeline, target: Target, narrow_columns: int = 0) -> int:
    wide, narrow = ceil_div(problem.m, pipeline.block_m), ceil_div(problem.m, pipeline.narrow_m)
    tiles = wide * (ceil_div(problem.n, pipeline.block_n) - narrow_columns) + narrow * narrow_columns
    return (
        tiles * pipeline.splits if pipeline.is_split else min(tiles, target.compute_units * pipeline.resident)
    )


def one_pass_specs(problem: LinearProblem, **config: Any) -> tuple[KernelSpec]:
    return (_gemm_spec("one_pass", problem, InPlacePipeline.of(problem, problem.k, config), config["evict"]),)


def build_hopper_one_pass(problem: LinearProblem, target: Target, **config: Any) -> LinearLauncher:
    pipeline, m = InPlacePipeline.of(problem, problem.k, config), problem.m
    narrow_columns = pipeline.narrow_columns(m, problem.n, target.compute_units * pipeline.resident)
    kernel = Launch(*one_pass_specs(problem, **config), _blocks(problem, pipeline, target, narrow_columns))
    map_at, narrow_map_at = (panel_map(m, problem.k, rows) for rows in (pipeline.block_m, pipeline.narrow_m))

    def launch(operands: LinearOperands, out: torch.Tensor) -> None:
        x, w, bias = operands
        bias_address = 0 if bias is None else bias.data_ptr()
        words = w.data.data_ptr(), w.scales.data_ptr(), bias_address, out.data_ptr(), m, narrow_columns
        wide_map = map_at(x.data_ptr())
        # The maps' alignment pads the arguments to a multiple of eight words.
        kernel(*wide_map, *(narrow_map_at(x.data_ptr()) if narrow_columns else wide_map), *words, 0, 0)

    return launch


def two_pass_specs(problem: LinearProblem, **config: Any) -> tuple[KernelSpec, KernelSpec]:
    pipeline = DensePipeline.of(problem, problem.k, config)
    threads = token_threads(problem.k, config["staging_threads"])
    constants = config_header({**token_constants(problem, pipeline), "THREADS": threads})
    prepare = KernelSpec("prepare_tokens", constants, threads, shares_sm=config["share_sm"])
    return prepare, _gemm_spec("gemm", problem, pipeline, config["evict"])


def build_hopper_two_pass(problem: LinearProblem, target: Target, **config: Any) -> LinearLauncher:
    pipeline, m = DensePipeline.of(problem, problem.k, config), problem.m
    prepare_spec, gemm_spec = two_pass_specs(problem, **config)
    prepare, gemm = Launch(prepare_spec, m), Launch(gemm_spec, _blocks(problem, pipeline, target))
    rows, scratch = round_up(m, pipeline.block_m), Scratch()
    panels, factors, lifts = scratch.reserve_tokens(rows, pipeline)

    def launch(operands: LinearOperands, out: torch.Tensor) -> None:
        x, w, bias = operands
        memory = w.data.new_empty(scratch.nbytes)
        base = memory.data_ptr()
        prepared = base + panels, base + factors, base + lifts, rows
        prepare(x.data_ptr(), *prepared)
        bias_address = 0 if bias is None else bias.data_ptr()
        gemm(w.data.data_ptr(), w.scales.data_ptr(), *prepared, bias_address, out.data_ptr(), m)

    return launch
