"""The GPU's backward passes, against float64 autograd on the dequantised weights."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

import fp4gemm
from fp4gemm import GeGLU, ReLU2, SiTU
from fp4gemm.backends.portable.kernels import blas, moe_backward
from fp4gemm.format.rotation import rotate_blocks
from tests.contract.cases import SWIGLU, exact_activation, normal, random_layer, random_weight, seen_values
from tests.contract.probes import Allocations, same_bits
from tests.contract.test_moe import GPT_OSS
from tests.contract.test_moe_activations import SITU


def assert_near(found, exact):
    """Within bf16's rounding of the result, and of one operand on the way."""
    assert (found.cpu().double() - exact).norm() <= 2**-8 * exact.norm()


def exact_layer(x, weights, first_bias, second_bias, layer, expert_of, activation, precision):
    def project(values, bank, bias):
        seen = seen_values(values.detach().to(layer.x.dtype), precision, rotation=bank.rotation)
        straight_through = values + (rotate_blocks(seen, bank.rotation) - values).detach()
        products = torch.einsum("...k,enk->...en", straight_through, bank.dequantize(torch.float64)) + bias
        chosen = torch.nn.functional.one_hot(expert_of.clamp(min=0), len(bias))
        return (products * chosen[..., None]).sum(-2)

    hidden = exact_activation(project(x[:, None], layer.gate_up, first_bias), activation)
    return ((weights * (expert_of >= 0))[..., None] * project(hidden, layer.down, second_bias)).sum(1)


def check_moe_gradients(device, running, tokens, layout, dtype, precision, activation, rotation):
    layer = random_layer(tokens, 3, 160, 96, dtype=dtype, projections=activation.projections)
    layer = layer.rotated() if rotation else layer
    # Some slots are elsewhere, some are invalid, and some repeat an expert.
    ids, expert_map = torch.randint(-1, 5, (tokens, 2)), torch.tensor([2, -1, 0, 1])
    expert_of = torch.where((ids >= 0) & (ids < 4), expert_map[ids.clamp(0, 3)], -1)
    biases = normal(3, activation.projections * 96, dtype=dtype), torch.randn(3, 160)
    inputs, grad = (layer.x, layer.topk_weights, *biases), normal(tokens, 160, dtype=dtype)

    exact = [tensor.double().requires_grad_() for tensor in inputs]
    exact_layer(*exact, layer, expert_of, activation, precision).backward(grad.double())
    x, weights, first_bias, second_bias = leaves = [tensor.to(device).requires_grad_() for tensor in inputs]
    banks = [bank.with_layout(layout).to(device) for bank in (layer.gate_up, layer.down)]
    options = {"gate_up_bias": first_bias, "down_bias": second_bias, "expert_map": expert_map.to(device)}
    y = fp4gemm.moe(
        x,
        *banks,
        weights,
        ids.to(device),
        precision=precision,
        activation=activation,
        route="torch",
        **options,
    )
    with running() as run, Allocations(0xFF):
        found = torch.autograd.grad(y, leaves, grad.to(device))
    assert run is None or run.instructions.mfma
    for ours, theirs in zip(found, exact, strict=True):
        assert_near(ours, theirs.grad)


def test_moe_in_chunks(device, running, monkeypatch):
    monkeypatch.setattr(moe_backward, "_CHUNK_SLOTS", 32)
    check_moe_gradients(device, running, 27, "hopper", torch.bfloat16, "a4w4", GPT_OSS, 32)


def test_moe_with_situ(device, running):
    check_moe_gradients(device, running, 7, "plain", torch.bfloat16, "a16w4", SITU, None)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [5, 300])
@pytest.mark.parametrize(
    "case",
    [
        ("plain", torch.bfloat16, "a16w4", SWIGLU, None),
        ("aiter", torch.float16, "a16w4", GeGLU(), 32),
        ("hopper", torch.bfloat16, "a8w4", ReLU2(), None),
        ("aiter", torch.float16, "a4w4", GPT_OSS, None),
        ("hopper", torch.bfloat16, "a8w4", SiTU(gate_limit=2), None),
    ],
)
def test_moe_on_a_gpu(tokens, case):
    check_moe_gradients("cuda", nullcontext, tokens, *case)


@pytest.mark.parametrize(
    ("layout", "dtype", "rotation"), [("hopper", torch.float16, None), ("plain", torch.bfloat16, 32)]
)
def test_linear_in_slabs(device, running, monkeypatch, layout, dtype, rotation):
    monkeypatch.setattr(blas, "GRADIENT_SLAB_MB", 0)
    w, grad = replace(random_weight(77, 608), rotation=rotation), normal(2, 9, 77, dtype=dtype)
    x = normal(2, 9, 608, dtype=dtype).to(device).requires_grad_()
    y = fp4gemm.linear(x, w.with_layout(layout).to(device), route="torch")
    with running() as run:
        y.backward(grad.to(device))
    assert run is None or len(run.launches) == 3
    assert_near(x.grad, grad.double() @ w.dequantize(torch.float64))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [0, 64])
def test_a_backward_pass_waits_for_nothing_repeats_its_bits_and_keeps_no_decoded_weight(tokens):
    layer = random_layer(tokens, hidden=1024, inter=1024, device="cuda")
    x, weights = (tensor.cuda().requires_grad_() for tensor in (layer.x, layer.topk_weights))
    w, ids = random_weight(1024, 1024, device="cuda").prepare(), layer.topk_ids.cuda()
    banks, bias = (layer.gate_up.prepare(), layer.down.prepare()), normal(8, 1024).cuda().requires_grad_()
    before = torch.cuda.memory_allocated()
    y = fp4gemm.moe(fp4gemm.linear(x, w), *banks, weights, ids, down_bias=bias)
    assert torch.cuda.memory_allocated() - before < w.nbytes
    grad = torch.randn_like(y)
    first = torch.autograd.grad(y, (x, weights, bias), grad, retain_graph=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = torch.autograd.grad(y, (x, weights, bias), grad)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(same_bits, first, second))
