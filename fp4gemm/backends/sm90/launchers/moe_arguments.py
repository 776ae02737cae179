"""The C structs that MoE's kernels take, member for member. Each is an address or a 64-bit count."""

from typing import NamedTuple, Self

import torch

from fp4gemm.format.tensor import MXFP4Tensor
from fp4gemm.problem import MoeOperands


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def words(record: tuple) -> list[int]:
    """A record as it lies in memory."""
    flat: list[int] = []
    for member in record:
        flat += words(member) if isinstance(member, tuple) else (member,)
    return flat


class Weights(NamedTuple):
    pieces: int
    rows: int

    @classmethod
    def of(cls, bank: MXFP4Tensor) -> Self:
        return cls(bank.data.data_ptr(), bank.scales.data_ptr())


class Routing(NamedTuple):
    ids: int
    weights: int
    expert_map: int
    map_length: int
    experts: int
    slots: int

    @classmethod
    def of(cls, operands: MoeOperands) -> Self:
        ids, expert_map = operands.topk_ids, operands.expert_map
        map_length = 0 if expert_map is None else len(expert_map)
        return cls(
            address(ids),
            address(operands.topk_weights),
            address(expert_map),
            map_length,
            operands.down.shape[0],
            ids.numel(),
        )


class PreparedTokens(NamedTuple):
    panels: int
    factors: int
    lifts: int
    rows: int


class Schedule(NamedTuple):
    totals: int
    tiles: int
    row_tokens: int
    row_weights: int
    slot_rows: int
    progress: int


class Intermediate(NamedTuple):
    values: int
    scales: int


class Partials(NamedTuple):
    values: int
    scales: int
    rows: int
    first_column: int
    columns: int


class DownInputs(NamedTuple):
    weights: Weights
    prepared: PreparedTokens
    schedule: Schedule
    bias: int


# The `Arguments` of each kernel.


class MoeSort(NamedTuple):
    x: int
    prepared: PreparedTokens
    schedule: Schedule
    down_factors: int
    routing: Routing
    taken_jobs: int
    tokens: int
    slabs: int


class MoeGateUp(NamedTuple):
    weights: Weights
    prepared: PreparedTokens
    schedule: Schedule
    intermediate: Intermediate
    down_tokens: PreparedTokens
    bias: int
    routing: Routing
    late_blocks: int


class MoePrepare(NamedTuple):
    intermediate: Intermediate
    prepared: PreparedTokens
    schedule: Schedule


class MoeDown(NamedTuple):
    inputs: DownInputs
    sums: int
    y: int
    tokens: int


class MoeDownRows(NamedTuple):
    inputs: DownInputs
    partials: Partials
    taken_jobs: int


class MoeSumRows(NamedTuple):
    partials: Partials
    slot_rows: int
    y: int
    tokens: int


class SlotGateUp(NamedTuple):
    weights: Weights
    x: int
    bias: int
    routing: Routing
    projected: int


class SlotDown(NamedTuple):
    weights: Weights
    projected: int
    bias: int
    routing: Routing
    y: int
