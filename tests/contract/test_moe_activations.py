"""`moe` with GeGLU, and with ReLU2, whose first bank has no gate rows."""

import pytest
import torch

import fp4gemm
from fp4gemm import GeGLU, ReLU2
from tests.contract.cases import MANY_ROWS, check_moe, exact_activation, normal, random_layer
from tests.contract.probes import Allocations, same_bits
from tests.contract.routes import on_routes

each_activation = pytest.mark.parametrize("activation", [GeGLU(), ReLU2()], ids=repr)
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
