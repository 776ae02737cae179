"""Remembering launches' estimates. A tuner's candidates share most of a MoE call's launches."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from fp4gemm.sim.clock.estimate import KernelEstimate, estimate_launch
from fp4gemm.sim.clock.records import Trace
from fp4gemm.sim.clock.trace import trace_launch
from fp4gemm.sim.clock.walk import is_table
from fp4gemm.sim.dispatch import Argument, Dispatch

_MOST_LAUNCHES = 512


class _Known(NamedTuple):
    trace: Trace
    estimate: KernelEstimate
    # By device address: the tables that it read, as it found them, and those that it wrote, as it left them.
    read: dict[int, torch.Tensor]
    written: dict[int, torch.Tensor]


class LaunchMemo:
    """The same code, arguments and contents of the tables read give the same estimate, and the same tables.

    A written table is restored whole. So this is only for calls in which one launch fills each table, and
    with no atomics.
    """

    def __init__(self) -> None:
        self._known: dict[Hashable, _Known] = {}

    def estimate(self, dispatch: Dispatch, arguments: Sequence[Argument]) -> tuple[Trace, KernelEstimate]:
        key = dispatch.kernel, dispatch.record.grid, dispatch.record.resources.lds_bytes, dispatch.block
        signature = (*key, *(_signature(each.value) for each in arguments))
        tables = {address: tensor for address, tensor in dispatch.tensors.items() if is_table(tensor)}
        known = self._known.pop(signature, None)
        if known and all(tables[address].equal(contents) for address, contents in known.read.items()):
            for address, contents in known.written.items():
                tables[address].copy_(contents)
        else:
            known = _first_estimate(dispatch, tables)
        self._known[signature] = known
        if len(self._known) > _MOST_LAUNCHES:
            del self._known[next(iter(self._known))]
        return known.trace, known.estimate


def _signature(value: torch.Tensor | bytes) -> Hashable:
    if isinstance(value, bytes):
        return value
    return value.shape, value.stride(), value.dtype, value.data_ptr() % 64


def _first_estimate(dispatch: Dispatch, tables: dict[int, torch.Tensor]) -> _Known:
    before = {address: table.clone() for address, table in tables.items()}
    trace = trace_launch(dispatch, keep_tables=False)
    traffic = {region.base: region.traffic for region in dispatch.memory.regions.values() if region.traffic}
    read = {address: before[address] for address in tables if traffic[address].read_by_width}
    written = {address: table.clone() for address, table in tables.items() if traffic[address].written}
    return _Known(trace, estimate_launch(trace), read, written)
