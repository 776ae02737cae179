"""The pieces that the kernels are made of, each against its definition."""

import pytest
import torch
import triton
import triton.language as tl

import fp4gemm
from fp4gemm import MoeProblem, Rounding
from fp4gemm.backends.common.moe_sort import find_tile, most_tiles
from fp4gemm.backends.common.quantizer_spec import QuantizerSpec
from fp4gemm.backends.gfx950.kernels.dense import band_inverse, tile_of_program
from fp4gemm.backends.gfx950.kernels.moe_sort_quantize import sort_and_quantize
from fp4gemm.backends.gfx950.kernels.quantizer import quantize_with_triton
from fp4gemm.format.mxfp8 import encode_mxfp8
from fp4gemm.format.rotation import rotate_blocks
from fp4gemm.format.rounding import SCALE_CARRY, TIE_RULES, encode_blocks
from fp4gemm.problem import MoeOperands
from fp4gemm.target import target_of
from fp4gemm.tools.report.assumptions import check_every_code_under_every_scale, every_value


@pytest.fixture(
    params=[pytest.param("cpu", marks=pytest.mark.sim), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def device(request):
    if request.param == "cuda":
        yield "cuda"
    else:
        with fp4gemm.sim.gfx950():
            yield "cpu"


def skip_without_gfx950(device):
    if target_of(torch.device(device)).arch != "gfx950":
        pytest.skip("needs gfx950's instructions")


def quantised(x, spec):
    """With one block in a row, its scale is the first of that row's eight."""
    codes, scales = quantize_with_triton(x, spec)
    return codes, scales[: len(x), :1]


@pytest.mark.parametrize("hardware", [True, False], ids=["hardware", "software"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("ties", TIE_RULES)
@pytest.mark.parametrize("scale", [pytest.param("even", marks=pytest.mark.newest_triton), "floor", "rceil"])
def test_every_value_quantises_as_defined(device, scale, ties, dtype, hardware):
    if hardware:
        skip_without_gfx950(device)
    x = every_value(dtype)
    codes, scales = quantised(
        x.to(device), QuantizerSpec(4, SCALE_CARRY[scale], ties == "away", False, hardware)
    )
    expected_codes, expected_scales = encode_blocks(x, Rounding(scale=scale, ties=ties))
    assert torch.equal(scales.cpu(), expected_scales)
    assert torch.equal(codes.cpu(), expected_codes)


@pytest.mark.newest_triton
@pytest.mark.parametrize("hardware", [True, False], ids=["hardware", "software"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_value_becomes_mxfp8_as_defined(device, dtype, hardware):
    if hardware:
        skip_without_gfx950(device)
    x = every_value(dtype)
    actual = quantised(x.to(device), QuantizerSpec(8, SCALE_CARRY["even"], False, False, hardware))
    torch.testing.assert_close([part.cpu() for part in actual], list(encode_mxfp8(x)), rtol=0, atol=0)


@pytest.mark.newest_triton
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_blocks_are_rotated_to_the_bit(device, dtype):
    x = torch.cat([every_value(dtype)[::3], torch.randn(1 << 14, 32).to(dtype)])
    (actual,) = quantize_with_triton(x.to(device), QuantizerSpec(16, 0, False, True, False))
    torch.testing.assert_close(actual.cpu(), rotate_blocks(x, 32), rtol=0, atol=0, equal_nan=True)


@pytest.mark.newest_triton
@pytest.mark.parametrize("form", ["native", "portable"])
@pytest.mark.parametrize("precision", ["a4w4", "a8w4", "a16w4"])
def test_every_code_under_every_scale_is_multiplied_exactly(device, precision, form):
    if form == "native":
        skip_without_gfx950(device)
    check_every_code_under_every_scale(device, precision, form)


@triton.jit(do_not_specialize=["tiles_m", "tiles_n", "inverse"])
def record_tiles(out, tiles_m, tiles_n, inverse):
    row, column = tile_of_program(tiles_m.to(tl.uint32), tiles_n.to(tl.uint32), inverse, 8)
    tl.store(out + tl.program_id(0), row * tiles_n + column)


def tiles_by_program(device, tiles_m, tiles_n):
    out = torch.empty(tiles_m * tiles_n, dtype=torch.int32, device=device)
    record_tiles[(len(out),)](out, tiles_m, tiles_n, band_inverse(tiles_m), num_warps=1)
    return out.cpu()


@pytest.mark.parametrize(
    "tiles", [(1, 1), (1, 17), (3, 2), (8, 8), (9, 5), (23, 1), (19, 13), (7, 300), (16, 3)], ids=str
)
def test_every_tile_has_one_program(device, tiles):
    assert sorted(tiles_by_program(device, *tiles).tolist()) == list(range(tiles[0] * tiles[1]))


def test_programs_that_share_weights_share_a_die(device):
    columns = (tiles_by_program(device, 4, 56) % 56).view(-1, 8)
    assert [len(columns[:, die].unique()) for die in range(8)] == [56 // 8] * 8


@triton.jit
def record_moe_tiles(first_rows, out, experts: tl.constexpr):
    tile = find_tile(first_rows, tl.program_id(0), experts, 16)
    for part in tl.static_range(3):
        tl.store(out + 3 * tl.program_id(0) + part, tile[part])


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "spread"),
    [(1, 3, 5, 5), (100, 3, 5, 1), (3000, 3, 5, 7), (500, 9, 257, 300), (10, 9, 1100, 1100)],
)
def test_slots_are_sorted_into_tiles(device, tokens, top_k, experts, spread):
    ids = torch.randint(-1, spread, (tokens, top_k), dtype=torch.int32)
    ids[0] = experts - 1
    problem, x = MoeProblem(tokens, 32, 32, experts, top_k), torch.empty(tokens, 32, device=device).bfloat16()
    operands = MoeOperands(x, None, None, None, ids.to(device))
    result = sort_and_quantize(problem, operands, None, QuantizerSpec(4, 0, False, False, False))
    tiles = torch.empty(most_tiles(problem, 16), 3, dtype=torch.int32, device=device)
    record_moe_tiles[(len(tiles),)](result.first_rows, tiles, experts)
    row_of_slot, token_of_row, first_rows = (part.cpu() for part in result)

    ids = ids.flatten()
    slots = ((ids >= 0) & (ids < experts)).nonzero()[:, 0]
    slots = slots[row_of_slot[slots].argsort()]
    assert row_of_slot[slots].tolist() == list(range(len(slots)))
    assert (ids[slots].diff() >= 0).all()
    assert (row_of_slot == -1).sum() == len(ids) - len(slots)
    assert token_of_row[: len(slots)].tolist() == (slots // top_k).tolist()
    bounds = [0, *ids[slots].bincount(minlength=experts).cumsum(0).tolist()]
    assert first_rows.tolist() == bounds
    expected = [
        [expert, row, min(16, bounds[expert + 1] - row)]
        for expert in reversed(range(experts))
        for row in range(bounds[expert], bounds[expert + 1], 16)
    ]
    assert tiles[: len(expected)].tolist() == expected
    assert not tiles[len(expected) :, 2].any()


@pytest.mark.parametrize(("counts", "tiles"), [([17, 1, 33], 6), ([1, 1, 0], 2), ([16, 1, 1], 3)])
def test_most_tiles_is_what_the_worst_routing_needs(counts, tiles):
    assert most_tiles(MoeProblem(sum(counts), 32, 32, 3, 1), 16) == tiles == sum(-(-n // 16) for n in counts)
