"""`moe` on what vLLM's dispatchers deliver: padded lists, and a batch for each expert. It needs no vLLM."""

import functools

import pytest
import torch

import fp4gemm
from fp4gemm.integrations.vllm.token_layouts import run_batches, run_list
from fp4gemm.ops.moe import eager_moe
from tests.contract.cases import assert_accurate, exact_moe, normal, random_layer
from tests.contract.probes import Allocations, captured
from tests.contract.routes import on_routes

EXPERTS, HIDDEN = 5, 288
# The activations of DeepSeek-V4 and Kimi-K3, with limits that this data reaches.
ACTIVATIONS = {"a8w4": fp4gemm.SwiGLU(limit=2), "a16w4": fp4gemm.SiTU(gate_limit=1.5, up_limit=2.5)}
UNWRITTEN = 7.0


class Experts:
    def __init__(self, route, precision):
        self.route, self.options = route, {"precision": precision, "activation": ACTIVATIONS[precision]}
        self.layer = random_layer(1, EXPERTS, HIDDEN, 96)
        self.banks = [route.put(bank) for bank in self.layer[1:3]]

    def __call__(self, x, weights, ids, out, **more):
        self.route.launch(eager_moe, x, *self.banks, weights, ids, out=out, **self.options, **more)

    def check(self, y, x, weights, ids, **more):
        layer = self.layer._replace(x=x, topk_weights=weights, topk_ids=ids)
        # With a rounding boundary every 9%, fp32's last bit in the activation now and then decides a code.
        exacts = torch.stack(
            [exact_moe(layer, **self.options, **more, nudge=1 + sign * 2**-22) for sign in (0, -1, 1)]
        )
        assert_accurate(y, exacts[(y - exacts).norm(dim=2).argmin(0), range(len(y))])


def replayable(route, call):
    """On a GPU, a graph of the call. Capturing fails if the host reads a count."""
    with Allocations(0xFF):
        return captured(call)[0].replay if route.place == "gpu" else call


def steps(route, *cases):
    """The simulator is slow, and has no graphs whose replays could go stale."""
    return cases[:1] if route.place == "sim" else cases


@on_routes("moe", without=("per_slot",))
@pytest.mark.parametrize(
    ("precision", "capacity", "most_rows"),
    [("a16w4", 24, 120), ("a8w4", 24, 60), ("a8w4", 700, 3500), ("a16w4", 700, 1700)],
    ids=["whole", "listed", "large-whole", "large-listed"],
)
def test_batches_with_any_counts(route, precision, capacity, most_rows):
    if capacity > 24 and route.place != "gpu":
        pytest.skip("only a GPU takes other kernels for many rows")
    experts, shape = Experts(route, precision), (EXPERTS, capacity, HIDDEN)
    x, out = (route.put(torch.zeros(shape, dtype=torch.bfloat16)) for _ in range(2))
    counts = route.put(torch.zeros(EXPERTS, dtype=torch.int32))
    moe = functools.partial(experts, padding=4)
    run = replayable(route, lambda: run_batches(moe, x, out, counts, most_rows))
    for sizes in steps(route, [3, 0, capacity, 1, 9], [0] * EXPERTS, [most_rows // EXPERTS] * EXPERTS):
        is_token = torch.arange(capacity) < torch.tensor(sizes)[:, None]
        tokens = normal(*shape).where(is_token[..., None], torch.nan)
        x.copy_(tokens), counts.copy_(torch.tensor(sizes)), out.fill_(UNWRITTEN)
        run()
        ids = is_token.nonzero()[:, :1]
        if len(ids):
            experts.check(out.cpu()[is_token], tokens[is_token], torch.ones(ids.shape), ids)
        padding = out.cpu()[~is_token]
        assert ((padding == UNWRITTEN) | (padding == 0)).all()


@on_routes("moe", without=("per_slot",))
@pytest.mark.parametrize(("precision", "most_rows"), [("a8w4", 20), ("a16w4", 900)], ids=["small", "large"])
def test_a_list_with_other_ranks_ids_and_a_stale_tail(route, precision, most_rows):
    if most_rows > 20 and route.place != "gpu":
        pytest.skip("only a GPU takes other kernels for many rows")
    experts, capacity = Experts(route, precision), most_rows + 12
    expert_map = torch.full((4 * EXPERTS,), -1, dtype=torch.int32)
    expert_map[EXPERTS : 2 * EXPERTS] = torch.arange(EXPERTS)

    def draw():
        ids = torch.rand(capacity, 4 * EXPERTS + 1).topk(3).indices - 1
        return normal(capacity, HIDDEN), torch.rand(capacity, 3), ids

    placed, out = [route.put(each) for each in draw()], route.put(normal(capacity, HIDDEN))
    count = route.put(torch.zeros(1, dtype=torch.int32))
    moe = functools.partial(experts, expert_map=route.put(expert_map))
    run = replayable(route, lambda: run_list(moe, *placed, out, count, most_rows))
    for tokens in steps(route, most_rows // 2 + 1, 1, most_rows):
        x, weights, ids = drawn = draw()
        ids[0, 0] = EXPERTS
        x[tokens:], weights[tokens:] = torch.nan, torch.nan
        for buffer, values in zip(placed, drawn, strict=True):
            buffer.copy_(values)
        count.fill_(tokens), out.fill_(UNWRITTEN)
        run()
        experts.check(out.cpu()[:tokens], *(each[:tokens] for each in drawn), expert_map=expert_map)
        assert (out[tokens:most_rows] == 0).all() and (out[most_rows:] == UNWRITTEN).all()
