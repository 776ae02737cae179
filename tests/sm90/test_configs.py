"""The contract suite runs each route's usual configs. These are the others that a row may name."""

import random

import pytest
import torch

import fp4gemm
from fp4gemm import Choice, LinearProblem, MoeProblem, MXFP4Tensor
from fp4gemm.backends.registry import named_target
from fp4gemm.backends.sm90.geometry.dense import InPlacePipeline
from fp4gemm.backends.sm90.routes import SM90
from fp4gemm.format.rotation import ROTATIONS
from tests.contract.cases import (
    EXPERTS,
    HIDDEN,
    INTER,
    Layer,
    exact_linear,
    exact_moe,
    random_layer,
    scaled_weight,
    spread,
)
from tests.support import excess_error

on_hopper = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0), reason="needs sm_90"
)
pytestmark = [pytest.mark.gpu, on_hopper]
PRECISIONS = [
    ("a4w4", torch.bfloat16),
    ("a4w4", torch.float16),
    ("a8w4", torch.bfloat16),
    ("a8w4", torch.float16),
    ("a16w4", torch.bfloat16),
    ("a16w4", torch.float16),
]


def random_choice(name, problem, draw, **given):
    """Sets the options one at a time, each to any value that leaves the config possible."""
    route = SM90.find(problem.op, name)
    for option in draw.sample(free := sorted(route.options.keys() - given), len(free)):
        tried = {**given, option: draw.choice(route.options[option])}
        if not route.rejects(
            route.complete(tried, problem, named_target("sm_90")), problem, named_target("sm_90")
        ):
            given = tried
    return Choice(name, given)


def weight_with_wide_rows(*shape, rotation=None):
    data, scales = fp4gemm.quantize(torch.randn(shape, device="cuda") / shape[-1] ** 0.5).to_packed()
    scales[..., 5::37, 1:] -= 35
    data[..., 5::37, :16:2] = 0
    return MXFP4Tensor.from_packed(data, scales, rotation=rotation)


