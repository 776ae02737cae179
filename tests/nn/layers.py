"""Random layers and inputs."""

import torch

import fp4gemm
from fp4gemm.nn import MXFP4Experts, MXFP4Linear

GPT_OSS = fp4gemm.SwiGLU(alpha=1.702, limit=2.0, up_offset=1.0)


def half(*shape, grad=False):
    return torch.randn(shape).bfloat16().requires_grad_(grad)


def relative(a, b):
    return ((a.double() - b.double()).norm() / b.double().norm()).item()


def random_weight(*shape, rotation=None):
    return fp4gemm.quantize(torch.randn(shape) / shape[-1] ** 0.5, rotation=rotation)


def random_linear(n=40, k=96, bias=True, rotation=None, **options):
    return MXFP4Linear(random_weight(n, k, rotation=rotation), half(n) if bias else None, **options)


def random_experts(experts=4, hidden=96, inter=64, rotation=None, activation=GPT_OSS, **options):
    rows = activation.projections * inter
    return MXFP4Experts(
        random_weight(experts, rows, hidden, rotation=rotation),
        random_weight(experts, hidden, inter, rotation=rotation),
        gate_up_bias=half(experts, rows),
        down_bias=half(experts, hidden),
        activation=activation,
        **options,
    )


def inputs_for(layer, tokens=5):
    if isinstance(layer, MXFP4Linear):
        return [half(tokens, layer.in_features).to(layer.weight.device)]
    ids = torch.randint(-1, layer.num_experts + 1, (tokens, 2))
    inputs = half(tokens, layer.down.shape[1]), ids, torch.rand(tokens, 2)
    return [tensor.to(layer.down.device) for tensor in inputs]


def addresses(module):
    return [
        tensor.data_ptr() for tensor in (*module.buffers(), *module.parameters()) if tensor.element_size()
    ]
