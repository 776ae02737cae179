"""The launcher of `two_stage`: sort and prepare x, gate/up, prepare the intermediate, down and sum."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from fp4gemm.backends.sm90.geometry.moe import (
    SORT_THREADS,
    PrepareBlock,
    SortBlock,
    down_pipeline,
    gate_up_pipeline,
    gate_up_prepares,
    keeps_codes,
)
from fp4gemm.backends.sm90.launchers.moe_arguments import (
    DownInputs,
    Intermediate,
    MoeDown,
    MoeDownRows,
    MoeGateUp,
    MoePrepare,
    MoeSort,
    MoeSumRows,
    Partials,
    PreparedTokens,
    Routing,
    Schedule,
    Weights,
    address,
    words,
)
from fp4gemm.backends.sm90.launchers.shared_specs import Scratch
from fp4gemm.backends.sm90.launchers.two_stage_specs import (
    SUMMING_THREADS,
    Config,
    gate_up_cluster,
    two_stage_specs,
)
from fp4gemm.backends.sm90.layout import STEP
from fp4gemm.backends.sm90.runtime import KernelSpec, Launch
from fp4gemm.format.layouts import ceil_div, round_up
from fp4gemm.format.rounding import BLOCK
from fp4gemm.problem import MoeLauncher, MoeOperands, MoeProblem, build_in_chunks
from fp4gemm.target import Target

_PREPARE_BLOCKS_PER_SM = 8
_SCALED_COLUMNS = 16  # of partials.cuh
# Launches the down GEMM and the sum. Its last arguments are the addresses of the scratch and of y.
_DownAndSum = Callable[[DownInputs, int, int], None]


def build_hopper_two_stage(problem: MoeProblem, target: Target, **config: Any) -> MoeLauncher:
    return build_in_chunks(problem, config["chunk"], lambda chunk: _build_chunk(chunk, target, config))


def _most_rows(problem: MoeProblem, sparsity: int = 1) -> int:
    """Each expert's rows start on a multiple of 8."""
    slots = ceil_div(problem.m * problem.top_k, sparsity)
    return round_up(slots + 7 * min(problem.experts, slots), 8)


def _sums_blocks(problem: MoeProblem, config: Config) -> int:
    return ceil_div(problem.k, config["down_block_n"]) * config["down_turns"]


