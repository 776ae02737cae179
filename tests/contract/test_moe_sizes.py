"""`moe` at real sizes: GPT-OSS's, the leaderboard's, long inputs and huge banks."""

import warnings
from dataclasses import replace

import pytest
import torch

import fp4gemm
from tests.contract.cases import (
    AWAY,
    Layer,
    assert_accurate,
    check_moe,
    exact_moe,
    random_layer,
    random_routing,
)
from tests.contract.probes import Allocations
from tests.contract.routes import on_routes

pytestmark = pytest.mark.usefixtures("gives_memory_back")

# Tokens, routed experts, H, I and routed top-k. There is also one shared expert.
LEADERBOARD_SHAPES = [
    (8, 256, 4096, 1024, 8),
    (32, 32, 7168, 2048, 8),
    (128, 64, 4096, 1536, 6),
    *((tokens, 256, 7168, 256, 8) for tokens in (16, 128, 512)),
    *((tokens, 32, 7168, 512, 8) for tokens in (16, 128, 512)),
    (512, 32, 7168, 2048, 8),
]


def on_device(layer, device):
    return Layer(*(part.to(device) for part in layer))


@on_routes("moe", both_layouts=True, precisions=True)
def test_sizes_of_2880_need_no_padding(route, precision):
    layer = on_device(random_layer(3, 2, 2880, 2880, 1, device=route.device), route.device)
    layer.topk_ids.fill_(1)
    check_moe(route, layer, precision=precision)


@on_routes("moe", without=["torch"])
def test_scratch_grows_no_faster_than_the_slots(route):
    def scratch(tokens):
        layer = random_layer(tokens).on(route)
        with route.running(execute=False):
            route.launch(fp4gemm.moe, *layer)
            with Allocations() as allocations:
                y = route.launch(fp4gemm.moe, *layer)
        return sum(allocations.sizes) - y.nbytes

    assert 0 < scratch(5120) <= 10 * scratch(512)


@on_routes("moe")
def test_long_inputs_are_worked_in_chunks(route):
    # With this top-k a chunk has 2,048 tokens. Most slots are invalid, which keeps the work small.
    tokens, top_k = 2 * 2048 + 3, 40
    layer = random_layer(tokens, experts=2, hidden=32, inter=32)
    ids = torch.where(torch.rand(tokens, top_k) < 0.005, torch.randint(2, (tokens, top_k)), -1).int()
    ids[[0, 2047, 2048, -1], -1] = 1
    layer = layer._replace(topk_weights=torch.rand(tokens, top_k), topk_ids=ids)
    check_moe(route, layer)

    def largest_scratch(count):
        part = layer.tokens(torch.arange(count) % tokens).on(route)
        out = torch.empty_like(part.x)
        with route.running(execute=False), Allocations() as allocations:
            route.launch(fp4gemm.moe, *part, out=out)
        return max(allocations.sizes)

    if route.name != "torch":  # whose scratch on a CPU depends on the routing
        assert largest_scratch(10 * 2048) == largest_scratch(2048)


def scattered(bank, places, experts):
    """A bank with these experts at those places. The other experts' memory is never touched."""

    def enlarged(part):
        large = part.new_empty(len(part) // len(places) * experts, *part.shape[1:])
        for place, expert in zip(places, part.view(len(places), -1), strict=True):
            large.view(experts, -1)[place] = expert
        return large

    shape = torch.Size([experts, *bank.shape[1:]])
    return replace(bank, data=enlarged(bank.data), scales=enlarged(bank.scales), shape=shape)


@on_routes("moe", both_layouts=True)
def test_a_bank_over_4_gib(route):
    # Off the GPU the experts are smaller and more, and are made in their final layout.
    experts, hidden, inter = (384, 7168, 2048) if route.place == "gpu" else (4096, 2304, 512)
    places = [0, 147, experts - 1]
    small = on_device(random_layer(3, 3, hidden, inter, 1, device=route.device), route.device)
    small.topk_ids[:, 0] = torch.arange(3)
    layout = "aiter" if route.place == "sim" else "plain"
    banks = [
        route.put(scattered(b.with_layout(layout), places, experts)) for b in (small.gate_up, small.down)
    ]
    assert banks[0].data.nbytes > 2**32
    ids = torch.tensor(places, dtype=torch.int32)[:, None]
    assert_accurate(route.moe(small.x, *banks, small.topk_weights, ids), exact_moe(small))


def misses(y, expected):
    """For each token, whether an element is outside the leaderboard's tolerance."""
    return ~torch.isclose(y.double(), expected.double(), rtol=0.05, atol=0.05).all(1)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", LEADERBOARD_SHAPES, ids=lambda shape: "native-" + "x".join(map(str, shape)))
def test_leaderboard_shapes_on_the_tables_route(shape):
    tokens, routed, hidden, inter, top_k = shape
    layer = random_layer(tokens, routed + 1, hidden, inter, top_k, device="cuda")
    routing = random_routing(tokens, routed, top_k)
    layer = layer._replace(
        topk_weights=torch.nn.functional.pad(routing["topk_weights"], (0, 1), value=1),
        topk_ids=torch.nn.functional.pad(routing["topk_ids"], (0, 1), value=routed),
    )
    layer = on_device(layer, "cuda")
    expected = fp4gemm.moe(*layer, rounding=AWAY, route="torch")
    y = fp4gemm.moe(
        *layer._replace(gate_up=layer.gate_up.prepare(), down=layer.down.prepare()), rounding=AWAY
    )

    missed = misses(y, expected).nonzero()[:, 0].tolist()
    assert len(missed) <= 4
    for token in missed:
        # SiLU's last fp32 bits may differ. If so, moving the intermediate that far explains the token.
        nudged = (exact_moe(layer.tokens([token]), rounding=AWAY, nudge=1 + i * 2**-23) for i in range(-4, 5))
        assert any(not misses(y[[token]], exact) for exact in nudged), f"token {token} is wrong"
        warnings.warn(
            f"token {token} of {shape} misses the tolerance by a rounding flip in SiLU", stacklevel=1
        )
