"""MoE's partial results in 16 bits, and the option that keeps them in fp32."""

import pytest
import torch

import fp4gemm
from fp4gemm import Choice, MXFP4Tensor
from tests.contract.cases import exact_moe, random_layer, scaled_weight
from tests.support import excess_error

pytestmark = pytest.mark.sim


def cancelling_layer():
    """Two experts that differ in one column of `down` in 64, with opposite weights."""
    layer = random_layer(16, experts=2)
    gate_up, down = ([part[:1].repeat(2, 1, 1) for part in bank.to_packed()] for bank in layer[1:3])
    down[0][1, :, :2] = down[0][1, :, 2:4]
    return layer._replace(
        gate_up=MXFP4Tensor.from_packed(*gate_up),
        down=MXFP4Tensor.from_packed(*down),
        topk_ids=torch.tensor([[0, 1]] * 16, dtype=torch.int32),
        topk_weights=torch.tensor([[1.0, -1]] * 16),
    )


def run_moe(layer, **config):
    with fp4gemm.sim.gfx950():
        banks = (bank.prepare() for bank in layer[1:3])
        return fp4gemm.moe(layer.x, *banks, *layer[3:], route=Choice("two_stage", config))


def test_where_experts_cancel_the_error_is_that_of_fp16_in_each_result():
    layer = cancelling_layer()
    exact, one = exact_moe(layer), exact_moe(layer._replace(topk_weights=torch.tensor([[1.0, 0]] * 16)))
    assert (exact.norm(dim=1) < one.norm(dim=1) / 2).all()
    narrow, wide = run_moe(layer), run_moe(layer, fp32_partials=True)
    assert excess_error(wide, exact) < 1e-6 < excess_error(narrow, exact)
    output_rounding = exact.norm(dim=1) * 2.0**-9
    assert ((narrow - exact).norm(dim=1) < output_rounding + 2 * one.norm(dim=1) * 2.0**-11).all()


@pytest.mark.parametrize("exponent", [-110, 110])
def test_results_far_outside_fp16s_range_keep_their_digits(exponent):
    layer = random_layer(16, experts=2)
    layer = layer._replace(down=scaled_weight(layer.down, exponent))
    assert excess_error(run_moe(layer), exact_moe(layer)) < 2.0**-11
