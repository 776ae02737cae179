"""Ways to count what the kernels execute and read."""

from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch

import fp4gemm
from fp4gemm.backends.gfx950.kernels.specs import Tiling


@contextmanager
def software_quantiser():
    """The same tiles, loads and MFMAs, with the portable form's arithmetic in place of the conversion."""
    quantizer = Tiling.quantizer
    try:
        with mock.patch.object(Tiling, "quantizer", lambda *args: quantizer(*args)._replace(hardware=False)):
            fp4gemm.reload_routes()
            yield
    finally:
        fp4gemm.reload_routes()


def simulate_linear(x, w):
    with fp4gemm.sim.gfx950() as run:
        return fp4gemm.linear(x, w), run


def benchmark_routing(tokens, experts, top_k=9):
    """Distinct routed experts, then the shared one."""
    routed = torch.rand(tokens, experts - 1).topk(top_k - 1).indices
    return torch.cat([routed, torch.full((tokens, 1), experts - 1)], 1)


def token_tiles(ids, choice):
    return (ids.flatten().bincount() / choice.config["busy_block_m"]).ceil().sum().int().item()


class Reads(NamedTuple):
    weights: int
    other: int


def moe_traffic(operands, choice):
    """The output, the number of token tiles, the bytes that lanes load, and the distinct ones among them."""
    _, gate_up, down, _, ids = operands
    with fp4gemm.sim.gfx950() as run:
        y = fp4gemm.moe(*operands, route=choice)

    def reads(count):
        weights = sum(count(part) for bank in (gate_up, down) for part in (bank.data, bank.scales))
        return Reads(weights, count() - weights)

    return y, token_tiles(ids, choice), reads(run.bytes_read), reads(run.distinct_bytes_read)


def expert_bytes(inter, hidden):
    return 3 * inter * hidden * 17 // 32
