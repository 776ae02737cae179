"""The launcher of `two_stage`: sort and stage, gate/up, stage again, down and sum."""

from typing import Any

import torch

from fp4gemm.format.layouts import ceil_div, round_up
from fp4gemm.kernels.hopper.pipelines import moe_pipelines
from fp4gemm.kernels.hopper.runtime import KernelSpec, Launch, config_header
from fp4gemm.kernels.hopper.shared_specs import Scratch, pipeline_spec, staging_constants, staging_threads
from fp4gemm.problem import MoeLauncher, MoeOperands, MoeProblem, build_in_chunks
from fp4gemm.target import Target

WARP_STAGED_K = 2048  # one warp stages a row up to this length
STAGE_BLOCKS_PER_SM = 4


def _row_threads(k: int) -> int:
    return 32 if k <= WARP_STAGED_K else staging_threads(k, 256)


def two_stage_specs(
    problem: MoeProblem, **config: Any
) -> tuple[KernelSpec, KernelSpec, KernelSpec, KernelSpec]:
    up, down = moe_pipelines(problem, config)
    sorting = {
        "THREADS": config["sort_threads"],
        "BLOCK_M": up.block_m,
        "EXPERTS": problem.experts,
        "TOP_K": problem.top_k,
        "IDS": problem.topk_ids,
        "WEIGHTS": problem.topk_weights,
        "EXPERT_MAP": problem.expert_map,
    }
    # In steps of 1,024 tokens, so that few sizes of the kernel are loaded.
    bitmap_bytes = config["sort_threads"] // 32 * round_up(problem.m, 1024) // 4
    sort_config = config_header({**staging_constants(problem, up), **sorting})
    activation = {
        "ALPHA": problem.activation.alpha,
        "HAS_LIMIT": problem.activation.limit is not None,
        "LIMIT": problem.activation.limit or 0.0,
        "UP_OFFSET": problem.activation.up_offset,
    }
    row_threads = _row_threads(problem.n)
    threads = 256 if row_threads == 32 else row_threads
    stage_config = config_header(
        {**staging_constants(problem, down), "THREADS": threads, "ROW_THREADS": row_threads}
    )
    turns = config["down_turns"]
    return (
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
            1,
            N=2 * problem.n,
            BIAS=problem.gate_up_bias,
            EVICT=config["up_evict"],
            **activation,
        ),
        KernelSpec("moe_stage", stage_config, threads, starts_early=True, shares_sm=True),
        pipeline_spec(
            "moe_down",
            problem,
            down,
            turns,
            N=problem.k,
            BIAS=problem.down_bias,
            EVICT=config["down_evict"],
            TURNS=turns,
        ),
    )


def build_hopper_two_stage(problem: MoeProblem, target: Target, **config: Any) -> MoeLauncher:
    return build_in_chunks(problem, config["chunk"], lambda chunk: _build_chunk(chunk, target, config))


def _build_chunk(problem: MoeProblem, target: Target, config: dict[str, Any]) -> MoeLauncher:
    up, down = moe_pipelines(problem, config)
    m, inter, hidden, turns = problem.m, problem.n, problem.k, config["down_turns"]
    slots = m * problem.top_k
    active_experts = min(problem.experts, slots)
    token_rows, rows = round_up(m, 8), round_up(slots + 7 * active_experts, 8)
    tiles = active_experts + slots // up.block_m

    sort_spec, gate_up_spec, stage_spec, down_spec = two_stage_specs(problem, **config)
    rows_at_once = stage_spec.threads // _row_threads(inter)
    sort = Launch(sort_spec, ceil_div(problem.experts, sort_spec.threads // 32) + m)
    gate_up = Launch(gate_up_spec, target.compute_units * up.resident)
    stage = Launch(stage_spec, min(ceil_div(rows, rows_at_once), target.compute_units * STAGE_BLOCKS_PER_SM))
    down_and_sum = Launch(down_spec, ceil_div(hidden, down.block_n) * turns)

    scratch = Scratch()
    intermediate_bytes = (inter // 2, inter // 32) if problem.precision == "a4w4" else (2 * inter, 0)
    buffers = (
        scratch.reserve_staged(token_rows, up),
        [scratch.reserve(nbytes) for nbytes in (8, 8 * tiles, 4 * rows, 4 * rows)],
        [scratch.reserve(rows * nbytes) for nbytes in intermediate_bytes],
        scratch.reserve_staged(rows, down),
        [scratch.reserve(4 * turns * m * hidden)],
    )

    def launch(operands: MoeOperands, out: torch.Tensor) -> None:
        x, w1, w2, weights, ids, bias1, bias2, expert_map = operands
        memory = w1.data.new_empty(scratch.nbytes)
        base = memory.data_ptr()
        tokens, schedule, intermediate, staged, sums = (
            [base + offset for offset in part] for part in buffers
        )
        map_length = 0 if expert_map is None else len(expert_map)
        sort(
            x.data_ptr(), *tokens, token_rows, *schedule, *_addresses(ids, weights, expert_map), map_length, m
        )
        gate_up(
            *_addresses(w1.data, w1.scales), *tokens, token_rows, *schedule, *intermediate, *_addresses(bias1)
        )
        stage(*intermediate, *staged, rows, *schedule)
        down_and_sum(
            *_addresses(w2.data, w2.scales),
            *staged,
            rows,
            *schedule,
            *_addresses(bias2),
            *sums,
            out.data_ptr(),
            m,
        )

    return launch


def _addresses(*tensors: torch.Tensor | None) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
