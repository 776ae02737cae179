"""The compiled products against their definitions, on every code and on scales from end to end."""

import numpy as np
import pytest
import torch

from fp4gemm.format.rounding import decode_blocks
from tests.sim.hip_harness import Kernels

pytestmark = pytest.mark.sim

KERNELS = Kernels(
    "const Codes* a, const Codes* b, const u8* a_scales, const u8* b_scales, Sums* sums",
    {
        "odd workgroups": """
            if (GROUP % 2 == 0) return;
            const u32 at = GROUP * 64 + THREAD;
            sums[at] = __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(
                __builtin_shufflevector(a[at], a[at], 0, 1, 2, 3, -1, -1, -1, -1),
                __builtin_shufflevector(b[at], b[at], 0, 1, 2, 3, -1, -1, -1, -1),
                sums[at], 4, 4, 0, a_scales[at], 0, b_scales[at]);""",
        "bf16": """
            if (GROUP % 2 == 0) return;
            const u32 at = GROUP * 64 + THREAD;
            sums[at] = __builtin_amdgcn_mfma_f32_16x16x32_bf16((Run)a[at], (Run)b[at], sums[at], 0, 0, 0);""",
    },
    """typedef int Codes __attribute__((ext_vector_type(4)));
    typedef __bf16 Run __attribute__((ext_vector_type(8)));
    typedef float Sums __attribute__((ext_vector_type(4)));""",
)


@pytest.mark.parametrize("scales", [(124, 131), (0, 4), (250, 256), (0, 256)], ids=str)
def test_an_fp4_product_is_the_float64_one_rounded_once(scales):
    groups = 12
    a, b = torch.randint(256, (2, groups, 4, 16, 16), dtype=torch.uint8)  # block, row, byte
    a_scales = torch.randint(*scales, (groups, 4, 16, 1), dtype=torch.uint8)
    b_scales = torch.randint(118, 128, (groups, 4, 16, 1), dtype=torch.uint8)
    before = torch.randn(groups, 4, 16, 4) * (scales[0] > 0)  # four rows, column, row of those
    sums = before.clone()
    KERNELS.launch("odd workgroups", a, b, a_scales, b_scales, sums, groups=groups)

    left, right = decode_blocks(a, a_scales, torch.float64), decode_blocks(b, b_scales, torch.float64)
    product = (left @ right.mT).sum(1).view(groups, 4, 4, 16).mT
    np.testing.assert_array_equal(sums[1::2], (product + before).float()[1::2])
    assert torch.equal(sums[::2], before[::2])


@pytest.mark.parametrize("size", [1, 2.0**-130, 2.0**126], ids=["plain", "subnormal", "overflowing"])
def test_a_bf16_product_is_the_float64_one_rounded_once(size):
    groups = 12
    a, b = (torch.randn(groups, 4, 16, 8).mul(each).bfloat16() for each in (size, 1))  # run, row, value
    before = torch.randn(groups, 4, 16, 4) * min(size, 1)
    sums, unused = before.clone(), torch.zeros(1, dtype=torch.uint8)
    KERNELS.launch("bf16", a, b, unused, unused, sums, groups=groups)

    product = (a.double() @ b.double().mT).sum(1).view(groups, 4, 4, 16).mT
    np.testing.assert_array_equal(sums[1::2], (product + before).float()[1::2])
    assert torch.equal(sums[::2], before[::2])
