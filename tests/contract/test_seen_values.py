"""Every route multiplies the same activations, bit for bit: in each precision, rotated or not."""

from dataclasses import replace

import pytest
import torch

import fp4gemm
from tests.contract.cases import (
    AWAY,
    MANY_ROWS,
    K,
    M,
    N,
    check_linear,
    check_moe,
    normal,
    random_layer,
    random_weight,
    scaled_blocks,
    seen_values,
    spread,
)
from tests.contract.probes import same_bits
from tests.contract.routes import on_routes
from tests.contract.test_moe import every_option

ROTATION = "rotation", 32
on_rotating_routes = on_routes("linear", precisions=True, needs=ROTATION)


def hard_activations(dtype):
    """Normal rows, ties of every format, outliers, and rows whose blocks lie ever further apart."""
    x = torch.randn(24, K)
    x[1:4] = (x[1:4] * torch.tensor([[4.0], [32], [128]])).round()
    x[4, ::37] *= 100
    x[5, 32:96] = 0
    for row, span in enumerate((8, 10, 11, 12, 14, 18, 22), 6):
        x[row] = scaled_blocks(x[row], spread(K // 32, span))
    if dtype == torch.bfloat16:
        x[13] = scaled_blocks(x[13], spread(K // 32, 160))
    return x.to(dtype)


def check_reads_back(route, precision, dtype, rotation):
    x, identity = hard_activations(dtype), replace(fp4gemm.quantize(torch.eye(K)), rotation=rotation)
    y = route.linear(x, identity, precision=precision)
    assert torch.equal(y, seen_values(x, precision, rotation=rotation).to(dtype))


@on_routes("linear", precisions=True)
def test_an_identity_weight_reads_back_the_rounded_activations(route, precision):
    check_reads_back(route, precision, torch.bfloat16, None)


@on_rotating_routes
def test_an_identity_weight_reads_back_the_rotated_activations(route, precision):
    check_reads_back(route, precision, torch.bfloat16, 32)


@on_routes("linear", precisions=True, needs=ROTATION, without=["hip_asm"])
def test_fp16_is_rotated_and_rounded_alike(route, precision):
    check_reads_back(route, precision, torch.float16, 32)


@on_rotating_routes
def test_many_rotated_rows_of_which_one_is_not_finite(route, precision):
    x, w = normal(MANY_ROWS, K), replace(random_weight(N, K), rotation=32)
    clean = check_linear(route, x, w, precision=precision)
    x[3, 40] = torch.inf
    y = route.linear(x, w, precision=precision)
    assert not y[3].isfinite().any()
    assert same_bits(y[4:], clean[4:])


@on_routes("linear", precisions=True, needs=ROTATION, without=["hip_asm"])
def test_memcheck_ragged_rotated_linear(route, precision):
    w = replace(random_weight(77, 352), rotation=32)
    check_linear(route, normal(M, 352), w, normal(77), precision=precision, rounding=AWAY)


@on_routes("moe", precisions=True, needs=ROTATION)
@pytest.mark.parametrize("tokens", [M, 90])
def test_moe_rotates_the_tokens_and_the_intermediate(route, precision, tokens):
    check_moe(route, random_layer(tokens).rotated(), precision=precision)


@on_routes("moe", precisions=True, needs=ROTATION)
def test_memcheck_ragged_rotated_moe(route, precision):
    layer, options = every_option(torch.float16, torch.float32, torch.int64, torch.bfloat16)
    check_moe(route, layer.rotated(), precision=precision, **options)
