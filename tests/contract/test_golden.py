"""Every route against what aiter's own code computed."""

import pytest
import torch

import fp4gemm
from fp4gemm import MXFP4Tensor, Rounding
from tests.contract.cases import AWAY, EVEN, assert_accurate, golden_layer, scaled_weight
from tests.contract.routes import on_routes
from tests.support import GOLDEN_ROUNDINGS, exact_values, golden, golden_blocks, golden_quantiser_cases

WIDTH = 256


def as_quantised(route, x, rounding, exponent=0):
    """x as the route's GEMM sees it, read back through an identity weight times 2^exponent."""
    identity = scaled_weight(fp4gemm.quantize(torch.eye(WIDTH)), torch.tensor(exponent))
    # Eight rows at a time, so that one tile serves every case.
    rows = [route.linear(part, identity, rounding=rounding) for part in x.reshape(-1, WIDTH).split(8)]
    return torch.cat(rows).double().view(x.shape) * 2.0**-exponent


def padded_blocks(*blocks):
    x = torch.zeros(len(blocks), WIDTH, dtype=torch.bfloat16)
    for row, block in zip(x, blocks, strict=True):
        row[: len(block)] = torch.tensor(block)
    return x


@on_routes("linear")
@pytest.mark.parametrize(("case", "quantiser"), golden_quantiser_cases())
def test_quantised_values(route, case, quantiser):
    x, data, scales = golden_blocks(case, quantiser)
    # The tiny case is lifted, so that the output need not hold subnormals.
    seen = as_quantised(route, x, GOLDEN_ROUNDINGS[quantiser], 40 if case == "tiny" else 0)
    torch.testing.assert_close(seen, exact_values(data, scales), rtol=0, atol=0)


@on_routes("linear")
def test_ties(route):
    x = padded_blocks([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    assert as_quantised(route, x, EVEN)[0, :8].tolist() == [6, 0, 1, 1, 2, 2, 4, 4]
    assert as_quantised(route, -x, AWAY)[0, :8].tolist() == [-6, -0.5, -1, -1.5, -2, -3, -4, -6]


@on_routes("linear")
@pytest.mark.parametrize(
    ("rule", "scales"), [("floor", [127, 127]), ("even", [127, 128]), ("rceil", [128, 128])]
)
def test_scale_rules(route, rule, scales):
    # 0.5 is a code under scale 127. Under 128 it is a tie, which goes to zero.
    seen = as_quantised(route, padded_blocks([6.5, 0.5], [7, 0.5]), Rounding(scale=rule))
    assert [{0.5: 127, 0: 128}[value] for value in seen[:, 1].tolist()] == scales


def check_gemm(route, name):
    arrays = golden(name)
    y = route.linear(arrays["A"], MXFP4Tensor.from_aiter(arrays["B_shuffle"], arrays["B_scale_sh"]))
    torch.testing.assert_close(y, arrays["C"], rtol=0.01, atol=0.01)
    assert_accurate(y, arrays["C_f32"].double())


@on_routes("linear", both_layouts=True)
@pytest.mark.parametrize("name", ["gemm0", "gemm1"])
def test_gemm(route, name):
    check_gemm(route, name)


@on_routes("linear", both_layouts=True, without=["hip_asm"])
def test_gemm_with_a_k_tail(route):
    check_gemm(route, "gemm2")


@on_routes("moe", both_layouts=True)
@pytest.mark.parametrize("name", ["moe0", "moe1"])
@pytest.mark.parametrize(
    ("result", "options"),
    [("out_contest", {"rounding": AWAY}), ("out_rne", {}), ("out_a16w4", {"precision": "a16w4"})],
    ids=["contest", "rne", "a16w4"],
)
def test_moe(route, name, result, options):
    arrays = golden(name)
    y = route.moe(*golden_layer(arrays), **options)
    torch.testing.assert_close(y, arrays[result], rtol=0.05, atol=0.05)
    assert_accurate(y, arrays[result].double())
