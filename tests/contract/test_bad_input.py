"""Bad input raises an error that names it, on every route, before anything is launched or written."""

import pytest
import torch

import fp4gemm
from fp4gemm import Choice, MXFP4Tensor
from tests.contract.cases import EXPERTS, HIDDEN, INTER, K, M, N, normal, random_layer, random_weight
from tests.contract.routes import on_routes


def empty(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


SHARED_FAULTS = [
    ({"x": [1.0]}, TypeError, "x is of type list"),
    ({"precision": "a6w4"}, ValueError, "precision is 'a6w4'.*a16w4"),
    ({"rounding": "even"}, TypeError, "rounding is 'even'"),
    ({"route": 3}, TypeError, "route is 3"),
    ({"route": "fastest"}, ValueError, "route is 'fastest'.*torch"),
    ({"route": Choice("torch", {"block_m": 16})}, ValueError, "no option 'block_m'"),
    ({"out": empty(M, 3)}, ValueError, rf"out has shape \[{M}, 3\]"),
    ({"out": "here"}, TypeError, "out is 'here'"),
]
LINEAR_FAULTS = [
    ({"x": empty(M, K, dtype=torch.float32)}, TypeError, "x has dtype torch.float32.*bfloat16"),
    ({"x": empty(M, 48)}, ValueError, rf"x has shape \[{M}, 48\].*K = {K}"),
    ({"x": empty()}, ValueError, r"x has shape \[\]"),
    ({"w": empty(N, K)}, TypeError, "w is a torch.bfloat16 tensor.*MXFP4Tensor"),
    ({"w": random_weight(2, N, K)}, ValueError, rf"w has shape \[2, {N}, {K}\]"),
    ({"bias": empty(N + 1)}, ValueError, rf"bias has shape \[{N + 1}\].*\[{N}\]"),
    ({"bias": empty(N, dtype=torch.float16)}, TypeError, "bias has dtype torch.float16"),
    ({"bias": 1.0}, TypeError, "bias is 1.0"),
    ({"out": empty(M, N, dtype=torch.float32)}, TypeError, "out has dtype torch.float32"),
]
MOE_FAULTS = [
    ({"x": empty(M, 32)}, ValueError, rf"x has shape \[{M}, 32\].*{HIDDEN}"),
    ({"gate_up": random_weight(EXPERTS, INTER, HIDDEN)}, ValueError, r"gate_up has shape.*\[E, 2 \* I, H\]"),
    ({"down": random_weight(HIDDEN, INTER)}, ValueError, r"\[E, H, I\]"),
    ({"down": None}, TypeError, "down is None"),
    ({"topk_ids": empty(M, 2)}, TypeError, "topk_ids has dtype torch.bfloat16.*int32"),
    ({"topk_ids": empty(M, dtype=torch.int32)}, ValueError, rf"topk_ids has shape \[{M}\]"),
    ({"topk_ids": empty(M, 0, dtype=torch.int32)}, ValueError, "top_k from 1"),
    ({"topk_ids": empty(M + 1, 2, dtype=torch.int32)}, ValueError, rf"topk_ids has shape \[{M + 1}, 2\]"),
    ({"topk_weights": empty(M, 3)}, ValueError, rf"topk_weights has shape \[{M}, 3\]"),
    ({"topk_weights": empty(M, 2, dtype=torch.float64)}, TypeError, "topk_weights has dtype torch.float64"),
    ({"activation": "silu"}, TypeError, "activation is 'silu'.*SwiGLU"),
    ({"gate_up_bias": empty(EXPERTS, INTER)}, ValueError, rf"gate_up_bias.*\[{EXPERTS}, {2 * INTER}\]"),
    ({"down_bias": empty(EXPERTS, HIDDEN, dtype=torch.float16)}, TypeError, "down_bias has dtype"),
    ({"expert_map": empty(2, 4, dtype=torch.int32)}, ValueError, r"expert_map has shape \[2, 4\]"),
    ({"expert_map": empty(8)}, TypeError, "expert_map has dtype torch.bfloat16"),
]


def assert_all_refused(route, op, good, faults):
    good = {name: route.put(value) for name, value in good.items()}
    for changes, error, message in faults:
        with pytest.raises(error, match=message):
            route.launch(op, **good | {name: route.put(value) for name, value in changes.items()})
    assert not good["out"].any()


@on_routes("linear")
def test_linear_names_the_bad_argument(route):
    good = {"x": normal(M, K), "w": random_weight(N, K), "out": empty(M, N)}
    assert_all_refused(route, fp4gemm.linear, good, SHARED_FAULTS + LINEAR_FAULTS)


@on_routes("moe")
def test_moe_names_the_bad_argument(route):
    good = random_layer()._asdict() | {"out": empty(M, HIDDEN)}
    assert_all_refused(route, fp4gemm.moe, good, SHARED_FAULTS + MOE_FAULTS)


@on_routes("linear")
def test_operands_on_two_devices(route):
    x, w = route.put(normal(M, K)), route.put(random_weight(N, K))
    other = "cpu" if route.place == "gpu" else "meta"
    with pytest.raises(ValueError, match=f"x is on {other} and w is on {x.device}"):
        route.launch(fp4gemm.linear, x.to(other), w)
    for name, shape in ("bias", (N,)), ("out", (M, N)):
        if (name, route.name) != ("bias", "hip_asm"):
            with pytest.raises(ValueError, match=f"x is on {x.device} and {name} is on {other}"):
                route.launch(fp4gemm.linear, x, w, **{name: empty(*shape).to(other)})


@on_routes("linear")
def test_out_may_overlap_neither_an_input_nor_itself(route):
    x, w = route.put(normal(M, K)), route.put(random_weight(N, K))
    with pytest.raises(ValueError, match="out lies in the same memory as x"):
        route.launch(fp4gemm.linear, x, w, out=x[:, :N])
    with pytest.raises(ValueError, match=r"out has strides \[0, 1\]"):
        route.launch(fp4gemm.linear, x, w, out=x.new_empty(N).expand(M, N))


@on_routes("moe")
def test_moe_does_not_work_in_place(route):
    layer = random_layer().on(route)
    with pytest.raises(ValueError, match="out lies in the same memory as x"):
        route.launch(fp4gemm.moe, *layer, out=layer.x)


def test_k_must_be_a_multiple_of_32():
    with pytest.raises(ValueError, match=r"K = 48.*multiple of 32"):
        MXFP4Tensor.from_packed(empty(N, 24, dtype=torch.uint8), empty(N, 2, dtype=torch.uint8))


def test_banks_in_two_layouts():
    layer = random_layer()
    with pytest.raises(ValueError, match="gate_up's layout is 'plain' and down's 'aiter'"):
        fp4gemm.moe(*layer._replace(down=layer.down.with_layout("aiter")))


def test_sizes_past_the_limits_are_refused_before_any_allocation():
    with pytest.raises(ValueError, match=f"x has {2**31} rows"):
        fp4gemm.linear(empty(K).expand(2**31, K), random_weight(N, K))
    with pytest.raises(ValueError, match=r"4097 experts.*at most 4096"):
        fp4gemm.moe(*random_layer(experts=4097, hidden=32, inter=32))


def test_out_may_overlap_neither_itself_nor_a_banks_scales():
    with pytest.raises(ValueError, match="must not share memory"):
        fp4gemm.linear(normal(M, K), random_weight(N, K), out=empty(M * N).as_strided((M, N), (1, 1)))
    x, gate_up, down, weights, ids = random_layer(1)
    out = gate_up.scales.view(-1)[: 2 * HIDDEN].view(torch.bfloat16).view(1, HIDDEN)
    with pytest.raises(ValueError, match="gate_up's scales"):
        fp4gemm.moe(x, gate_up, down, weights, ids, out=out)


@pytest.mark.parametrize("options", [{"limit": 1e39}, {"alpha": 1e-50}, {"up_offset": float("nan")}])
def test_swiglu_takes_only_float32_values(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} is .*float32"):
        fp4gemm.SwiGLU(**options)
