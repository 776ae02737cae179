import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fp4gemm
from fp4gemm import MXFP4Tensor, Rounding
from tests.support import GOLDEN_ROUNDINGS, exact_values, golden, golden_blocks, golden_quantiser_cases

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def block(*values):
    return torch.tensor([[*values, *[0.0] * (32 - len(values))]])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("case", "quantiser"), golden_quantiser_cases())
def test_bytes_equal_aiters(case, quantiser, device):
    x, data, scales = golden_blocks(case, quantiser)
    ours = fp4gemm.quantize(x.to(device), rounding=GOLDEN_ROUNDINGS[quantiser]).to("cpu").to_packed()
    assert torch.equal(ours[1], scales)
    assert torch.equal(ours[0], data)


@pytest.mark.parametrize(
    ("ties", "expected"), [("even", [6, 0, 1, 1, 2, 2, 4, 4]), ("away", [6, 0.5, 1, 1.5, 2, 3, 4, 6])]
)
def test_ties(ties, expected):
    w = fp4gemm.quantize(block(6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5), rounding=Rounding(ties=ties))
    assert w.scales.item() == 127
    assert w.dequantize()[0, :8].tolist() == expected


@pytest.mark.parametrize(
    ("rule", "expected"), [("floor", [127, 127]), ("even", [127, 128]), ("rceil", [128, 128])]
)
def test_scale_rules(rule, expected):
    w = fp4gemm.quantize(torch.cat([block(6.5), block(7)]), rounding=Rounding(scale=rule))
    assert w.scales.flatten().tolist() == expected


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_non_finite_value_marks_only_its_block(bad):
    w = fp4gemm.quantize(torch.cat([block(1, bad), block(4)], 1))
    assert w.scales.tolist() == [[255, 127]]
    assert w.dequantize().isnan().tolist() == [[True] * 32 + [False] * 32]


@pytest.mark.parametrize("device", DEVICES)
def test_every_code_and_scale_decodes_as_in_aiter(device):
    arrays, every_byte = golden("layout"), torch.arange(256, dtype=torch.uint8, device=device)
    codes = MXFP4Tensor.from_packed(every_byte.view(16, 16), every_byte.new_full((16, 1), 127))
    assert torch.equal(
        codes.dequantize().view(torch.uint32).view(256, 2).cpu(), arrays["decode__fp4_f32bits"]
    )
    ones = MXFP4Tensor.from_packed(every_byte.new_full((256, 16), 0x22), every_byte.view(256, 1))
    expected = arrays["decode__e8m0_f32bits"].view(torch.float32)
    torch.testing.assert_close(ones.dequantize()[:, 0].cpu(), expected, rtol=0, atol=0, equal_nan=True)


@settings(max_examples=40)
@given(st.integers(-120, 120), st.sampled_from(["even", "floor", "rceil"]), st.sampled_from(["even", "away"]))
def test_each_value_goes_to_the_nearest_point_of_its_grid(exponent, scale, ties):
    x = torch.randn(4, 64) * 2.0**exponent
    w = fp4gemm.quantize(x, rounding=Rounding(scale=scale, ties=ties))
    grid = torch.stack([exact_values(torch.full_like(w.data, 0x11 * code), w.scales) for code in range(16)])
    assert torch.equal((w.dequantize(torch.float64) - x).abs(), (grid - x).abs().amin(0))


@pytest.mark.parametrize("options", [{"scale": "up"}, {"ties": "odd"}])
def test_unknown_rules_are_named(options):
    with pytest.raises(ValueError, match=repr(*options.values())):
        Rounding(**options)
