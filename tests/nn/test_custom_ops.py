import subprocess
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import fp4gemm
from fp4gemm import Choice, Rounding, SwiGLU
from fp4gemm.ops import custom
from tests.nn.layers import GPT_OSS, half, relative


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def banks(layout="plain"):
    return [
        fp4gemm.quantize(torch.randn(shape) / 6).with_layout(layout) for shape in [(4, 64, 96), (4, 96, 32)]
    ]


def routing(*tokens):
    return torch.rand(*tokens, 2), torch.randint(-1, 5, (*tokens, 2))


class OwnOps(TorchDispatchMode):
    """Records the custom ops that are called, with their arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fp4gemm":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("layout", ["plain", "aiter", "hopper"])
def test_wrong_fake_op_linear_compiles_once_for_every_m(layout):
    w, bias = fp4gemm.quantize(torch.randn(24, 512)).with_layout(layout), half(24)

    def layer(x, w):
        return fp4gemm.linear(x, w, bias, rounding=Rounding(scale="floor", ties="away")).relu()

    backend = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for m in (3, 33, 130):
        x = half(2, m, 512)
        assert torch.equal(compiled(x, w), layer(x, w))
    assert backend.frame_count == 1
    assert compiled(half(2, 0, 512), w).shape == (2, 0, 24)


def test_wrong_fake_op_moe_compiles_once_for_every_m():
    gate_up, down = banks("hopper")
    options = {"activation": GPT_OSS, "gate_up_bias": half(4, 64), "down_bias": half(4, 96)}

    def layer(x, weights, ids):
        return fp4gemm.moe(x, gate_up, down, weights, ids, expert_map=torch.tensor([3, -1, 0, 1]), **options)

    backend = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    frames = []
    for m in (5, 9, 33):
        inputs = half(2, m, 96), *routing(2, m)
        assert torch.equal(compiled(*inputs), layer(*inputs))
        frames.append(backend.frame_count)
    assert len(set(frames)) == 1


def test_wrong_fake_op_under_inductor():
    w, (gate_up, down) = fp4gemm.quantize(torch.randn(96, 512)), banks()

    def layers(x, weights, ids):
        hidden = fp4gemm.linear(x.transpose(0, 1), w).transpose(0, 1)
        return fp4gemm.moe(hidden, gate_up, down, weights, ids, activation=GPT_OSS)

    compiled = torch.compile(layers, fullgraph=True, dynamic=True)
    for m in (3, 17):
        inputs = half(2, m, 512), *routing(2, m)
        assert torch.equal(compiled(*inputs), layers(*inputs))


@pytest.mark.parametrize("op", ["linear", "moe"])
def test_wrong_fake_op_opcheck(op):
    with OwnOps() as seen:
        if op == "linear":
            w = fp4gemm.quantize(torch.randn(24, 512)).with_layout("hopper")
            y = fp4gemm.linear(half(3, 2, 512, grad=True).transpose(0, 1), w, half(24, grad=True))
        else:
            weights, ids = routing(2, 3)
            x, bias = half(2, 3, 96, grad=True), half(4, 96, grad=True)
            y = fp4gemm.moe(x, *banks(), weights.requires_grad_(), ids, down_bias=bias)
        y.sum().backward()
    (forward, arguments), (backward, backward_arguments) = seen.calls
    leaves = [a.detach().requires_grad_(a.requires_grad) if torch.is_tensor(a) else a for a in arguments]
    assert set(torch.library.opcheck(forward, leaves).values()) == {"SUCCESS"}
    constants = [a.detach() if torch.is_tensor(a) else a for a in backward_arguments]
    assert torch.library.opcheck(backward, constants, test_utils="test_faketensor")


def test_eager_calls_go_round_the_custom_op():
    w = fp4gemm.quantize(torch.randn(8, 96))
    with OwnOps() as seen:
        fp4gemm.linear(half(2, 96), w)
        fp4gemm.moe(half(2, 96), *banks(), *routing(2))
        with torch.no_grad():
            fp4gemm.linear(half(2, 96, grad=True), w)
    assert not seen.calls


@pytest.mark.parametrize(
    "route", [None, "it's", Choice("split_k", {"splits": 14, "cache": ".cg", "swap": True}, "portable")]
)
def test_a_compiled_call_keeps_its_options(route, monkeypatch):
    received = {}
    monkeypatch.setattr(
        custom, "eager_linear", lambda x, w, bias, **options: received.update(options) or x + 1
    )
    options = {"precision": "a16w4", "rounding": Rounding(scale="rceil", ties="away"), "route": route}
    options["batch_invariant"] = route is None
    compiled = torch.compile(fp4gemm.linear, fullgraph=True, dynamic=True, backend="eager")
    compiled(half(2, 32), fp4gemm.quantize(torch.randn(32, 32)), **options)
    assert received == options


def test_a_compiled_call_fills_out_and_names_bad_input():
    w, x, out = fp4gemm.quantize(torch.randn(8, 64)), half(3, 64), half(3, 8)
    compiled = torch.compile(fp4gemm.linear, fullgraph=True, backend="aot_eager")
    compiled(x, w, out=out)
    assert torch.equal(out, fp4gemm.linear(x, w))
    with pytest.raises(ValueError, match="K = 64"):
        compiled(half(3, 32), w)


def test_fake_tensors_get_a_shape():
    w = fp4gemm.quantize(torch.randn(8, 64))
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert fp4gemm.linear(half(2, 5, 64), w).shape == (2, 5, 8)


@pytest.mark.parametrize("precision", ["a4w4", "a16w4"])
def test_linear_gradients(precision):
    w = fp4gemm.quantize(torch.randn(40, 64)).with_layout("aiter")
    x, bias, grad = half(2, 3, 64, grad=True), torch.randn(40, requires_grad=True), half(2, 3, 40)
    fp4gemm.linear(x, w, bias, precision=precision).backward(grad)
    assert relative(x.grad, grad.double() @ w.dequantize(torch.float64)) < 2**-8
    assert relative(bias.grad, grad.double().sum((0, 1))) < 1e-6
    assert fp4gemm.linear(x.detach(), w, bias).requires_grad


@pytest.mark.parametrize("activation", [SwiGLU(), GPT_OSS])
def test_moe_gradients_match_autograd(activation):
    (gate_up, down), (weights, ids), grad = banks("hopper"), routing(16), half(16, 96)
    inputs = [
        half(16, 96, grad=True),
        weights.requires_grad_(),
        half(4, 64, grad=True),
        half(4, 96, grad=True),
    ]
    options = {"gate_up_bias": inputs[2], "down_bias": inputs[3], "activation": activation}
    y = fp4gemm.moe(inputs[0], gate_up, down, weights, ids, precision="a16w4", **options)

    x, scores, first_bias, second_bias = exact = [t.detach().double().requires_grad_() for t in inputs]
    limit, experts = activation.limit or torch.inf, ids.clamp(0, 3)
    projected = (
        torch.einsum("th,tsih->tsi", x, gate_up.dequantize(torch.float64)[experts]) + first_bias[experts]
    )
    gate, up = projected[..., :32].clamp(max=limit), projected[..., 32:].clamp(-limit, limit)
    hidden = gate * torch.sigmoid(activation.alpha * gate) * (up + activation.up_offset)
    each = (
        torch.einsum("tsi,tshi->tsh", hidden, down.dequantize(torch.float64)[experts]) + second_bias[experts]
    )
    expected = (each * (scores * (ids == experts))[..., None]).sum(1)

    ours, theirs = torch.autograd.grad(y, inputs, grad), torch.autograd.grad(expected, exact, grad.double())
    assert max(map(relative, ours, theirs)) < 2**-8


def test_gradients_that_cannot_be_given_raise():
    w, x = fp4gemm.quantize(torch.randn(8, 64)), half(3, 64, grad=True)
    with pytest.raises(ValueError, match="requires a gradient"):
        fp4gemm.linear(x, w, out=half(3, 8))
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        fp4gemm.linear(torch.autograd.forward_ad.make_dual(x.detach(), x.detach()), w)
    (first,) = torch.autograd.grad(fp4gemm.linear(x, w).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="linear_backward"):
        first.sum().backward()


def test_bad_arguments_are_named_when_a_gradient_is_wanted():
    x = half(3, 96, grad=True)
    with pytest.raises(TypeError, match=r"w is a torch\.bfloat16 tensor"):
        fp4gemm.linear(x, half(8, 96))
    with pytest.raises(TypeError, match="x is of type list"):
        fp4gemm.linear([1.0], fp4gemm.quantize(x))
    with pytest.raises(TypeError, match="activation is 'silu'"):
        fp4gemm.moe(x, *banks(), *routing(3), activation="silu")


def test_importing_the_package_stays_light():
    heavy = {"triton", "transformers", "safetensors", "torch._dynamo", "torch.distributed.tensor"}
    script = f"import sys, fp4gemm; fp4gemm.nn.convert; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
