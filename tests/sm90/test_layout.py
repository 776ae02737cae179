"""The prepared bytes, read as weights.cuh reads them. Packing and unpacking would agree on any order."""

import re

import pytest
import torch

from fp4gemm import MXFP4Tensor
from fp4gemm.backends.sm90.compiler import SOURCES
from tests.contract.cases import random_weight, scaled_weight
from tests.support import E2M1, exact_values

HEADER = (SOURCES / "weights.cuh").read_text()
CONSTANTS = {name: int(value) for name, value in re.findall(r"([A-Z_]+) = (\d+)[,;]", HEADER)}


def offset(function, lane, **arguments):
    """Evaluates one of the header's one-line functions."""
    expression = re.search(rf"int {function}\(.*?\) {{ return (.*?); }}", HEADER)[1]
    return eval(expression, {**CONSTANTS, **arguments, "lane_id": lambda: lane})


def lanes_block(piece, top, half, lane, row):
    start = offset("codes_offset", lane, half=half, row=row)
    words = piece[start : start + 16].view(torch.int32).tolist()
    # ByteTable: magnitudes in order of nibble, and signs at the top of each byte, then four bits lower.
    codes = [
        word >> 4 * i & 7 | (word << i // 4 * 4 >> i % 4 * 8 + 7 & 1) << 3 for word in words for i in range(8)
    ]
    exponent = int(piece[offset("exponents_offset", lane, half=half) + row])
    return E2M1[codes] * 2.0 ** ((exponent + top - CONSTANTS["TOP_EXPONENT"]) % 256 - 127)


def test_each_lane_finds_its_block_where_the_kernels_look():
    w = scaled_weight(random_weight(64, 256), torch.randint(-9, 9, (64, 8)))
    prepared, found = w.with_layout("hopper"), torch.zeros(64, 8, 32, dtype=torch.float64)
    for n in range(64):
        for block in range(8):
            # Lane 4g + t holds block t of rows 2g and 2g + 1 of its warp's 16.
            place = n // 16 % 2, n % 16 // 2 * 4 + block % 4, n % 2
            piece = prepared.data[n // 32, block // 4]
            found[n, block] = lanes_block(piece, int(prepared.scales[n, 0]), *place)
    assert torch.equal(found.flatten(1), exact_values(*w.to_packed()))


@pytest.mark.parametrize(
    ("scales", "wide"),
    [((127, 101), 0), ((127, 100), 1), ((60, 58), 0), ((0, 1), 0), ((254, 250), 0), ((127, 255), 1)],
)
def test_only_a_row_that_fp8_cannot_hold_takes_the_slow_path(scales, wide):
    w = MXFP4Tensor.from_packed(torch.full((1, 32), 0x35).byte(), torch.tensor([scales]).byte())
    assert w.with_layout("hopper").scales[0, 1] == wide
    assert w.with_layout("hopper").to_packed()[1].tolist() == [list(scales)]


def test_a_block_of_zeros_widens_no_row():
    data = torch.tensor([[0x88] * 16 + [0x22] * 16]).byte()
    assert (
        MXFP4Tensor.from_packed(data, torch.tensor([[0, 127]]).byte()).with_layout("hopper").scales[0, 1] == 0
    )
