"""The communication round a sharded layer. Each is called with the layer's `compute` and its inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

Compute = Callable[..., Tensor]


class _NoGradient(torch.autograd.Function):
    """Ties a result to its inputs, so that `backward` raises where it would have missed other ranks."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, *inputs: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise NotImplementedError("parallel MXFP4 layers have no gradients; run them under torch.no_grad()")


@dataclass
class Collective:
    """No communication: the result stays on this rank."""

    mesh: DeviceMesh

    def __call__(self, compute: Compute, *inputs: Tensor) -> Tensor:
        with torch.no_grad():
            result = self.run(compute, *inputs)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
            return _NoGradient.apply(result, *inputs)
        return result

    def run(self, compute: Compute, *inputs: Tensor) -> Tensor:
        return compute(*inputs)


@dataclass
class SumOverRanks(Collective):
    """Adds up the ranks' results. With `columns`, the input is whole and this rank reads only those."""

    columns: slice | None = None
    width: int = 0

    def run(self, compute: Compute, *inputs: Tensor) -> Tensor:
        x, *routing = inputs
        if self.columns is not None:
            if x.shape[-1] != self.width:
                raise ValueError(f"x has shape {list(x.shape)}; it must be [..., {self.width}]")
            x = x[..., self.columns]
        partial = compute(x, *routing)
        dist.all_reduce(partial, group=self.mesh.get_group())
        return partial


@dataclass
class GatherColumns(Collective):
    widths: list[int]

    def run(self, compute: Compute, *inputs: Tensor) -> Tensor:
        own = compute(*inputs)
        padded = torch.nn.functional.pad(own, (0, max(self.widths) - own.shape[-1]))
        parts = [torch.empty_like(padded) for _ in self.widths]
        dist.all_gather(parts, padded, group=self.mesh.get_group())
        return torch.cat([part[..., :width] for part, width in zip(parts, self.widths, strict=True)], -1)


@dataclass
class SendToExperts(Collective):
    """Sends each token once to every rank that holds one of its experts, and adds up what comes back."""

    shares: list[slice]

    def run(self, compute: Compute, *inputs: Tensor) -> Tensor:
        x, ids, weights = (tensor.reshape(-1, tensor.shape[-1]) for tensor in inputs)
        wanted = torch.stack([((ids >= share.start) & (ids < share.stop)).any(1) for share in self.shares])
        tokens, counts, each = wanted.nonzero()[:, 1], wanted.sum(1), [1] * len(self.shares)
        sent, received = counts.tolist(), self._exchange(counts, each, each).tolist()

        arrived = [self._exchange(tensor[tokens], sent, received) for tensor in (x, ids, weights)]
        returned = self._exchange(compute(*arrived), received, sent)
        total = x.new_zeros(x.shape, dtype=torch.float32)
        # Rank by rank no token repeats, so the order of the sum is fixed.
        for rows, part in zip(tokens.split(sent), returned.split(sent), strict=True):
            total.index_add_(0, rows, part.float())
        return total.to(x.dtype).view(inputs[0].shape)

    def _exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=self.mesh.get_group())
        return arrived