def tokens_with_wide_rows(m, k, dtype):
    x = torch.randn(m, k, device="cuda")
    if dtype == torch.bfloat16:
        x[2::9, 64:96] *= 2.0**-40
    return x.to(dtype)


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("name", ["direct", "split_k", "one_pass", "two_pass"])
def test_any_dense_config_is_right_memcheck(name, seed):
    draw, (precision, dtype), rotation = random.Random(seed), PRECISIONS[seed % 6], ROTATIONS[seed // 6 % 2]
    if name == "one_pass":
        precision, dtype, rotation = "a16w4", torch.bfloat16, None
    m, n, k = draw.choice([3, 21, 300, 1100]), draw.choice([77, 2113]), 32 * draw.choice([3, 37, 91])
    choice = random_choice(name, LinearProblem(m, n, k, precision, dtype, "hopper"), draw)
    x, w, bias = (
        tokens_with_wide_rows(m, k, dtype),
        weight_with_wide_rows(n, k, rotation=rotation),
        torch.randn(n, device="cuda"),
    )
    y = fp4gemm.linear(x, w.prepare(), bias, precision=precision, route=choice)
    assert excess_error(y, exact_linear(x, w, bias, precision=precision)) < 1e-4, choice


@pytest.mark.parametrize("precision", ["a4w4", "a16w4"])
@pytest.mark.parametrize("block_m", [176, 208, 240])
def test_a_tile_of_two_slices_with_a_short_last_batch(block_m, precision):
    x, w = tokens_with_wide_rows(500, 608, torch.bfloat16), weight_with_wide_rows(200, 608)
    choice = Choice("two_pass", {"block_m": block_m, "block_n": 64, "steps": 2})
    y = fp4gemm.linear(x, w.prepare(), precision=precision, route=choice)
    assert excess_error(y, exact_linear(x, w, precision=precision)) < 1e-4


@pytest.mark.parametrize("block_m", [176, 264, 344])
@pytest.mark.parametrize("m", [130, 500, 3001])
def test_one_pass_with_tiles_that_overlap_or_overhang(block_m, m):
    x, w = tokens_with_wide_rows(m, 608, torch.bfloat16), weight_with_wide_rows(2113, 608)
    y = fp4gemm.linear(
        x, w.prepare(), precision="a16w4", route=Choice("one_pass", {"block_m": block_m, "block_n": 128})
    )
    assert excess_error(y, exact_linear(x, w, precision="a16w4")) < 1e-4


@pytest.mark.parametrize(("m", "block_m"), [(130, 176), (1300, 264), (2049, 232), (3001, 184)])
def test_narrow_tiles_change_no_bit(m, block_m):
    x, w = tokens_with_wide_rows(m, 608, torch.bfloat16), weight_with_wide_rows(5090, 608).prepare()
    tile = {"block_m": block_m, "block_n": 128, "splits": 1}
    assert InPlacePipeline(608, False, block_m, 128, 1, narrow=True).narrow_columns(m, 5090, 132) > 0
    narrow, wide = (
        fp4gemm.linear(x, w, precision="a16w4", route=Choice("one_pass", {**tile, "narrow": flag}))
        for flag in (True, False)
    )
    assert torch.equal(narrow, wide)


@pytest.mark.parametrize(("block_m", "splits"), [(264, 2), (256, 3)])
def test_a_split_k_is_summed_where_the_ring_was(block_m, splits):
    x, w = tokens_with_wide_rows(513, 2912, torch.bfloat16), weight_with_wide_rows(2113, 2912)
    choice = Choice("one_pass", {"block_m": block_m, "block_n": 128, "splits": splits})
    y = fp4gemm.linear(x, w.prepare(), precision="a16w4", route=choice)
    assert excess_error(y, exact_linear(x, w, precision="a16w4")) < 1e-4


@pytest.mark.parametrize(("teams", "steps", "turns"), [(2, 2, 1), (2, 1, 3)])
def test_teams_share_a_ring_too_short_for_a_tile_each(teams, steps, turns):
    x, gate_up, down, *routing = random_layer(700, 9, 160, 512, 3, device="cuda")
    operands = x.cuda(), gate_up.prepare(), down.prepare(), *(tensor.cuda() for tensor in routing)
    tile = {"block_m": 144, "down_block_n": 64, "shared_sums": True, "chunk": 512}
    route = Choice("two_stage", {**tile, "down_teams": teams, "down_steps": steps, "down_turns": turns})
    y, expected = fp4gemm.moe(*operands, route=route), fp4gemm.moe(*operands, route="torch").double()
    assert (y - expected).norm() / expected.norm() < 2e-3
    assert all(torch.equal(fp4gemm.moe(*operands, route=route), y) for _ in range(20))


def test_experts_that_cancel_show_fp16_partials_and_not_fp32_ones():
    """Two equal experts, weighted 1 and -0.99. Their biases make them round differently."""
    layer = random_layer(64, experts=2, device="cuda")
    (codes, scales), (down_codes, down_scales) = layer.gate_up.to_packed(), layer.down.to_packed()
    codes[1], scales[1], down_codes[1], down_scales[1] = codes[0], scales[0], down_codes[0], down_scales[0]
    bias = torch.randn(2, layer.x.shape[1], device="cuda") / 100
    routing = torch.tensor([[1, -0.99]] * 64, device="cuda"), torch.tensor([[0, 1]] * 64, device="cuda")
    layer = Layer(layer.x.cuda(), layer.gate_up, layer.down, *routing)
    exact = exact_moe(layer, down_bias=bias)

    def error(fp32):
        route = Choice("two_stage", {"down": "rows", "fp32_partials": fp32})
        banks = layer.gate_up.prepare(), layer.down.prepare()
        return excess_error(fp4gemm.moe(layer.x, *banks, *routing, down_bias=bias, route=route), exact)

    assert error(True) < 1e-3 < error(False) < 2**-11 / 0.01


@pytest.mark.parametrize("precision", ["a4w4", "a8w4"])
@pytest.mark.parametrize("span", [0, 12, 24, 100])
def test_partials_scaled_by_their_bound_have_the_bits_of_those_scaled_by_their_size(span, precision):
    """A bias rules the bound out. Columns and blocks far apart in size leave results too small for it."""
    x, gate_up, down, *routing = random_layer(300, device="cuda")
    blocks = spread(INTER // 32, min(span, 24)).cuda()
    rows = torch.cat([torch.zeros_like(blocks), blocks]).repeat_interleave(32)
    gate_up = scaled_weight(gate_up, rows[:, None])
    down = scaled_weight(down, spread(HIDDEN, span).cuda()[:, None] - blocks)
    operands = x.cuda(), gate_up.prepare(), down.prepare(), *(tensor.cuda() for tensor in routing)
    plain, biased = (
        fp4gemm.moe(
            *operands, precision=precision, down_bias=bias, route=Choice("two_stage", {"down": "rows"})
        )
        for bias in (None, torch.zeros(EXPERTS, HIDDEN, device="cuda"))
    )
    assert plain.any() and torch.equal(plain, biased)


def test_a_sorting_block_with_more_slots_than_it_can_list():
    x, gate_up, down, weights, ids = random_layer(5000, experts=64, device="cuda")
    ids[:, 0] = 7
    operands = x.cuda(), gate_up.prepare(), down.prepare(), weights.cuda(), ids.cuda()
    y, expected = fp4gemm.moe(*operands), fp4gemm.moe(*operands, route="torch").double()
    assert ((y - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.1
    assert (y - expected).norm() / expected.norm() < 2e-3


@pytest.mark.parametrize("block_m", [16, 64], ids=["three launches", "four"])
def test_an_intermediate_too_large_for_the_fast_path_is_exact(block_m):
    """At 2^116, its products with normalised weights would overflow fp32."""
    gate_up = fp4gemm.quantize(torch.randn(3, 192, 160, device="cuda") / 160**0.5)
    down = fp4gemm.quantize(torch.randn(3, 160, 96, device="cuda") * 2.0**-20)
    x = torch.randn(20, 160, device="cuda").bfloat16()
    x[::3] *= 2.0**58
    routing = torch.rand(20, 2, device="cuda"), torch.randint(3, (20, 2), device="cuda")
    operands = x, gate_up.prepare(), down.prepare(), *routing
    y = fp4gemm.moe(*operands, precision="a16w4", route=Choice("two_stage", {"block_m": block_m}))
    expected = fp4gemm.moe(*operands, precision="a16w4", route="torch").double()
    assert ((y - expected).norm(dim=1) / expected.norm(dim=1)).max() < 2e-3


@pytest.mark.parametrize("precision", ["a4w4", "a16w4"])
@pytest.mark.parametrize("block_m", [8, 16, 32])
def test_repeated_ids_leave_empty_tiles(block_m, precision):
    """Tiles are reserved for every slot, and a token's repeats of an expert share one row."""
    x, gate_up, down, *_ = random_layer(10, experts=4, device="cuda")
    routing = torch.rand(10, 16, device="cuda"), torch.arange(160, device="cuda").view(10, 16) % 2
    operands = x.cuda(), gate_up.prepare(), down.prepare(), *routing
    y = fp4gemm.moe(*operands, precision=precision, route=Choice("two_stage", {"block_m": block_m}))
    expected = fp4gemm.moe(*operands, precision=precision, route="torch").double()
    assert (y - expected).norm() / expected.norm() < 2e-3


def test_chunks_give_the_bits_of_separate_calls():
    banks = [
        fp4gemm.quantize(torch.randn(shape, device="cuda")).prepare()
        for shape in [(4, 192, 160), (4, 160, 96)]
    ]
    x, weights = torch.randn(600, 160, device="cuda").bfloat16(), torch.rand(600, 2, device="cuda")
    ids, route = torch.randint(4, (600, 2), device="cuda"), Choice("two_stage", {"chunk": 256, "block_m": 64})
    chunks = zip(x.split(256), weights.split(256), ids.split(256), strict=True)
    separate = torch.cat([fp4gemm.moe(part, *banks, *routing, route=route) for part, *routing in chunks])
    assert torch.equal(fp4gemm.moe(x, *banks, weights, ids, route=route), separate)


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize(
    ("name", "given"),
    [("two_stage", {"down": "sums"}), ("two_stage", {"down": "rows"}), ("per_slot", {})],
    ids=["sums", "rows", "per_slot"],
)
def test_any_moe_config_is_right_and_repeats_its_bits_memcheck(name, given, seed):
    draw, (precision, dtype) = random.Random(seed), PRECISIONS[seed % 6]
    m, inter, hidden = draw.choice([5, 90, 700]), draw.choice([96, 256, 544, 4128]), draw.choice([160, 1120])
    experts, top_k = draw.choice([3, 41]), 3
    choice = random_choice(
        name, MoeProblem(m, inter, hidden, experts, top_k, precision, dtype, "hopper"), draw, **given
    )
    shapes = (experts, 2 * inter, hidden), (experts, hidden, inter)
    banks = [weight_with_wide_rows(*shape, rotation=ROTATIONS[seed // 6 % 2]) for shape in shapes]
    routing = torch.rand(m, top_k, device="cuda"), torch.randint(-1, experts, (m, top_k), device="cuda")
    routing[1][:, 0] = 1
    operands = tokens_with_wide_rows(m, hidden, dtype), *(bank.prepare() for bank in banks), *routing
    y = fp4gemm.moe(*operands, precision=precision, route=choice)
    expected = fp4gemm.moe(*operands, precision=precision, route="torch").double()
    row_errors = (y - expected).norm(dim=1) / expected.norm(dim=1)
    # A flipped rounding of the intermediate can move a rare row further.
    assert row_errors.quantile(0.98) < 2e-3, choice
    assert row_errors.max() < 0.1, choice
    assert all(torch.equal(fp4gemm.moe(*operands, precision=precision, route=choice), y) for _ in range(5))
