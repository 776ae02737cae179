"""The launcher of `two_stage`: sort and prepare x, gate/up, prepare the intermediate, down and sum."""

from dataclasses import replace
from typing import Any

import torch

from fp4gemm.activation import GELU_CUBIC, GELU_LINEAR, PLAIN_SWIGLU, Activation, GeGLU, SwiGLU
from fp4gemm.backends.sm90.compiler import config_header
from fp4gemm.backends.sm90.geometry.moe import (
    PrepareBlock,
    down_pipeline,
    gate_up_pipeline,
    gate_up_prepares,
    keeps_codes,
)
from fp4gemm.backends.sm90.geometry.pipeline import Pipeline
from fp4gemm.backends.sm90.launchers.shared_specs import (
    Scratch,
    pipeline_spec,
    token_constants,
)
from fp4gemm.backends.sm90.layout import STEP
from fp4gemm.backends.sm90.runtime import KernelSpec, Launch
from fp4gemm.format.layouts import ceil_div, round_up
from fp4gemm.format.rounding import BLOCK
from fp4gemm.problem import MoeLauncher, MoeOperands, MoeProblem, build_in_chunks
from fp4gemm.target import Target

SORTING_BLOCKS = 16  # at least, if there are experts enough: each scatters its own rows
PREPARE_BLOCKS_PER_SM = 8
MOST_UNORDERED_TOKENS = 64  # a smaller tile gains less from row_order.cuh than the sort loses
SCALED_COLUMNS = 16  # of partials.cuh


