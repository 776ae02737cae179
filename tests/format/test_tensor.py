import copy
import io

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fp4gemm
from fp4gemm import MXFP4Tensor
from fp4gemm.format.layouts import shuffle_scales
from fp4gemm.format.pickling import restore_tensor
from tests.support import DATA, exact_values, golden


def random_bytes(*shape):
    return torch.randint(0, 256, shape, dtype=torch.uint8)


def saved_and_loaded(w, **options):
    file = io.BytesIO()
    torch.save(w, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_shuffles_equal_aiters(device):
    arrays = {key: value.to(device) for key, value in golden("layout").items()}
    for data, expected in (arrays["w0__in"], arrays["w0__out"]), (arrays["w1__in"], arrays["w1__out"]):
        assert torch.equal(MXFP4Tensor.from_packed(data, data[..., ::16]).to_aiter()[0], expected)
    for name in "s0", "s1", "s2":
        valid = arrays[f"{name}__valid"].bool()
        assert torch.equal(shuffle_scales(arrays[f"{name}__in"])[valid], arrays[f"{name}__out"][valid])


def test_from_aiter_wraps_a_bank_without_a_copy():
    arrays = golden("moe0")
    data = arrays["down_weight_shuffled"].view(torch.float4_e2m1fn_x2)
    scales = arrays["down_weight_scale_shuffled"].view(torch.float8_e8m0fnu)
    w = MXFP4Tensor.from_aiter(data, scales)
    assert (w.data.data_ptr(), w.scales.data_ptr()) == (data.data_ptr(), scales.data_ptr())
    assert torch.equal(w.to_packed()[0], arrays["down_weight"])
    assert torch.equal(w.to_packed()[1].flatten(0, 1), arrays["down_weight_scale"])


@settings(max_examples=60)
@given(
    st.lists(st.integers(1, 3), max_size=2),
    st.integers(1, 100),
    st.integers(1, 11),
    st.sampled_from(["aiter", "hopper"]),
)
def test_layouts_keep_any_bytes(leading, n, blocks, layout):
    data, scales = random_bytes(*leading, n, 16 * blocks), random_bytes(*leading, n, blocks)
    w = MXFP4Tensor.from_packed(data, scales).with_layout(layout)
    assert w.data.is_contiguous()
    assert w.scales.is_contiguous()
    assert torch.equal(w.to_packed()[0], data)
    assert torch.equal(w.to_packed()[1], scales)
    torch.testing.assert_close(
        w.dequantize(torch.float64), exact_values(data, scales), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("trip", [MXFP4Tensor.clone, copy.deepcopy, lambda w: w.to("cpu"), saved_and_loaded])
@pytest.mark.parametrize("layout", ["plain", "aiter"])
def test_a_layout_survives(trip, layout):
    w = fp4gemm.quantize(torch.randn(48, 192)).with_layout(layout)
    assert trip(w).layout == layout
    assert torch.equal(trip(w).dequantize(), w.dequantize())


@pytest.mark.gpu
def test_a_prepared_weight_takes_each_devices_layout():
    w = fp4gemm.quantize(torch.randn(40, 160, device="cuda")).prepare()
    for on_cpu in w.to("cpu"), saved_and_loaded(w, map_location="cpu"):
        assert on_cpu.layout == "plain"
        assert on_cpu.to("cuda").layout == w.layout
        assert torch.equal(on_cpu.to("cuda").data, w.data)


def test_files_of_format_1_open():
    saved = torch.load(DATA / "format1.pt")
    assert [(w.layout, w.prepared) for w in saved["weights"]] == [
        ("plain", False),
        ("aiter", False),
        ("plain", True),
    ]
    for w in saved["weights"]:
        assert torch.equal(w.dequantize(torch.bfloat16), saved["values"])


def test_a_newer_format_asks_for_an_upgrade():
    with pytest.raises(ValueError, match=r"format 3.*upgrade"):
        restore_tensor(3, random_bytes(1, 16), random_bytes(1, 1), "plain")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fp4gemm.quantize(torch.zeros(4, 48)), ValueError, "K = 48"),
        (lambda: fp4gemm.quantize(torch.zeros(32)), ValueError, r"shape \[32\]"),
        (lambda: fp4gemm.quantize(torch.zeros(0, 32)), ValueError, "empty"),
        (lambda: fp4gemm.quantize(random_bytes(4, 32)), TypeError, "uint8"),
        (lambda: fp4gemm.quantize(torch.zeros(4, 32), rounding="even"), TypeError, "rounding is 'even'"),
        (lambda: MXFP4Tensor.from_packed(random_bytes(4, 32), random_bytes(4, 1)), ValueError, r"\[4, 2\]"),
        (lambda: MXFP4Tensor.from_packed(torch.zeros(4, 16), random_bytes(4, 1)), TypeError, "data is a"),
        (lambda: MXFP4Tensor.from_aiter(random_bytes(8, 32), random_bytes(256, 8)), ValueError, "N = 8"),
        (lambda: MXFP4Tensor.from_aiter(random_bytes(16, 32), random_bytes(16, 2)), ValueError, "padded"),
        (lambda: fp4gemm.quantize(torch.zeros(4, 64)).to_aiter(), ValueError, "N = 4"),
        (lambda: fp4gemm.quantize(torch.zeros(4, 64)).to(torch.float16), TypeError, "dequantize"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
