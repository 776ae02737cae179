"""Our kernels may start before the kernel ahead of them has ended, and must still see all that it wrote."""

import pytest
import torch
import triton
import triton.language as tl

import fp4gemm
from tests.sm90.test_configs import on_hopper

pytestmark = [pytest.mark.gpu, on_hopper]


@triton.jit
def _copy_late(source, target, count, BLOCK: tl.constexpr):
    tl.extra.cuda.gdc_launch_dependents()
    began = tl.extra.cuda.globaltimer()
    now = began
    while now - began < 200_000:
        now = tl.extra.cuda.globaltimer()
    for first in range(0, count, BLOCK):
        at = first + tl.arange(0, BLOCK)
        tl.store(target + at, tl.load(source + at, at < count), at < count)


@pytest.mark.parametrize(
    "route", ["direct", "split_k", "one_pass", "two_pass", "two_stage", "rows", "per_slot"]
)
def test_operands_that_are_written_late_are_waited_for(route):
    x, is_moe = torch.randn(16, 512, device="cuda").bfloat16(), route in ("two_stage", "rows", "per_slot")
    route = fp4gemm.Choice("two_stage", {"down": "rows"}) if route == "rows" else route
    shapes = [(4, 256, 512), (4, 512, 128)] if is_moe else [(256, 512)]
    weights = [fp4gemm.quantize(torch.randn(shape, device="cuda")).prepare() for shape in shapes]
    routing = torch.rand(16, 2, device="cuda"), torch.randint(4, (16, 2), device="cuda")

    def call():
        if is_moe:
            return fp4gemm.moe(x, *weights, *routing, precision="a16w4", route=route)
        return fp4gemm.linear(x, *weights, precision="a16w4", route=route)

    expected = call()
    for operand in (x, *(w.data for w in weights), *routing * is_moe):
        saved, graph = operand.clone(), torch.cuda.CUDAGraph()
        _copy_late[(1,)](saved, operand, operand.numel(), 1024)
        with torch.cuda.graph(graph):
            operand.zero_()
            _copy_late[(1,)](saved, operand, operand.numel(), 1024)
            y = call()
        graph.replay()
        assert torch.equal(y, expected)