def _own_experts(problem: MoeProblem, config: dict[str, Any]) -> int:
    """The experts of a sorting block, each of which takes a warp."""
    return min(config["sort_threads"] // 32, ceil_div(problem.experts, SORTING_BLOCKS))


def _prepare_spec(problem: MoeProblem, down: Pipeline, overlap: bool) -> KernelSpec:
    block = PrepareBlock.of(problem, down, overlap)
    shape = {"THREADS": block.threads, "ROW_THREADS": block.row_threads, "RESIDENT_BLOCKS": block.resident}
    constants = {**token_constants(problem, down), **shape, "OVERLAP": overlap}
    return KernelSpec("moe_prepare", config_header(constants), block.threads, shares_sm=True)


def _gate_up_cluster(config: dict[str, Any]) -> int:
    """SMs must come free in pairs for the down kernel's pairs. One left waiting would double its time."""
    return 2 if config["overlap"] and config["down_turns"] == 2 else 1


def two_stage_specs(problem: MoeProblem, **config: Any) -> tuple[KernelSpec, ...]:
    up, down = gate_up_pipeline(problem, config), down_pipeline(problem, config)
    prepares = gate_up_prepares(up)
    hand_over = {"PREPARES": prepares, "OVERLAP": config["overlap"]}
    routing = {"IDS": problem.topk_ids, "EXPERT_MAP": problem.expert_map}
    sorting = {
        **routing,
        "THREADS": config["sort_threads"],
        "BLOCK_M": up.block_m,
        "EXPERTS": problem.experts,
        "TOP_K": problem.top_k,
        "OWN_EXPERTS": _own_experts(problem, config),
        "WEIGHTS": problem.topk_weights,
        "DOWN_ROWS": config["down_turns"] == 0,
        "INTERLEAVES": config["shared_sums"] and up.block_m > MOST_UNORDERED_TOKENS,
        **hand_over,
    }
    # In steps of 1,024 tokens, so that few sizes of the kernel are loaded.
    bitmap_bytes = _own_experts(problem, config) * round_up(problem.m, 1024) // 4
    sort_config = config_header({**token_constants(problem, up), **sorting})
    specs = [
        KernelSpec(
            "moe_sort",
            sort_config,
            config["sort_threads"],
            4 * problem.experts + bitmap_bytes,
            shares_sm=True,
        ),
        pipeline_spec(
            "moe_gate_up",
            problem,
            up,
            _gate_up_cluster(config),
            N=problem.activation.projections * problem.n,
            BIAS=problem.gate_up_bias,
            EVICT=config["up_evict"],
            EXCHANGE_TOKENS=up.exchange_tokens,
            PREFETCH_KB=config["prefetch_kb"],
            LATE_PERCENT=config["late_percent"] if config["overlap"] else 0,
            **hand_over,
            **routing,
            **_activation_constants(problem.activation),
        ),
        *([] if prepares else [_prepare_spec(problem, down, config["overlap"])]),
        _down_spec(problem, down, config, **hand_over),
    ]
    # One launch waits for all before it. Those from there on can read the schedule as soon as they start.
    ordered = 1 if config["overlap"] else 2
    specs[ordered] = replace(specs[ordered], starts_early=False)
    return tuple(specs)


def _activation_constants(activation: Activation) -> dict[str, Any]:
    swiglu = activation if isinstance(activation, SwiGLU) else PLAIN_SWIGLU
    return {
        "GATED": activation.projections == 2,
        "GELU": isinstance(activation, GeGLU),
        "GELU_LINEAR": GELU_LINEAR,
        "GELU_CUBIC": GELU_CUBIC,
        "ALPHA": swiglu.alpha,
        "HAS_LIMIT": swiglu.limit is not None,
        "LIMIT": swiglu.limit or 0.0,
        "UP_OFFSET": swiglu.up_offset,
    }


def _down_spec(problem: MoeProblem, down: Pipeline, config: dict[str, Any], **constants: Any) -> KernelSpec:
    constants |= {"N": problem.k, "BIAS": problem.down_bias, "EVICT": config["down_evict"]}
    if turns := config["down_turns"]:
        constants |= {
            "TURNS": turns,
            "JOINT_SUMS": config["joint_sums"],
            "SHARED_TOKENS": config["chunk"] if config["shared_sums"] else 0,
        }
        return pipeline_spec("moe_down", problem, down, turns, **constants)
    slabs = min(config["down_slabs"], ceil_div(problem.k, down.block_n))
    constants |= {"TOP_K": problem.top_k, "SLABS": slabs, "FP32_PARTIALS": config["fp32_partials"]}
    return replace(pipeline_spec("moe_down_rows", problem, down, 1, **constants), cooperative=True)


def build_hopper_two_stage(problem: MoeProblem, target: Target, **config: Any) -> MoeLauncher:
    return build_in_chunks(problem, config["chunk"], lambda chunk: _build_chunk(chunk, target, config))


def _grids(problem: MoeProblem, target: Target, config: dict[str, Any], rows: int) -> tuple[int, int, int]:
    """The blocks of gate/up, of the launch that prepares its rows, and of down."""
    up, down = gate_up_pipeline(problem, config), down_pipeline(problem, config)
    block = PrepareBlock.of(problem, down, config["overlap"])
    sms, turns, cluster = target.compute_units, config["down_turns"], _gate_up_cluster(config)
    gate_up_blocks, prepare_blocks = sms * up.resident, ceil_div(rows, block.threads // block.row_threads)
    if config["overlap"] and not gate_up_prepares(up):
        prepare_sms = round_up(min(config["prepare_sms"], sms // 4), cluster)
        gate_up_blocks, prepare_blocks = sms - prepare_sms, prepare_sms * block.resident
    elif turns:  # The down kernel starts early, but only once every block before it has started.
        prepare_blocks = min(prepare_blocks, sms * PREPARE_BLOCKS_PER_SM)
    down_blocks = ceil_div(problem.k, down.block_n) * turns if turns else sms * down.resident
    return gate_up_blocks // cluster * cluster, prepare_blocks, down_blocks


def _build_chunk(problem: MoeProblem, target: Target, config: dict[str, Any]) -> MoeLauncher:
    up, down = gate_up_pipeline(problem, config), down_pipeline(problem, config)
    m, inter, hidden, turns = problem.m, problem.n, problem.k, config["down_turns"]
    slots = m * problem.top_k
    active_experts = min(problem.experts, slots)
    token_rows, rows = round_up(m, 8), round_up(slots + 7 * active_experts, 8)
    tiles = active_experts + slots // up.block_m

    sort_spec, gate_up_spec, *prepare_specs, down_spec = two_stage_specs(problem, **config)
    sort = Launch(sort_spec, ceil_div(problem.experts, _own_experts(problem, config)) + m)
    gate_up_blocks, prepare_blocks, down_blocks = _grids(problem, target, config, rows)
    gate_up, down_and_sum = Launch(gate_up_spec, gate_up_blocks), Launch(down_spec, down_blocks)
    prepare = Launch(prepare_specs[0], prepare_blocks) if prepare_specs else None
    late_blocks = max(gate_up_blocks - down_blocks, 0)

    scratch = Scratch()
    slab_columns = round_up(ceil_div(hidden, config["down_slabs"]), down.block_n)
    results = rows * slab_columns
    partial_bytes = (4 * results, 0) if config["fp32_partials"] else (2 * results, results // SCALED_COLUMNS)
    sum_bytes = 0 if config["shared_sums"] else 4 * (1 if config["joint_sums"] else turns) * m * hidden
    padded = round_up(inter, STEP)
    intermediate_bytes = (padded // 2, padded // BLOCK) if keeps_codes(problem, down) else (2 * inter, 0)
    schedule_bytes = 12, 8 * tiles, 4 * rows, 4 * rows, 8 * slots, 4 * (rows // 8 + 32)
    buffers = (
        scratch.reserve_tokens(token_rows, up),
        [scratch.reserve(nbytes) for nbytes in schedule_bytes],
        [scratch.reserve(rows * nbytes if prepare else 0) for nbytes in intermediate_bytes],
        scratch.reserve_tokens(rows, down),
        [scratch.reserve(nbytes) for nbytes in ((sum_bytes,) if turns else partial_bytes)],
    )

    def launch(operands: MoeOperands, out: torch.Tensor) -> None:
        x, w1, w2, weights, ids, bias1, bias2, expert_map = operands
        memory = w1.data.new_empty(scratch.nbytes)
        base = memory.data_ptr()
        tokens, schedule, intermediate, prepared, sums = (
            [base + offset for offset in part] for part in buffers
        )
        map_length = 0 if expert_map is None else len(expert_map)
        tokens, prepared, down_factors = [*tokens, token_rows], [*prepared, rows], prepared[1]
        routing = *_addresses(ids, expert_map), map_length, problem.experts, slots
        sort(x.data_ptr(), *tokens, *schedule, down_factors, *routing, weights.data_ptr(), m)
        gate_up(
            *_addresses(w1.data, w1.scales),
            *(*tokens, *schedule, *intermediate, *prepared),
            *_addresses(bias1),
            *routing,
            late_blocks,
        )
        if prepare:
            prepare(*intermediate, *prepared, *schedule)
        down_and_sum(
            *_addresses(w2.data, w2.scales),
            *prepared,
            *schedule,
            *_addresses(bias2),
            *sums,
            out.data_ptr(),
            m,
        )

    return launch


def _addresses(*tensors: torch.Tensor | None) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
