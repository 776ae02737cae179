"""The conversion to e4m3 and the MFMA that takes it, as the compilers use them on the chip, against torch."""

import pytest
import torch
import triton
import triton.language as tl

import fp4gemm
from fp4gemm.format.mxfp8 import decode_mxfp8
from tests.sim.hip_harness import Kernels

pytestmark = pytest.mark.sim


NARROW = """
typedef short two_shorts __attribute__((ext_vector_type(2)));
const float* four = x + 4 * (GROUP * 64 + THREAD);
two_shorts codes = __builtin_amdgcn_cvt_scalef32_pk_fp8_f32(two_shorts{}, four[0], four[1], 8.0f, false);
codes = __builtin_amdgcn_cvt_scalef32_pk_fp8_f32(codes, four[2], four[3], 8.0f, true);
out[GROUP * 64 + THREAD] = __builtin_bit_cast(u32, codes);
"""


@triton.jit
def multiply(x, x_scales, w, w_scales, out):
    rows = tl.arange(0, 32)[:, None]
    a, b = tl.load(x + rows * 256 + tl.arange(0, 256)), tl.load(w + rows * 128 + tl.arange(0, 128))
    scales = rows * 8 + tl.arange(0, 8)
    product = tl.dot_scaled(a, tl.load(x_scales + scales), "e4m3", b.T, tl.load(w_scales + scales), "e2m1")
    tl.store(out + rows * 32 + tl.arange(0, 32), product)


def test_values_round_to_the_nearest_even_code():
    x = torch.arange(2**16).short().view(torch.bfloat16).float()
    x = torch.where(x.abs() <= 448, x, 0)
    codes = torch.empty(len(x), dtype=torch.uint8)
    Kernels("const float* x, u32* out", {"narrow": NARROW}).launch(
        "narrow", 8 * x, codes, groups=len(x) // 256
    )
    assert torch.equal(codes, x.to(torch.float8_e4m3fn).view(torch.uint8))


@pytest.mark.parametrize("side", [16, 32])
def test_fp8_meets_fp4_under_the_scales_of_both(side):
    codes = torch.randn(32, 256).to(torch.float8_e4m3fn).view(torch.uint8)
    scales, w = torch.randint(120, 134, (32, 8), dtype=torch.uint8), fp4gemm.quantize(torch.randn(32, 256))
    out = torch.empty(32, 32)
    with fp4gemm.sim.gfx950():
        multiply[(1,)](codes, scales, *w.to_packed(), out, matrix_instr_nonkdim=side)
    exact = decode_mxfp8(codes, scales).double() @ w.dequantize().double().T
    assert (out - exact).norm() < 1e-6 * exact.norm()
