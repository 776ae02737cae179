from dataclasses import replace

import pytest
import torch

from fp4gemm import MXFP4Tensor
from fp4gemm.format.kernels.dequantize import dequantize_into
from fp4gemm.format.layouts import LAYOUTS
from tests.contract.cases import random_weight
from tests.contract.probes import guarded, guards_are_intact


def every_byte(*shape):
    """Random codes under every scale, NaN's included."""
    data = torch.randint(256, (*shape[:-1], shape[-1] // 2), dtype=torch.uint8)
    scales = torch.randperm(data.numel() // 16).byte().view(*shape[:-1], -1)
    return MXFP4Tensor.from_packed(data, scales)


def assert_same(found, expected):
    torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("layout", "dtype", "rotation"),
    [("plain", torch.bfloat16, None), ("aiter", torch.float32, 32), ("hopper", torch.float16, None)],
)
def test_a_window_of_a_ragged_bank(device, running, layout, dtype, rotation):
    w = replace(every_byte(3, 40, 608), rotation=rotation).with_layout(layout)
    out = guarded(torch.zeros(70, 352, dtype=dtype, device=device))
    with running():
        dequantize_into(out, guarded(w.to(device)), 50, 256)
    assert_same(out, w.dequantize(dtype).flatten(0, 1)[50:, 256:])
    assert guards_are_intact(out)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("rotation", [None, 32])
def test_a_gpu_gives_the_cpus_values(layout, dtype, rotation):
    for w in every_byte(2, 3, 24, 352), random_weight(1, 32):
        w = replace(w, rotation=rotation).with_layout(layout)
        assert_same(w.to("cuda").dequantize(dtype), w.dequantize(dtype))


@pytest.mark.gpu
def test_it_is_one_launch():
    w = random_weight(4, 256, 512, device="cuda").prepare()
    w.dequantize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        w.dequantize()
        torch.cuda.synchronize()
    on_gpu = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert on_gpu == ["fp4gemm_dequantize"]
