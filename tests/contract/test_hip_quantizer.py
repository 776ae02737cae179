"""The HIP quantiser's own bytes: in the simulator, and through hiprtc or NVRTC on a GPU."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fp4gemm import Rounding
from fp4gemm.backends.gfx950.kernels import hip_quantizer
from fp4gemm.format.layouts import unshuffle_scales
from fp4gemm.format.rotation import rotate_blocks
from fp4gemm.format.rounding import SCALE_CARRY, TIE_RULES, encode_blocks
from fp4gemm.target import target_of
from tests.contract.cases import EVEN, normal
from tests.contract.probes import captured, guarded
from tests.contract.routes import MARKS, Runner
from tests.support import GOLDEN_ROUNDINGS, golden, golden_blocks, golden_quantiser_cases

in_each_place = pytest.mark.parametrize(
    "route",
    [pytest.param(Runner(place, "two_pass"), id=place, marks=MARKS[place]) for place in ("sim", "gpu")],
    indirect=True,
)


def quantised(x, rounding, rotation=None):
    """Plain codes and scales, on x's device."""
    m, k = x.shape
    data, scales = hip_quantizer.build_hip_quantizer(k, x.dtype, rounding, target_of(x.device), rotation)(x)
    assert scales.shape == (m + -m % 32, (k + -k % 256) // 32)
    return data, unshuffle_scales(scales)[:m, : k // 32]


def assert_same_bytes(actual, expected):
    torch.testing.assert_close([part.cpu() for part in actual], list(expected), rtol=0, atol=0)


@in_each_place
@pytest.mark.parametrize(("case", "quantiser"), golden_quantiser_cases())
def test_golden_bytes(route, case, quantiser):
    x, *expected = golden_blocks(case, quantiser)
    assert_same_bytes(quantised(route.put(x), GOLDEN_ROUNDINGS[quantiser]), expected)


@in_each_place
@pytest.mark.parametrize("name", ["gemm0", "gemm1", "gemm2"])
def test_scales_are_shuffled_as_aiter_shuffles_them(route, name):
    arrays = golden(name)
    x = route.put(arrays["A"])
    data, scales = hip_quantizer.build_hip_quantizer(x.shape[1], x.dtype, EVEN, target_of(x.device))(x)
    valid = arrays["A_scale_sh_valid"][: len(scales)].bool()
    expected = arrays["A_q"], arrays["A_scale_sh"][: len(scales)][valid]
    assert_same_bytes((data, scales.cpu()[valid]), expected)


@in_each_place
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize(("scale", "ties"), list(itertools.product(SCALE_CARRY, TIE_RULES)))
def test_every_bit_pattern(route, dtype, scale, ties):
    """Each value is once a block's maximum, over smaller ones of either sign. NaN and Inf are among them."""
    largest = torch.arange(2**15)[:, None]
    binade = 128 if dtype == torch.bfloat16 else 1024
    bits = (largest - torch.randint(6 * binade, (2**15, 32))).clamp(min=0)
    bits.scatter_(1, largest % 32, largest)
    x = (bits - 2**15 * torch.randint(2, bits.shape)).short().view(dtype).view(-1, 256)
    rounding = Rounding(scale=scale, ties=ties)
    assert_same_bytes(quantised(route.put(x), rounding), encode_blocks(x, rounding))


@in_each_place
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_blocks_are_rotated_first(route, dtype):
    patterns = torch.arange(2**16).short().view(dtype).view(-1, 256)
    x = torch.cat([patterns, normal(2048, 256, dtype=dtype)])
    assert_same_bytes(quantised(route.put(x), EVEN, 32), encode_blocks(rotate_blocks(x, 32), EVEN))


@in_each_place
@pytest.mark.parametrize(("m", "k"), [(1, 32), (33, 96), (70, 2880)])
def test_memcheck_ragged_quantiser(route, m, k):
    x = normal(m, k)
    assert_same_bytes(quantised(route.put(x), EVEN), encode_blocks(x, EVEN))


@in_each_place
def test_a_long_grid_folds(route, monkeypatch):
    monkeypatch.setattr(hip_quantizer, "_QUANTIZER_GRID_WIDTH", 4)
    x = normal(70, 288)
    assert_same_bytes(quantised(guarded(route.put(x)), EVEN), encode_blocks(x, EVEN))


@pytest.mark.gpu
@pytest.mark.usefixtures("gives_memory_back")
def test_more_than_2_to_the_32_values():
    x = torch.randn(2**20 + 45, 4096, dtype=torch.bfloat16, device="cuda")
    data, scales = quantised(x, EVEN)
    assert_same_bytes((data[-90:], scales[-90:]), encode_blocks(x[-90:].cpu(), EVEN))


@pytest.mark.gpu
def test_in_a_new_thread_and_in_a_graph():
    x = normal(33, 96).cuda()
    quantised(x, EVEN)
    with ThreadPoolExecutor(1) as pool:
        assert_same_bytes(pool.submit(quantised, x, EVEN).result(), encode_blocks(x.cpu(), EVEN))
    graph, result = captured(lambda: quantised(x, EVEN))
    x.copy_(normal(33, 96))
    graph.replay()
    assert_same_bytes(result, encode_blocks(x.cpu(), EVEN))
