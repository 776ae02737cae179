"""`linear` on hard values: outliers, wide ranges of scale, zeros, NaN and Inf."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fp4gemm import MXFP4Tensor
from tests.contract.cases import (
    MANY_ROWS,
    K,
    M,
    N,
    assert_accurate,
    check_linear,
    exact_linear,
    normal,
    random_weight,
    scaled_blocks,
    scaled_weight,
    spread,
)
from tests.contract.probes import same_bits
from tests.contract.routes import on_routes

BLOCKS = K // 32
on_every_route = on_routes("linear", precisions=True)
few_rows_and_many = pytest.mark.parametrize("m", [M, MANY_ROWS])


@on_routes("linear", both_layouts=True, precisions=True)
@few_rows_and_many
def test_normal_data_is_inside_the_leaderboards_tolerance(route, precision, m):
    x, w = normal(m, K), random_weight(N, K)
    y = check_linear(route, x, w, precision=precision)
    torch.testing.assert_close(y.double(), exact_linear(x, w, precision=precision), rtol=0.01, atol=0.01)


@on_every_route
@pytest.mark.parametrize("factor", [100, 3000])
def test_outlier_channels(route, precision, factor):
    x = normal(M, K)
    x[:, torch.randperm(K)[:8]] *= factor
    check_linear(route, x, random_weight(N, K), precision=precision)


@on_every_route
@few_rows_and_many
def test_rows_of_very_different_sizes(route, precision, m):
    x, w = normal(m, K), random_weight(N, K)
    x_exponents, w_exponents = spread(m, 80)[:, None], spread(N, 140)
    y = route.linear(
        scaled_blocks(x, x_exponents), scaled_weight(w, w_exponents[:, None]), precision=precision
    )
    # Scaled back, so that the small outputs count as much as the large ones.
    unscaled = (y.double() * 2.0 ** -(x_exponents + w_exponents).double()).to(y.dtype)
    assert_accurate(unscaled, exact_linear(x, w, precision=precision))


@on_every_route
@pytest.mark.parametrize("span", [12, 22, 26, 28, 30, 40, 180])
def test_large_blocks_meet_small_ones(route, precision, span):
    exponents = spread(BLOCKS, span)
    x, w = scaled_blocks(normal(M, K), exponents), scaled_weight(random_weight(N, K), -exponents)
    check_linear(route, x, w, precision=precision)


@on_every_route
@few_rows_and_many
@pytest.mark.parametrize("side", ["x", "w"])
def test_a_huge_block_that_meets_zeros_flushes_nothing(route, precision, m, side):
    x, (data, scales) = normal(m, K), random_weight(N, K).to_packed()
    # In a few rows only, so that tame rows and tiles lie beside them.
    if side == "x":
        x[1::131, 64:96] *= 2.0**40
        data[:, 32:48] = 0
    else:
        scales[5::41, 2] += 40
        x[:, 64:96] = 0
    check_linear(route, x, MXFP4Tensor.from_packed(data, scales), precision=precision)


@on_every_route
def test_large_terms_that_cancel(route, precision):
    x, (data, scales) = normal(M, K), random_weight(N, K).to_packed()
    # FP8 tensor cores drop low bits as they sum: the one exception to the promise.
    x[:, :32] *= 2.0 ** (4 if route.uses_fp8(precision) else 10)
    x[:, 32:64] = -x[:, :32]
    data[:, 16:32], scales[:, 1] = data[:, :16], scales[:, 0]
    check_linear(route, x, MXFP4Tensor.from_packed(data, scales), precision=precision)


@on_every_route
@pytest.mark.parametrize(("scale", "x_exponent"), [(0, 100), (1, 100), (3, 100), (252, -100)])
def test_the_ends_of_the_weights_scales(route, precision, scale, x_exponent):
    data, scales = random_weight(N, K).to_packed()
    w = MXFP4Tensor.from_packed(data, scales.fill_(scale))
    check_linear(route, normal(M, K) * 2.0**x_exponent, w, precision=precision)


@on_every_route
@pytest.mark.parametrize(("x_exponent", "w_exponent"), [(124, -118), (-128, 118)])
def test_the_ends_of_the_activations_range(route, precision, x_exponent, w_exponent):
    x = (torch.randn(M, K).double() * 2.0**x_exponent).bfloat16()
    check_linear(route, x, scaled_weight(random_weight(N, K), w_exponent), precision=precision)


@on_routes("linear", without=["hip_asm"], precisions=True, needs=("dtype", torch.float16))
@pytest.mark.parametrize(("x_exponent", "w_exponent"), [(-18, 20), (13, -22)], ids=["subnormal", "large"])
def test_fp16_meets_weights_that_fp16_cannot_hold(route, precision, x_exponent, w_exponent):
    x = (torch.randn(M, K) * 2.0**x_exponent).half()
    check_linear(route, x, scaled_weight(random_weight(N, K), w_exponent), precision=precision)


@on_every_route
def test_zero_blocks_and_rows(route, precision):
    x, (data, scales) = normal(M, K), random_weight(N, K).to_packed()
    x[0], x[1, :256], x[2, 32:] = 0, -0.0, 0
    # Zero codes mean zero under any finite scale.
    data[0], data[1, :64], data[2, 16:] = 0, 0x88, 0
    scales[0], scales[1, :4], scales[2, 1:] = 0, 254, 0
    y = check_linear(route, x, MXFP4Tensor.from_packed(data, scales), precision=precision)
    assert not y[0].any()
    assert not y[:, 0].any()


@on_every_route
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_a_non_finite_row_touches_no_other(route, precision, poison):
    x, w = normal(8, K), random_weight(N, K)
    x[5:] = 0
    clean = route.linear(x, w, precision=precision)
    x[5], x[6, 0], x[7, K - 1] = poison, poison, poison
    y = route.linear(x, w, precision=precision)
    assert same_bits(y[:5], clean[:5])
    assert not y[5:].isfinite().any()


@on_routes("linear", both_layouts=True, precisions=True)
def test_weight_scale_255_is_nan_in_its_column_only(route, precision):
    x, clean = normal(M, K), random_weight(N, K)
    data, scales = clean.clone().to_packed()
    scales[3, 0] = scales[40, -1] = 255
    data[40, -16:] = 0  # as quantize() stores a block that held a NaN
    y = route.linear(x, MXFP4Tensor.from_packed(data, scales), precision=precision)
    poisoned = (scales == 255).any(1)
    assert y[:, poisoned].isnan().all()
    assert_accurate(y[:, ~poisoned], exact_linear(x, clean, precision=precision)[:, ~poisoned])


@on_every_route
@settings(max_examples=8)
@given(
    seed=st.integers(0, 2**16),
    m=st.integers(1, 8),
    x_span=st.integers(0, 60),
    w_span=st.integers(0, 60),
    shared_span=st.integers(0, 60),
)
def test_random_ranges_of_scale(route, precision, seed, m, x_span, w_span, shared_span):
    torch.manual_seed(seed)
    shared = spread(BLOCKS, shared_span)
    x = scaled_blocks(normal(m, K), spread(m * BLOCKS, x_span).view(m, BLOCKS) + shared)
    w = scaled_weight(random_weight(N, K), spread(N * BLOCKS, w_span).view(N, BLOCKS) - shared)
    check_linear(route, x, w, precision=precision)
