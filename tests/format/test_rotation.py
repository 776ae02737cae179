import copy
import io

import pytest
import torch

import fp4gemm
from fp4gemm import MXFP4Tensor
from fp4gemm.format.rotation import rotate_blocks
from tests.contract.cases import normal, random_layer, seen_values
from tests.support import exact_values

SYLVESTER = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(32)] for i in range(32)]).double()


def rotated(x):
    return (x.unflatten(-1, (-1, 32)) @ SYLVESTER / 32**0.5).flatten(-2)


def error(y, exact):
    return ((y.double() - exact).norm() / exact.norm()).item()


def saved_and_loaded(w):
    file = io.BytesIO()
    torch.save(w, file)
    file.seek(0)
    return torch.load(file)


def test_it_is_sylvesters_matrix():
    x = torch.randn(3, 5, 96)
    torch.testing.assert_close(rotate_blocks(x, 32), rotated(x.double()).float())
    assert rotate_blocks(torch.empty(0, 64), 32).shape == (0, 64)


@pytest.mark.parametrize(("precision", "allowed"), [("a16w4", 0.13), ("a8w4", 0.135), ("a4w4", 0.18)])
def test_a_rotated_weight_still_stands_for_the_weight(precision, allowed):
    x, weight = normal(16, 256), torch.randn(96, 256)
    w = fp4gemm.quantize(weight, rotation=32)
    assert w.rotation == 32
    assert error(w.dequantize(), weight) < 0.13
    assert error(fp4gemm.linear(x, w, precision=precision), x.double() @ weight.double().T) < allowed


def test_it_saves_what_lies_beside_an_outlier():
    x, weight = normal(64, 256), torch.randn(96, 256)
    x[:, ::32] *= 12
    weight[:, ::32] /= 12
    exact = x.double() @ weight.double().T
    plain, spread = (
        error(fp4gemm.linear(x, fp4gemm.quantize(weight, rotation=r)), exact) for r in (None, 32)
    )
    assert spread < plain


@pytest.mark.parametrize(
    "change",
    [
        MXFP4Tensor.clone,
        MXFP4Tensor.prepare,
        copy.deepcopy,
        saved_and_loaded,
        lambda w: w.to("cpu"),
        lambda w: saved_and_loaded(w.with_layout("aiter")),
        lambda w: saved_and_loaded(w.with_layout("hopper")),
        lambda w: MXFP4Tensor.from_packed(*w.to_packed(), rotation=w.rotation),
        lambda w: MXFP4Tensor.from_aiter(*w.to_aiter(), rotation=w.rotation),
    ],
)
def test_the_weight_carries_it(change):
    w = fp4gemm.quantize(torch.randn(32, 128), rotation=32)
    assert change(w).rotation == 32
    assert torch.equal(change(w).dequantize(), w.dequantize())


@pytest.mark.parametrize("rotation", [0, 16, 64, True, 32.0, "32"])
def test_another_rotation_is_refused(rotation):
    with pytest.raises(ValueError, match=f"rotation is {rotation!r}; it must be 32"):
        fp4gemm.quantize(torch.randn(4, 64), rotation=rotation)


@pytest.mark.parametrize("grad", [False, True])
def test_one_rotated_bank_is_refused(grad):
    layer = random_layer()
    layer.x.requires_grad_(grad)
    with pytest.raises(ValueError, match="gate_up's rotation is None and down's 32"):
        fp4gemm.moe(*layer._replace(down=layer.rotated().down))


@pytest.mark.parametrize("precision", ["a4w4", "a8w4", "a16w4"])
def test_linear_compiles_whole_and_has_the_dequantised_weights_gradient(precision):
    x, w = normal(5, 64).requires_grad_(), fp4gemm.quantize(torch.randn(8, 64), rotation=32)
    compiled = torch.compile(fp4gemm.linear, fullgraph=True, dynamic=True, backend="aot_eager")
    y, grad = compiled(x, w, precision=precision), normal(5, 8)
    assert torch.equal(y, fp4gemm.linear(x.detach(), w, precision=precision))
    y.backward(grad)
    assert error(x.grad, grad.double() @ w.dequantize(torch.float64)) < 4e-3


@pytest.mark.parametrize("precision", ["a4w4", "a8w4", "a16w4"])
def test_moes_gradients_pass_straight_through_the_rotated_roundings(precision):
    layer = random_layer(6, experts=3, hidden=64, inter=96).rotated()

    def project(x, bank):
        seen = seen_values(x.detach().bfloat16(), precision, rotation=32)
        straight_through = rotated(x) + (seen - rotated(x)).detach()
        return (straight_through[..., None, :] * exact_values(*bank.to_packed())[layer.topk_ids]).sum(-1)

    x, weights = layer.x.double().requires_grad_(), layer.topk_weights.double().requires_grad_()
    gate, up = project(x[:, None], layer.gate_up).chunk(2, -1)
    exact = (weights[..., None] * project(torch.nn.functional.silu(gate) * up, layer.down)).sum(1)
    grad, leaves = normal(6, 64), (layer.x.requires_grad_(), layer.topk_weights.requires_grad_())
    ours = torch.autograd.grad(fp4gemm.moe(*layer, precision=precision), leaves, grad)
    for found, expected in zip(ours, torch.autograd.grad(exact, (x, weights), grad.double()), strict=True):
        assert error(found, expected) < 4e-3