def _grids(problem: MoeProblem, target: Target, config: Config) -> tuple[int, int]:
    """The blocks of gate/up, and of the launch that prepares its rows."""
    up, down = gate_up_pipeline(problem, config), down_pipeline(problem, config)
    block = PrepareBlock.of(problem, down, config["overlap"])
    sms, cluster = target.compute_units, gate_up_cluster(config)
    gate_up_blocks = sms * up.resident
    prepare_blocks = ceil_div(_most_rows(problem), block.threads // block.row_threads)
    if config["overlap"] and not gate_up_prepares(up):
        prepare_sms = round_up(min(config["prepare_sms"], sms // 4), cluster)
        gate_up_blocks, prepare_blocks = sms - prepare_sms, prepare_sms * block.resident
    elif config["down"] == "sums":  # It starts early, but only once every block before it has started.
        prepare_blocks = min(prepare_blocks, sms * _PREPARE_BLOCKS_PER_SM)
    else:  # A block loops if there are more rows than expected.
        expected = ceil_div(_most_rows(problem, problem.sparsity), block.threads // block.row_threads)
        prepare_blocks = min(prepare_blocks, max(expected, sms * _PREPARE_BLOCKS_PER_SM))
    return gate_up_blocks // cluster * cluster, prepare_blocks


def _build_sums(problem: MoeProblem, config: Config, spec: KernelSpec, scratch: Scratch) -> _DownAndSum:
    copies = 0 if config["shared_sums"] else 1 if config["joint_sums"] else config["down_turns"]
    down, sums = (
        Launch(spec, _sums_blocks(problem, config)),
        scratch.reserve(4 * copies * problem.m * problem.k),
    )
    return lambda inputs, base, y: down(*words(MoeDown(inputs, base + sums, y, problem.m)))


def _build_rows(
    problem: MoeProblem,
    target: Target,
    config: Config,
    specs: list[KernelSpec],
    scratch: Scratch,
    taken_jobs: int,
) -> _DownAndSum:
    """A GEMM and a sum for each slab of columns. They all use one buffer."""
    block_n, fp32, rows = config["down_block_n"], config["fp32_partials"], _most_rows(problem)
    column_tiles = ceil_div(problem.k, block_n)
    count = min(config["down_slabs"], column_tiles)
    slabs = list(itertools.pairwise(index * column_tiles // count * block_n for index in range(count + 1)))
    columns = max(end - first for first, end in slabs)
    values = scratch.reserve((4 if fp32 else 2) * rows * columns)
    scales = scratch.reserve(0 if fp32 else rows * columns // _SCALED_COLUMNS)
    down = Launch(specs[0], target.compute_units)
    chunks = problem.m * columns // (4 if fp32 else 8)
    sum_rows = Launch(specs[1], problem.m if problem.padded else ceil_div(chunks, SUMMING_THREADS))

    def launch(inputs: DownInputs, base: int, y: int) -> None:
        for index, (first, end) in enumerate(slabs):
            partials = Partials(base + values, base + scales, rows, first_column=first, columns=end - first)
            down(*words(MoeDownRows(inputs, partials, base + taken_jobs + 4 * index)))
            sum_rows(*words(MoeSumRows(partials, inputs.schedule.slot_rows, y=y, tokens=problem.m)))

    return launch


def _build_chunk(problem: MoeProblem, target: Target, config: Config) -> MoeLauncher:
    up, down = gate_up_pipeline(problem, config), down_pipeline(problem, config)
    m, slots, rows, scratch = problem.m, problem.m * problem.top_k, _most_rows(problem), Scratch()
    sort_spec, gate_up_spec, *later_specs = two_stage_specs(problem, **config)
    block = SortBlock.of(problem, config)
    token_blocks = ceil_div(m, SORT_THREADS // block.row_threads)
    sort = Launch(sort_spec, ceil_div(problem.experts, block.own_experts) + token_blocks)
    gate_up_blocks, prepare_blocks = _grids(problem, target, config)
    gate_up = Launch(gate_up_spec, gate_up_blocks)
    prepare = None if gate_up_prepares(up) else Launch(later_specs.pop(0), prepare_blocks)
    late_blocks = max(gate_up_blocks - _sums_blocks(problem, config), 0)

    token_rows, padded = round_up(m, 8), round_up(problem.n, STEP)
    schedule_bytes = Schedule(
        totals=8,
        tiles=8 * (min(problem.experts, slots) + slots // up.block_m),
        row_tokens=4 * rows,
        row_weights=4 * rows,
        slot_rows=8 * slots,
        progress=4 * (rows // 8 + 32),
    )
    codes = keeps_codes(problem, down)
    row_bytes = Intermediate(padded // 2, padded // BLOCK) if codes else Intermediate(2 * problem.n, 0)
    token_offsets = scratch.reserve_tokens(token_rows, up)
    schedule_offsets = [scratch.reserve(nbytes) for nbytes in schedule_bytes]
    intermediate_offsets = [scratch.reserve(rows * nbytes if prepare else 0) for nbytes in row_bytes]
    down_token_offsets = scratch.reserve_tokens(rows, down)
    taken_jobs = scratch.reserve(4 * config["down_slabs"])
    if config["down"] == "sums":
        down_and_sum = _build_sums(problem, config, later_specs[0], scratch)
    else:
        down_and_sum = _build_rows(problem, target, config, later_specs, scratch, taken_jobs)

    def launch(operands: MoeOperands, out: torch.Tensor) -> None:
        memory = operands.x.new_empty(scratch.nbytes, dtype=torch.uint8)
        base, routing = memory.data_ptr(), Routing.of(operands)
        tokens = PreparedTokens._make([*(base + offset for offset in token_offsets), token_rows])
        down_tokens = PreparedTokens._make([*(base + offset for offset in down_token_offsets), rows])
        schedule = Schedule._make([base + offset for offset in schedule_offsets])
        intermediate = Intermediate._make([base + offset for offset in intermediate_offsets])
        sorting = MoeSort(
            x=address(operands.x),
            prepared=tokens,
            schedule=schedule,
            down_factors=down_tokens.factors,
            routing=routing,
            taken_jobs=base + taken_jobs,
            tokens=m,
            slabs=config["down_slabs"],
        )
        sort(*words(sorting))
        projecting = MoeGateUp(
            weights=Weights.of(operands.gate_up),
            prepared=tokens,
            schedule=schedule,
            intermediate=intermediate,
            down_tokens=down_tokens,
            bias=address(operands.gate_up_bias),
            routing=routing,
            late_blocks=late_blocks,
        )
        gate_up(*words(projecting))
        if prepare:
            prepare(*words(MoePrepare(intermediate, down_tokens, schedule)))
        inputs = DownInputs(
            Weights.of(operands.down), down_tokens, schedule, bias=address(operands.down_bias)
        )
        down_and_sum(inputs, base, address(out))

    return launch
