"""With `batch_invariant`, a row has the same bits alone and at any place in any batch."""

from dataclasses import replace

import pytest
import torch

import fp4gemm
from fp4gemm import Choice, LinearProblem, MoeProblem, MXFP4Tensor
from fp4gemm.backends.registry import backends_for
from fp4gemm.precision import PRECISIONS
from fp4gemm.routing.router import routes_for
from tests.contract.cases import check_linear, check_moe, normal, random_layer, random_weight, scaled_blocks
from tests.contract.probes import same_bits
from tests.contract.routes import MARKS, Runner

RUNNERS = [
    Runner("cpu", "torch", layout="plain"),
    Runner("sim", "gfx950", layout="aiter"),
    Runner("sim", "gfx950-plain", layout="plain"),
    Runner("gpu", "prepared"),
    Runner("gpu", "plain", "portable", "plain"),
]
# The CPU and the simulator get smaller batches and layers.
BATCHES = {"cpu": (3, 20), "sim": (40, 150), "gpu": (7, 24, 100, 256, 700, 8192)}
ARCHES = "gfx950", "sm_90", "sm_80", "sm_120", "gfx942", "cpu"
everywhere = pytest.mark.parametrize(
    "route", [pytest.param(each, id=str(each), marks=MARKS[each.place]) for each in RUNNERS], indirect=True
)
each_precision = pytest.mark.parametrize("precision", PRECISIONS)


def mirrored(w):
    """The last quarter of K holds the first quarter, negated."""
    data, scales = (part.clone().unflatten(-1, (4, -1)) for part in w.to_packed())
    data[..., 3, :], scales[..., 3, :] = data[..., 0, :] ^ 0x88, scales[..., 0, :]
    return MXFP4Tensor.from_packed(data.flatten(-2), scales.flatten(-2))


def cancelling_rows(m, k):
    """Against mirrored weights, terms 2^8 to 2^20 times the result cancel, so its bits show their order."""
    x = normal(m, 4, k // 4)
    x[:, 0] = x[:, 3] = scaled_blocks(x[:, 0], 8 + torch.arange(m)[:, None] % 13)
    return x.flatten(1)


def assert_invariant(call, batches):
    """`call(rows)` computes those rows of the largest batch."""
    whole = call(torch.arange(batches[-1]))
    assert whole.isfinite().all()
    for size in 1, 1, 1, *batches:
        rows = torch.randperm(batches[-1])[:size]
        assert same_bits(call(rows), whole[rows]), f"in a batch of {size}"


@everywhere
@each_precision
def test_linear(route, precision):
    n, k = (2112, 4224) if route.place == "gpu" else (128, 1152)
    x, plain = cancelling_rows(BATCHES[route.place][-1], k), mirrored(random_weight(n, k))
    w = route.put(plain)
    options = {"precision": precision, "batch_invariant": True, "route": None}
    assert_invariant(lambda rows: route.linear(x[rows], w, **options), BATCHES[route.place])
    check_linear(Invariant(route), normal(1, k), plain, precision=precision)


@everywhere
@each_precision
def test_moe(route, precision):
    sizes = (16, 1152, 640, 4) if route.place == "gpu" else (4, 512, 256, 3)
    layer = random_layer(BATCHES[route.place][-1], *sizes)
    # Two experts are one another's negative, so the order of a token's slots shows too.
    data, scales = layer.down.to_packed()
    data[1], scales[1] = data[0] ^ 0x88, scales[0]
    gate_up = [torch.cat([part[:1], part[:1], part[2:]]) for part in mirrored(layer.gate_up).to_packed()]
    weights = torch.where(layer.topk_ids < 2, 2.0**14, layer.topk_weights)
    hard = layer._replace(
        x=cancelling_rows(*layer.x.shape),
        gate_up=route.put(MXFP4Tensor.from_packed(*gate_up)),
        down=route.put(MXFP4Tensor.from_packed(data, scales)),
        topk_weights=weights,
    )
    options = {"precision": precision, "batch_invariant": True, "route": None}
    assert_invariant(lambda rows: route.moe(*hard.tokens(rows), **options), BATCHES[route.place])
    check_moe(Invariant(route), layer.tokens([0]), precision=precision)


class Invariant:
    def __init__(self, route):
        self.linear = lambda *args, **options: route.linear(
            *args, **options, batch_invariant=True, route=None
        )
        self.moe = lambda *args, **options: route.moe(*args, **options, batch_invariant=True, route=None)


@pytest.mark.sim
@pytest.mark.parametrize("route", RUNNERS[1:2], indirect=True, ids=str)
def test_these_values_show_another_order_of_sums(route):
    x, w = cancelling_rows(13, 1152), mirrored(random_weight(128, 1152))
    whole, split = (route.linear(x, w, route=name) for name in ("two_pass", "split_k"))
    assert not same_bits(whole, split)


@pytest.mark.parametrize("arch", ARCHES)
@each_precision
def test_every_m_gets_one_route_and_one_order(arch, precision):
    layers = [LinearProblem(1, n, k) for n, k in ((2112, 7168), (2880, 512), (64, 96))]
    layers += [MoeProblem(1, *sizes) for sizes in ((256, 7168, 257, 9), (2880, 2880, 32, 4), (32, 96, 2, 1))]
    kinds = (backends_for(arch)[0].layout.name, torch.bfloat16), ("plain", torch.float16)
    for layer, (layout, dtype) in ((layer, kind) for layer in layers for kind in kinds):
        layer = replace(layer, precision=precision, layout=layout, dtype=dtype, batch_invariant=True)
        choices = [fp4gemm.resolve(replace(layer, m=m), arch) for m in (1, 16, 32, 64, 128, 512, 8192)]
        assert len({(choice.route, choice.form) for choice in choices}) == 1


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize("op", ["linear", "moe"])
def test_a_back_end_has_one_such_route(arch, op):
    assert sum(bool(route.sum_order) for route in routes_for(op, arch)) == len(backends_for(arch))


def test_another_route_or_order_is_refused():
    problem = LinearProblem(16, 2112, 7168, layout="hopper", batch_invariant=True)
    with pytest.raises(ValueError, match="'split_k' cannot run this call: batch_invariant is set"):
        fp4gemm.resolve(problem, "sm_90", route="split_k")
    with pytest.raises(ValueError, match="splits is 2; with batch_invariant it must be 1"):
        fp4gemm.resolve(problem, "sm_90", route=Choice("two_pass", {"splits": 2}))
    with pytest.raises(TypeError, match=r"batch_invariant is .*True or False"):
        fp4gemm.linear(normal(1, 32), random_weight(1, 32), batch_invariant="no")


def test_it_passes_through_the_custom_ops():
    layer = random_layer(2)
    x = layer.x.requires_grad_()
    for op, rest in (fp4gemm.linear, [random_weight(8, x.shape[1])]), (fp4gemm.moe, layer[1:]):
        with fp4gemm.sim.gfx950(execute=False), pytest.raises(ValueError, match="batch_invariant is set"):
            op(x, *rest, batch_invariant=True, route="direct" if op is fp4gemm.linear else "aiter_ck")
