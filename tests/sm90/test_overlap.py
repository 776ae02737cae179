"""With `overlap`, MoE's launches hand rows to one another while they run. That must change no bit."""

import pytest
import torch

import fp4gemm
from fp4gemm import Choice
from tests.sm90.test_configs import on_hopper, tokens_with_wide_rows, weight_with_wide_rows

pytestmark = [pytest.mark.gpu, on_hopper]
TOKENS, EXPERTS, TOP_K, HIDDEN, INTERMEDIATE = 500, 41, 6, 1120, 544
DOWN_KERNELS = {
    "teams": {"block_m": 32, "down_block_n": 64, "down_teams": 2, "down_turns": 1},
    "shared sums": {"block_m": 96, "down_block_n": 64, "down_teams": 1, "down_turns": 1, "shared_sums": True},
    "joint sums": {"block_m": 64, "down_turns": 2, "joint_sums": True},
    "joint sums of three": {"block_m": 16, "down_turns": 3, "joint_sums": True},
}


def draw_ids(experts):
    """With repeats, and slots that have no expert."""
    return torch.randint(-1, experts, (TOKENS, TOP_K), device="cuda")


@pytest.mark.parametrize("precision", ["a4w4", "a8w4", "a16w4"])
@pytest.mark.parametrize("down", DOWN_KERNELS)
def test_a_graph_gives_the_bits_of_launches_that_wait_whatever_the_load(down, precision):
    shapes = (EXPERTS, 2 * INTERMEDIATE, HIDDEN), (EXPERTS, HIDDEN, INTERMEDIATE)
    x, ids = tokens_with_wide_rows(TOKENS, HIDDEN, torch.bfloat16), draw_ids(EXPERTS)
    banks = [weight_with_wide_rows(*shape).prepare() for shape in shapes]
    operands = x, *banks, torch.rand(TOKENS, TOP_K, device="cuda"), ids

    def call(overlap):
        config = {**DOWN_KERNELS[down], "overlap": overlap, "prepare_sms": 1, "late_percent": 25}
        return fp4gemm.moe(*operands, precision=precision, route=Choice("two_stage", config))

    expected = fp4gemm.moe(*operands, precision=precision, route="torch").double()
    assert (call(True) - expected).norm() / expected.norm() < 2e-3
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = call(True)
    # Each replay finds the rows and counters of other values in its scratch.
    for experts in (*range(EXPERTS, -1, -1), *[EXPERTS] * 20):
        x.copy_(tokens_with_wide_rows(TOKENS, HIDDEN, torch.bfloat16))
        ids.copy_(draw_ids(experts))
        graph.replay()
        assert torch.equal(y, call(False)), experts
