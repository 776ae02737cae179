"""A call shares the GPU with other work, and a token shares the call with other tokens."""

import functools

import pytest
import torch

import fp4gemm
from fp4gemm import Choice
from fp4gemm.tools.harness.cases import case_for
from tests.contract.cases import Layer, random_layer
from tests.contract.probes import Allocations, same_bits
from tests.sm90.neighbours import CALLS, green_stream, held_sms
from tests.sm90.test_configs import on_hopper

pytestmark = [pytest.mark.gpu, on_hopper]


def call_of(name):
    problem, route = CALLS[name]
    case = case_for(problem, "cuda")
    case.check(problem.precision, route)
    return functools.partial(case.run, case.x, problem.precision, route)


@pytest.mark.parametrize("name", CALLS)
def test_a_call_ends_while_another_stream_holds_16_sms(name):
    call = call_of(name)
    expected = call()
    out = torch.full_like(expected, torch.nan)
    with held_sms(16):
        call(out)
        torch.cuda.current_stream().synchronize()
    assert torch.equal(out, expected)


@pytest.mark.parametrize("name", CALLS)
def test_a_call_runs_in_a_green_context_of_32_sms(name):
    call = call_of(name)
    expected = call()
    out = torch.full_like(expected, torch.nan)
    with green_stream(32):
        call(out)
    assert torch.equal(out, expected)


@pytest.mark.parametrize("top_k", range(1, 33))
def test_nan_in_some_tokens_and_all_scratch_changes_no_other_token(top_k):
    x, gate_up, down, weights, ids = random_layer(200, experts=40, top_k=top_k, device="cuda")
    ids[5::7, -1] = -1
    # The sort puts the last expert first, and a padding slot once read its first row.
    poisoned = ((ids == 39).any(1) & (torch.arange(200) < 60)) | (torch.arange(200) % 9 == 0)
    ids[0, 0] = 39
    clean = Layer(x.cuda(), gate_up.prepare(), down.prepare(), weights.cuda(), ids.cuda())
    dirty = clean._replace(x=x.masked_fill(poisoned[:, None], torch.nan).cuda())
    for route in Choice("two_stage", {"down": "rows"}), Choice("two_stage", {"down": "sums"}), "per_slot":
        with Allocations(0):
            expected = fp4gemm.moe(*clean, precision="a8w4", route=route).cpu()
        with Allocations(0xFF):
            y = fp4gemm.moe(*dirty, precision="a8w4", route=route).cpu()
        assert same_bits(y[~poisoned], expected[~poisoned]) and expected.isfinite().all(), route
        assert y[poisoned & (ids >= 0).any(1)].isnan().all(), route
