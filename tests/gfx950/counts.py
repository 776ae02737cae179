"""The tables in docs/gfx950.md: `python -m tests.gfx950.counts`. test_counts.py asserts their bounds."""

from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch

import fp4gemm
from fp4gemm import LinearProblem
from fp4gemm.backends.gfx950.kernels.specs import Tiling
from fp4gemm.leaderboard.boards import MOE_BOARD
from tests.gfx950.calls import CONTEST_SHAPES, moe_operands, random_weight

FUSED_SHAPES = CONTEST_SHAPES[:5]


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


def print_linear_table():
    print("| M, N, K | Route | VALU | With software quantiser | Ratio | Weight reads | M tiles |")
    for m, n, k in FUSED_SHAPES:
        x, w = torch.randn(m, k).bfloat16(), random_weight(n, k)
        choice, (_, run) = (
            fp4gemm.resolve(LinearProblem(m, n, k, layout="aiter"), "gfx950"),
            simulate_linear(x, w),
        )
        with software_quantiser():
            software = simulate_linear(x, w)[1].instructions.valu
        ours, reads = run.instructions.valu, run.bytes_read(w.data) / w.data.nbytes
        counts = f"{ours:,} | {software:,} | {ours / software:.2f} | {reads:.2f}"
        print(f"| {m}, {n}, {k} | `{choice.route}` | {counts} | {-(-m // choice.config['block_m'])} |")


def print_moe_table():
    print("| Tokens, E, I | Active experts | Token tiles | Weights loaded, in experts ", end="")
    print("| Loaded MB: weights | other | Distinct MB: weights | other |")
    for problem in MOE_BOARD.benchmarks:
        torch.manual_seed(0)
        tokens, experts, inter, hidden = problem.m, problem.experts, problem.n, problem.k
        ids, choice = benchmark_routing(tokens, experts), fp4gemm.resolve(problem, "gfx950")
        _, tiles, loaded, distinct = moe_traffic(moe_operands(ids, experts, inter, hidden), choice)
        counts = f"{len(ids.unique())} | {tiles} | {loaded.weights / expert_bytes(inter, hidden):.2f}"
        megabytes = " | ".join(f"{count / 1e6:.0f}" for count in (*loaded, *distinct))
        print(f"| {tokens}, {experts}, {inter} | {counts} | {megabytes} |", flush=True)


if __name__ == "__main__":
    print_linear_table()
    print()
    print_moe_table()
