"""What each of `two_stage`'s kernels is compiled for."""

from collections.abc import Mapping
from typing import Any

from fp4gemm.backends.sm90.compiler import config_header
from fp4gemm.backends.sm90.geometry.moe import (
    SORT_THREADS,
    PrepareBlock,
    SortBlock,
    down_pipeline,
    gate_up_pipeline,
    gate_up_prepares,
)
from fp4gemm.backends.sm90.launchers.shared_specs import (
    activation_constants,
    pipeline_spec,
    routing_constants,
    token_constants,
)
from fp4gemm.backends.sm90.runtime import KernelSpec
from fp4gemm.format.layouts import round_up
from fp4gemm.problem import MoeProblem

Config = Mapping[str, Any]
SUMMING_THREADS = 256
_MOST_UNORDERED_TOKENS = 64  # a smaller tile gains less from row_order.cuh than the sort loses


def two_stage_specs(problem: MoeProblem, **config: Any) -> list[KernelSpec]:
    prepares = gate_up_prepares(gate_up_pipeline(problem, config))
    hand_over = {"PREPARES": prepares, "OVERLAP": config["overlap"], "DOWN_ROWS": config["down"] == "rows"}
    return [
        _sort_spec(problem, config, hand_over),
        _gate_up_spec(problem, config, hand_over),
        *([] if prepares else [_prepare_spec(problem, config)]),
        *_down_specs(problem, config, hand_over),
    ]


def gate_up_cluster(config: Config) -> int:
    """SMs must come free in pairs for the down kernel's pairs. One left waiting would double its time."""
    return 2 if config["overlap"] and config["down_turns"] == 2 else 1


def _shares_sm(config: Config) -> bool:
    """Few tokens gain by the GEMM's early start. Many need L1's room for their loads in flight."""
    return config["down"] == "sums"


def _sort_spec(problem: MoeProblem, config: Config, hand_over: Config) -> KernelSpec:
    block = SortBlock.of(problem, config)
    constants = {
        **token_constants(problem, gate_up_pipeline(problem, config)),
        **routing_constants(problem),
        **hand_over,
        "THREADS": SORT_THREADS,
        "ROW_THREADS": block.row_threads,
        "BLOCK_M": config["block_m"],
        "EXPERTS": problem.experts,
        "TOP_K": problem.top_k,
        "SPARSE": problem.sparsity > 1 or problem.padded,
        "OWN_EXPERTS": block.own_experts,
        "INTERLEAVES": config["shared_sums"] and config["block_m"] > _MOST_UNORDERED_TOKENS,
    }
    # In steps of 1,024 tokens, so that few sizes of the kernel are loaded.
    shared_bytes = 4 * problem.experts + block.own_experts * round_up(problem.m, 1024) // 4
    return KernelSpec(
        "moe_sort", config_header(constants), SORT_THREADS, shared_bytes, shares_sm=_shares_sm(config)
    )


def _gate_up_spec(problem: MoeProblem, config: Config, hand_over: Config) -> KernelSpec:
    up = gate_up_pipeline(problem, config)
    return pipeline_spec(
        "moe_gate_up",
        problem,
        up,
        gate_up_cluster(config),
        N=problem.activation.projections * problem.n,
        BIAS=problem.gate_up_bias,
        EVICT=config["up_evict"],
        EXCHANGE_TOKENS=up.exchange_tokens,
        LATE_PERCENT=config["late_percent"] if config["overlap"] else 0,
        **hand_over,
        **routing_constants(problem),
        **activation_constants(problem.activation),
    )


def _prepare_spec(problem: MoeProblem, config: Config) -> KernelSpec:
    down = down_pipeline(problem, config)
    block = PrepareBlock.of(problem, down, config["overlap"])
    shape = {"THREADS": block.threads, "ROW_THREADS": block.row_threads, "RESIDENT_BLOCKS": block.resident}
    constants = {**token_constants(problem, down), **shape, "OVERLAP": config["overlap"]}
    return KernelSpec("moe_prepare", config_header(constants), block.threads, shares_sm=_shares_sm(config))


def _down_specs(problem: MoeProblem, config: Config, hand_over: Config) -> list[KernelSpec]:
    down = down_pipeline(problem, config)
    constants = {"N": problem.k, "BIAS": problem.down_bias, "EVICT": config["down_evict"], **hand_over}
    if config["down"] == "sums":
        constants |= {
            "TURNS": config["down_turns"],
            "JOINT_SUMS": config["joint_sums"],
            "SHARED_TOKENS": config["chunk"] if config["shared_sums"] else 0,
        }
        return [pipeline_spec("moe_down", problem, down, config["down_turns"], **constants)]
    partials = {"FP32_PARTIALS": config["fp32_partials"]}
    summing: dict[str, Any] = {
        "N": problem.k,
        "DTYPE": problem.dtype,
        "TOP_K": problem.top_k,
        "THREADS": SUMMING_THREADS,
        "PADDED": problem.padded,
    }
    return [
        pipeline_spec("moe_down_rows", problem, down, 1, **constants, **partials),
        KernelSpec("moe_sum_rows", config_header(summing | partials), SUMMING_THREADS),
    ]
