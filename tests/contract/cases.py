"""Inputs for the contract, and their results in float64."""

import functools
from dataclasses import replace
from typing import NamedTuple

import torch

import fp4gemm
from fp4gemm import MXFP4Tensor, Rounding, SwiGLU
from fp4gemm.format.rotation import rotate_blocks
from tests.support import exact_mxfp8, exact_values, excess_error

# Kernels are built for each shape, so tests share these wherever the shape is not their subject.
M, N, K = 7, 64, 512
MANY_ROWS = 300
EXPERTS, HIDDEN, INTER, TOP_K = 8, 256, 256, 2
EVEN, AWAY, SWIGLU = Rounding(), Rounding(ties="away"), SwiGLU()


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


@functools.cache
def _normal_blocks(std):
    values = torch.randn(1 << 14, 32, generator=torch.Generator().manual_seed(1)) * std
    return fp4gemm.quantize(values.bfloat16()).to_packed()


def random_weight(*shape, std=1.0, device="cpu"):
    """Quantised normal values. Blocks are drawn from a pool, which is quick at any size."""
    data, scales = (part.to(device) for part in _normal_blocks(std))
    picks = torch.randint(len(data), (*shape[:-1], shape[-1] // 32), device=device, dtype=torch.int32)
    return MXFP4Tensor.from_packed(
        data.view(torch.int64)[picks].view(torch.uint8).flatten(-2), scales[:, 0][picks]
    )


def scaled_weight(w, exponents):
    """w times 2^exponents, which broadcast over its [..., N, K/32] blocks."""
    data, scales = w.to_packed()
    scales = scales.long() + exponents
    assert 0 <= scales.min() <= scales.max() < 255
    return MXFP4Tensor.from_packed(data, scales.to(torch.uint8))


def scaled_blocks(x, exponents):
    """x times 2^exponents, which broadcast over its [M, K/32] blocks."""
    return (x.double().unflatten(-1, (-1, 32)) * 2.0 ** exponents.double()[..., None]).flatten(-2).to(x.dtype)


def spread(count, span):
    """Exponents in random order, from -span / 2 to span / 2."""
    return torch.linspace(-span / 2, span / 2, count).round().long()[torch.randperm(count)]


def seen_values(x, precision="a4w4", rounding=EVEN, rotation=None):
    x = rotate_blocks(x, rotation)
    if precision == "a4w4":
        return exact_values(*fp4gemm.quantize(x, rounding=rounding).to_packed())
    return exact_mxfp8(x) if precision == "a8w4" else x.double()


def exact_linear(x, w, bias=None, *, precision="a4w4", rounding=EVEN):
    product = seen_values(x, precision, rounding, w.rotation) @ exact_values(*w.to_packed()).T
    return product if bias is None else product + bias.double()


def assert_accurate(y, exact):
    """The promise: each row within 1e-3 of float64, apart from the rounding of the output."""
    assert y.shape == exact.shape
    error = excess_error(y.cpu(), exact.cpu())
    assert error <= 1e-3


def check_linear(route, x, w, bias=None, **options):
    y = route.linear(x, w, bias, **options)
    assert y.dtype == x.dtype
    assert_accurate(y, exact_linear(x, w, bias, **options))
    return y


class Layer(NamedTuple):
    """The positional arguments of `moe`."""

    x: torch.Tensor
    gate_up: MXFP4Tensor
    down: MXFP4Tensor
    topk_weights: torch.Tensor
    topk_ids: torch.Tensor

    def tokens(self, rows):
        return self._replace(
            x=self.x[rows], topk_weights=self.topk_weights[rows], topk_ids=self.topk_ids[rows]
        )

    def rotated(self):
        """The same bytes, taken to be rotated."""
        return self._replace(gate_up=replace(self.gate_up, rotation=32), down=replace(self.down, rotation=32))

    def on(self, route):
        return Layer(*map(route.put, self))


def random_routing(tokens, experts=EXPERTS, top_k=TOP_K):
    weights, ids = torch.randn(tokens, experts).softmax(1).topk(top_k)
    return {"topk_weights": weights, "topk_ids": ids.int()}


def random_layer(
    tokens=M,
    experts=EXPERTS,
    hidden=HIDDEN,
    inter=INTER,
    top_k=TOP_K,
    dtype=torch.bfloat16,
    device="cpu",
    projections=2,
):
    """Data as the leaderboard draws it. Only the banks are made on `device`."""
    return Layer(
        normal(tokens, hidden, dtype=dtype),
        random_weight(experts, projections * inter, hidden, std=hidden**-0.5, device=device),
        random_weight(experts, hidden, inter, std=inter**-0.5, device=device),
        **random_routing(tokens, experts, top_k),
    )


def golden_layer(arrays):
    def bank(name):
        data = arrays[f"{name}_weight"]
        return MXFP4Tensor.from_packed(data, arrays[f"{name}_weight_scale"].view(*data.shape[:2], -1))

    routing = arrays["topk_weights"], arrays["topk_ids"]
    return Layer(arrays["hidden_states"], bank("gate_up"), bank("down"), *routing)


def exact_activation(projected, activation):
    if activation == fp4gemm.ReLU2():
        return projected.clamp(min=0) ** 2
    gate, up = projected.chunk(2, -1)
    if activation == fp4gemm.GeGLU():
        return torch.nn.functional.gelu(gate, approximate="tanh") * up
    if isinstance(activation, fp4gemm.SiTU):
        a, b = activation.gate_limit, activation.up_limit
        return a * (gate / a).tanh() * gate.sigmoid() * (up if b is None else b * (up / b).tanh())
    if activation.limit is not None:
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    return gate * torch.sigmoid(activation.alpha * gate) * (up + activation.up_offset)


def exact_moe(
    layer,
    *,
    precision="a4w4",
    rounding=EVEN,
    activation=SWIGLU,
    gate_up_bias=None,
    down_bias=None,
    expert_map=None,
    nudge=1.0,
):
    """`nudge` multiplies the intermediate before it is rounded."""

    def project(x, bank, bias, expert):
        matrix = MXFP4Tensor.from_packed(*(part[expert] for part in bank.to_packed()), rotation=bank.rotation)
        bias = None if bias is None else bias[expert]
        return exact_linear(x, matrix, bias, precision=precision, rounding=rounding)

    local = range(layer.down.shape[0]) if expert_map is None else expert_map.tolist()
    total = torch.zeros_like(layer.x, dtype=torch.float64)
    for given in layer.topk_ids.unique().tolist():
        if not 0 <= given < len(local) or not 0 <= local[given] < layer.down.shape[0]:
            continue
        tokens, slots = (layer.topk_ids == given).nonzero(as_tuple=True)
        projected = project(layer.x[tokens], layer.gate_up, gate_up_bias, local[given])
        hidden = exact_activation(projected, activation) * nudge
        result = project(hidden.float().to(layer.x.dtype), layer.down, down_bias, local[given])
        total.index_add_(0, tokens, result * layer.topk_weights[tokens, slots, None].double())
    return total


def check_moe(route, layer, **options):
    y = route.moe(*layer, **options)
    assert y.dtype == layer.x.dtype
    exact = exact_moe(layer, **options).to(y.device)
    if options.get("precision") == "a8w4":
        # With a rounding boundary every 9%, fp32's last bit in SwiGLU now and then decides a code.
        for nudge in 1 - 2**-22, 1 + 2**-22:
            other = exact_moe(layer, **options, nudge=nudge).to(y.device)
            nearer = (y - other).norm(dim=1) < (y - exact).norm(dim=1)
            exact[nearer] = other[nearer]
    assert_accurate(y, exact)
    return y
