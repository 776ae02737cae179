"""Styles for torch's `parallelize_module`. Each cuts a layer's bytes in place, with no requantising."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ParallelStyle

from fp4gemm.format.layouts import ceil_div
from fp4gemm.format.rounding import BLOCK
from fp4gemm.format.tensor import MXFP4Tensor
from fp4gemm.nn.collectives import Collective, GatherColumns, SendToExperts, SumOverRanks
from fp4gemm.nn.modules import MXFP4Experts, MXFP4Linear
from fp4gemm.nn.packed import PackedModule


def shares(name: str, size: int, ranks: int, unit: int = BLOCK) -> list[slice]:
    """Each rank's part of a dimension, in whole units. The first ranks take what does not divide."""
    units = ceil_div(size, unit)
    if units < ranks:
        raise ValueError(f"{name} is {size}; cut in units of {unit} it cannot go round {ranks} ranks")
    each, spare = divmod(units, ranks)
    cuts = [min(size, unit * (rank * each + min(rank, spare))) for rank in range(ranks + 1)]
    return [slice(start, stop) for start, stop in pairwise(cuts)]


class _Style(ParallelStyle):
    takes: type[PackedModule]

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        style = type(self).__name__
        if not isinstance(module, self.takes):
            raise TypeError(
                f"{style} shards an {self.takes.__name__}, and was given a {type(module).__name__}"
            )
        if module.collective is not None:
            raise ValueError(f"{style} was given a layer that is already sharded")
        if device_mesh.ndim != 1:
            raise ValueError(f"the mesh has {device_mesh.ndim} dimensions; pass one, such as mesh['tp']")
        module.collective = self.shard(module, device_mesh)
        return module

    def shard(self, layer: Any, mesh: DeviceMesh) -> Collective:
        """Leaves this rank's share in the layer, and returns the communication that goes with it."""
        raise NotImplementedError


@dataclass(kw_only=True)
class ColumnParallel(_Style):
    """Cuts an `MXFP4Linear`'s outputs on multiples of `unit`. Every rank is given the whole input.

    A rank returns its own columns, as `RowParallel` with that unit takes them, or all with `gather_output`.
    """

    unit: int = BLOCK
    gather_output: bool = False
    takes = MXFP4Linear

    def __post_init__(self) -> None:
        _check_unit(self.unit, 1)

    def shard(self, layer: MXFP4Linear, mesh: DeviceMesh) -> Collective:
        parts = shares("out_features", layer.out_features, mesh.size(), self.unit)
        rows = parts[mesh.get_local_rank()]
        _keep_rows(layer, "weight", "bias", rows)
        widths = [part.stop - part.start for part in parts]
        return GatherColumns(mesh, widths) if self.gather_output else Collective(mesh)


@dataclass(kw_only=True)
class RowParallel(_Style):
    """Cuts an `MXFP4Linear`'s inputs on multiples of `unit`. Every rank returns the sum, with one bias.

    A rank is given its own columns of the input, or the whole input with `split_input`.
    """

    unit: int = BLOCK
    split_input: bool = False
    takes = MXFP4Linear

    def __post_init__(self) -> None:
        _check_unit(self.unit, BLOCK)

    def shard(self, layer: MXFP4Linear, mesh: DeviceMesh) -> Collective:
        width = layer.in_features
        columns = shares("in_features", width, mesh.size(), self.unit)[mesh.get_local_rank()]
        _keep_columns(layer, "weight", "bias", columns)
        return SumOverRanks(mesh, columns if self.split_input else None, width)


class TensorParallelExperts(_Style):
    """Cuts every expert's intermediate on 32-element blocks. Every rank is given, and returns, all tokens."""

    takes = MXFP4Experts

    def shard(self, layer: MXFP4Experts, mesh: DeviceMesh) -> Collective:
        inter = layer.down.shape[2]
        part = shares("the intermediate size", inter, mesh.size())[mesh.get_local_rank()]
        gate_rows = torch.arange(part.start, part.stop, device=layer.down.device)
        rows = torch.cat([gate_rows + inter * each for each in range(layer.activation.projections)])
        _keep_rows(layer, "gate_up", "gate_up_bias", (slice(None), rows))
        _keep_columns(layer, "down", "down_bias", part)
        return SumOverRanks(mesh)


@dataclass(kw_only=True)
class ExpertParallel(_Style):
    """Gives each rank a run of whole experts.

    With `tokens="replicated"` every rank is given, and returns, all tokens. With `tokens="sharded"` each
    rank has its own, perhaps none, and they travel to their experts and back.
    """

    tokens: str = "replicated"
    takes = MXFP4Experts

    def __post_init__(self) -> None:
        if self.tokens not in ("replicated", "sharded"):
            raise ValueError(f"tokens is {self.tokens!r}; it must be 'replicated' or 'sharded'")

    def shard(self, layer: MXFP4Experts, mesh: DeviceMesh) -> Collective:
        parts = shares("the number of experts", layer.num_experts, mesh.size(), 1)
        own = parts[mesh.get_local_rank()]
        expert_map = torch.full((layer.num_experts,), -1, dtype=torch.int32)
        expert_map[own] = torch.arange(own.stop - own.start, dtype=torch.int32)
        _keep_rows(layer, "gate_up", "gate_up_bias", own)
        _keep_rows(layer, "down", "down_bias", own)
        layer.expert_map = expert_map.to(layer.down.device)
        return SendToExperts(mesh, parts) if self.tokens == "sharded" else SumOverRanks(mesh)


def _check_unit(unit: int, multiple: int) -> None:
    if type(unit) is not int or unit < 1 or unit % multiple:
        allowed = "integer" if multiple == 1 else f"multiple of {multiple}"
        raise ValueError(f"unit is {unit!r}; it must be a positive {allowed}")


def _hold_copy(layer: PackedModule, name: str, data: Tensor, scales: Tensor) -> None:
    # A view would keep the whole weight alive.
    layer.hold(name, MXFP4Tensor.from_packed(data, scales, rotation=layer.rotation).clone())


def _keep_rows(layer: PackedModule, name: str, bias_name: str, index: Any) -> None:
    data, scales = layer.held(name).to_packed()
    _hold_copy(layer, name, data[index], scales[index])
    if (bias := getattr(layer, bias_name)) is not None:
        setattr(layer, bias_name, nn.Parameter(bias.detach()[index].clone(), requires_grad=False))


def _keep_columns(layer: PackedModule, name: str, bias_name: str, columns: slice) -> None:
    """The ranks' results are summed, so only the rank with the first columns keeps the bias."""
    data, scales = layer.held(name).to_packed()
    start, stop = columns.start, columns.stop
    _hold_copy(layer, name, data[..., start // 2 : stop // 2], scales[..., start // BLOCK : stop // BLOCK])
    if (bias := getattr(layer, bias_name)) is not None:
        setattr(layer, bias_name, nn.Parameter(bias.detach(), requires_grad=False) if start == 0 else None)
