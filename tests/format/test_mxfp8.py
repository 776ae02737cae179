import pytest
import torch

from fp4gemm.format.mxfp8 import decode_mxfp8, encode_mxfp8
from tests.support import exact_mxfp8


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shuffled", [False, True])
def test_every_value_rounds_as_the_docs_say(dtype, shuffled):
    bits = torch.randperm(1 << 16) if shuffled else torch.arange(1 << 16)
    x = bits.to(torch.uint16).view(dtype).view(-1, 32)
    values = decode_mxfp8(*encode_mxfp8(x))
    torch.testing.assert_close(values, exact_mxfp8(x).float(), rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(values.bfloat16().float(), values, rtol=0, atol=0, equal_nan=True)


def test_codes_leave_eleven_binades_of_room():
    codes = encode_mxfp8(torch.randn(64, 512).bfloat16())[0].view(torch.float8_e4m3fn).float()
    assert codes.abs().max() * 2**11 == torch.finfo(torch.float8_e4m3fn).max


def test_it_is_as_accurate_as_e4m3_on_normal_data():
    x = torch.randn(64, 512)
    ours, plain = decode_mxfp8(*encode_mxfp8(x)), x.to(torch.float8_e4m3fn).float()
    assert (ours - x).norm() < 1.02 * (plain - x).norm()
