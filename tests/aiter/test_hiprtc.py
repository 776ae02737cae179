"""Kernels that the real hiprtc has built, executed in the simulator."""

import pytest
import torch

import fp4gemm
from fp4gemm import Rounding
from fp4gemm.backends.gfx950.kernels.hip_quantizer import build_hip_quantizer
from fp4gemm.backends.registry import named_target
from fp4gemm.format.layouts import unshuffle_scales
from fp4gemm.format.rotation import rotate_blocks
from fp4gemm.format.rounding import encode_blocks
from scripts.rocm.hiprtc import compile_with_hiprtc
from tests.sim import ordinary_hip

pytestmark = [pytest.mark.sim, pytest.mark.rocm]


@pytest.mark.parametrize(
    ("k", "dtype", "rounding", "rotation"),
    [
        (1536, torch.bfloat16, Rounding(), None),
        (7168, torch.bfloat16, Rounding(ties="away"), None),
        (2880, torch.float16, Rounding(scale="rceil", ties="away"), None),
        (96, torch.float16, Rounding(scale="floor"), 32),
        (512, torch.bfloat16, Rounding(), 32),
    ],
    ids=["board", "ties away", "fp16", "fp16 rotated", "rotated"],
)
def test_hiprtc_builds_the_quantiser(k, dtype, rounding, rotation, monkeypatch):
    x = (torch.randn(37, k) * 2.0 ** torch.randint(-12, 12, (37, 1))).to(dtype)
    with fp4gemm.sim.gfx950() as run, monkeypatch.context() as patches:
        patches.setattr(torch.cuda, "_compile_kernel", compile_with_hiprtc)
        data, scales = build_hip_quantizer(k, dtype, rounding, named_target("gfx950"), rotation)(x)
    expected_data, expected_scales = encode_blocks(rotate_blocks(x, rotation), rounding)
    assert torch.equal(data, expected_data)
    assert torch.equal(unshuffle_scales(scales)[:37, : k // 32], expected_scales)
    assert run.instructions["v_cvt_scalef32_pk_fp4_f32"] and not run.launches[0].kernel.hip_source


@pytest.mark.parametrize("case", ordinary_hip.CASES)
def test_what_the_simulators_headers_take_hiprtc_takes_too(case):
    with fp4gemm.sim.gfx950():
        case(compile_with_hiprtc)
