"""`moe` with GeGLU, SiTU, and with ReLU2, whose first bank has no gate rows."""

import pytest
import torch

import fp4gemm
from fp4gemm import GeGLU, ReLU2, SiTU
from tests.contract.cases import MANY_ROWS, check_moe, exact_activation, normal, random_layer
from tests.contract.probes import Allocations, same_bits
from tests.contract.routes import on_routes

SITU = SiTU(gate_limit=1.5, up_limit=2.5)  # with limits that this data reaches
each_activation = pytest.mark.parametrize("activation", [GeGLU(), ReLU2(), SITU], ids=repr)
NEEDS = "activation", ReLU2


@on_routes("moe", precisions=True, both_layouts=True, needs=NEEDS)
@each_activation
def test_memcheck_ragged_layer_with_biases_and_a_nan_token(route, precision, activation):
    rows = activation.projections
    layer = random_layer(37, experts=5, hidden=160, inter=96, top_k=3, projections=rows)
    options = {"precision": precision, "activation": activation}
    options |= {"gate_up_bias": normal(5, rows * 96), "down_bias": normal(5, 160)}
    clean = check_moe(route, layer, **options)
    layer.x[0, 5] = torch.nan
    with Allocations(0xFF):
        y = route.moe(*layer, **options)
    assert y[0].isnan().all()
    assert same_bits(y[1:], clean[1:])


@on_routes("moe", needs=NEEDS)
@each_activation
def test_many_rotated_tokens(route, activation):
    layer = random_layer(MANY_ROWS, experts=3, projections=activation.projections)
    check_moe(route, layer.rotated(), activation=activation)


@on_routes("moe", needs=("activation", SiTU))
@pytest.mark.parametrize("up_limit", [25, None])
def test_situ_far_beyond_its_limits(route, up_limit):
    layer = random_layer(9, experts=3)
    layer.x.mul_(2.0 ** torch.arange(-6, 21, 3)[:, None])
    check_moe(route, layer, precision="a16w4", activation=SiTU(gate_limit=4, up_limit=up_limit))


@pytest.mark.parametrize("name", ["gate_limit", "up_limit"])
@pytest.mark.parametrize("value", [0, -4, 1e30, torch.inf, torch.nan, "4", True])
def test_situ_refuses_a_limit_that_is_no_positive_number(name, value):
    with pytest.raises((ValueError, TypeError), match=f"SiTU's {name} is "):
        SiTU(**{"gate_limit": 4, name: value})


def test_one_compiled_function_follows_situs_limits():
    layer = random_layer(5, 3, 64, 96)
    compiled = torch.compile(fp4gemm.moe, fullgraph=True, dynamic=True, backend="eager")
    for activation in SITU, SiTU(gate_limit=0.1, up_limit=2.5), SiTU(gate_limit=0.1):
        assert same_bits(compiled(*layer, activation=activation), fp4gemm.moe(*layer, activation=activation))


def test_a_gated_bank_is_refused_without_a_gate():
    with pytest.raises(ValueError, match=r"with ReLU2 they must be \[E, I, H\]"):
        fp4gemm.moe(*random_layer(), activation=ReLU2())


@each_activation
def test_it_compiles_whole_and_has_float64s_gradient(activation):
    layer, grad = random_layer(5, 3, 64, 96, projections=activation.projections), normal(5, 64)
    compiled = torch.compile(fp4gemm.moe, fullgraph=True, backend="aot_eager")
    y = compiled(layer.x.requires_grad_(), *layer[1:], precision="a16w4", activation=activation)
    x = layer.x.detach().double().requires_grad_()
    first, second = (bank.dequantize(torch.float64)[layer.topk_ids] for bank in layer[1:3])
    hidden = exact_activation(torch.einsum("th,tsih->tsi", x, first), activation)
    exact = torch.einsum("ts,tsi,tshi->th", layer.topk_weights.double(), hidden, second)
    y.backward(grad)
    exact.backward(grad.double())
    for found, expected in (y, exact), (layer.x.grad, x.grad):
        assert (found - expected).norm() < 4e-3 * expected.norm()
