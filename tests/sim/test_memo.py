"""A launch that was estimated before is not walked again, and that changes no estimate."""

from unittest import mock

import pytest
import torch

from fp4gemm import Choice, MoeProblem
from fp4gemm.sim.clock import memo
from fp4gemm.tools.estimate import calls

pytestmark = pytest.mark.sim
PROBLEM = MoeProblem(40, 128, 256, 8, 2, layout="aiter")
EVEN = calls.seeded_routing(PROBLEM, "even")
CROWDED = torch.tensor([[0, 1]] * 40, dtype=EVEN.dtype)


def test_only_what_differs_in_its_code_or_its_tables_is_walked_again(monkeypatch):
    def estimates():
        trials = [(EVEN, 64), (EVEN, 128), (CROWDED, 128), (EVEN, 64)]
        for routing, width in trials:
            walk.reset_mock()
            choice = Choice("two_stage", {"down_block_n": width})
            yield calls.dry_run(PROBLEM, choice, routing).estimate, walk.call_count

    monkeypatch.setattr(memo, "trace_launch", walk := mock.Mock(wraps=memo.trace_launch))
    calls._memo.cache_clear()
    remembered, walks = zip(*estimates(), strict=True)
    monkeypatch.setattr(calls, "_memo", lambda: None)
    assert list(remembered) == [estimate for estimate, _ in estimates()]
    assert walks[:3] == (4, 2, 4) and remembered[1] != remembered[2]
