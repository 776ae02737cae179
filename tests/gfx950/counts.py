"""The tables in docs/gfx950.md: `python -m tests.gfx950.counts`. test_counts.py asserts their bounds."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import torch

import fp4gemm
from fp4gemm import LinearProblem, MoeProblem
from fp4gemm.kernels.triton.specs import Tiling
from tests.gfx950.calls import CONTEST_SHAPES, moe_operands, random_weight

FUSED_SHAPES = CONTEST_SHAPES[:5]
MOE_SHAPES = [(16, 257, 256), (128, 257, 256), (16, 33, 512), (512, 33, 512)]


@contextmanager
def software_quantiser():
    """The same tiles, loads and MFMAs, with the portable form's arithmetic in place of the conversion."""
    quantizer = Tiling.quantizer
    try:
        with mock.patch.object(Tiling, "quantizer", lambda *args: replace(quantizer(*args), hardware=False)):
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


def moe_traffic(operands, choice):
    """The output, the number of token tiles, and the bytes read: of weights, and of everything else."""
    _, gate_up, down, _, ids = operands
    with fp4gemm.sim.gfx950() as run:
        y = fp4gemm.moe(*operands, route=choice)
    tiles = (ids.flatten().bincount() / choice.config["busy_block_m"]).ceil().sum().int().item()
    weights = sum(run.bytes_read(part) for bank in (gate_up, down) for part in (bank.data, bank.scales))
    return y, tiles, weights, run.bytes_read() - weights


def print_tables():
    torch.manual_seed(0)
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

    print(
        "\n| Tokens, E, I | Active experts | Token tiles | Weights read, in experts | MB | Other reads, MB |"
    )
    for tokens, experts, inter in MOE_SHAPES:
        ids = benchmark_routing(tokens, experts)
        choice = fp4gemm.resolve(MoeProblem(tokens, inter, 7168, experts, 9, layout="aiter"), "gfx950")
        _, tiles, weights, other = moe_traffic(moe_operands(ids, experts, inter, 7168), choice)
        counts = f"{weights / (3 * inter * 7168 * 17 // 32):.2f} | {weights / 1e6:.1f} | {other / 1e6:.1f}"
        print(f"| {tokens}, {experts}, {inter} | {len(ids.unique())} | {tiles} | {counts} |", flush=True)


if __name__ == "__main__":
    print_tables()
