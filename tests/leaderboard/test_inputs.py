"""Our tuples against those that the boards' own `generate_input` made, and submission.py on both."""

from dataclasses import replace

import pytest
import torch

from fp4gemm.tools.leaderboard.boards import GEMM_BOARD, MOE_BOARD, cut_down
from fp4gemm.tools.leaderboard.inputs import draw_trial
from submission import custom_kernel
from tests.leaderboard.golden_tuples import GOLDEN_FILES, golden_trial

CPU = torch.device("cpu")


def outline(data):
    return [(item.shape, item.dtype) if isinstance(item, torch.Tensor) else item for item in data]


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("gemm2", replace(GEMM_BOARD.tests[0], m=7, n=32, k=320)),
        ("moe0", replace(MOE_BOARD.tests[0], m=6, n=256, k=256, experts=3, top_k=2)),
    ],
)
def test_a_drawn_tuple_looks_like_the_boards(name, problem):
    assert outline(draw_trial(problem, CPU, 0).data) == outline(golden_trial(name)[0])


def test_moe_inputs_follow_the_boards_distributions():
    problem = replace(MOE_BOARD.tests[0], m=64, n=256, k=512, experts=5, top_k=3)
    data = draw_trial(problem, CPU, 0).data
    weights, ids = data[9:11]
    assert (ids[:, -1] == 4).all() and (weights[:, -1] == 1).all()
    assert (ids[:, :2] < 4).all() and (ids[:, 0] != ids[:, 1]).all()
    assert (weights[:, :2].sum(1) < 1).all()
    # A bank's spread is one over the root of its fan-in, as in the golden banks, whose fan-in is 256.
    golden = golden_trial("moe0")[0]
    assert data[4].float().mean().item() == pytest.approx(golden[4].float().mean().item(), rel=0.03)
    assert data[3].float().mean().item() == pytest.approx(golden[3].float().mean().item() / 2**0.5, rel=0.1)
    assert data[5].is_shuffled and data[6].is_shuffled


@pytest.mark.parametrize("board", [GEMM_BOARD, MOE_BOARD], ids=lambda board: board.key)
def test_a_seed_fixes_every_tensor_and_another_changes_it(board):
    first, again, other = (draw_trial(cut_down(board.tests[-1]), CPU, seed).data for seed in (1, 1, 2))
    for tensors in zip(first[:11], again[:11], other[:11], strict=True):
        a, b, c = (tensor.view(torch.uint8) for tensor in tensors)
        assert torch.equal(a, b) and not torch.equal(a, c)


@pytest.mark.parametrize("name", [*GOLDEN_FILES["gemm"], *GOLDEN_FILES["moe"]])
def test_the_top_level_submission_matches_golden(name):
    data, expected = golden_trial(name)
    torch.testing.assert_close(custom_kernel(data), expected, rtol=2**-7, atol=1e-5)


def test_the_top_level_submission_refuses_another_boards_tuple():
    with pytest.raises(ValueError, match="data has 3 items"):
        custom_kernel((1, 2, 3))
