"""What the kernels execute and read, by the simulator's counts."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

import fp4gemm
from fp4gemm import Choice, LinearProblem, MoeProblem
from fp4gemm.tools.harness.shapes import SUITES
from tests.contract.cases import Layer, assert_accurate, exact_moe
from tests.gfx950.calls import exact_product, launch_on_blanks, moe_operands, random_weight
from tests.gfx950.counts import (
    benchmark_routing,
    expert_bytes,
    moe_traffic,
    simulate_linear,
    software_quantiser,
    token_tiles,
)
from tests.support import excess_error

pytestmark = pytest.mark.sim
CONTEST_SHAPES = [(problem.m, problem.n, problem.k) for problem in SUITES["contest"]]
LAUNCHES = {"direct": 1, "split_k": 2, "two_pass": 2}


@pytest.mark.slow
@pytest.mark.parametrize("shape", CONTEST_SHAPES, ids=str)
def test_a_contest_shape_whole(shape):
    m, n, k = shape
    x, w = torch.randn(m, k).bfloat16(), fp4gemm.quantize(torch.randn(n, k).bfloat16()).with_layout("aiter")
    choice = fp4gemm.resolve(LinearProblem(*shape, layout="aiter"), "gfx950")
    y, run = simulate_linear(x, w)
    assert torch.equal(y, exact_product(x, w).bfloat16())
    assert len(run.launches) == LAUNCHES[choice.route]
    row_tiles = -(-m // choice.config["block_m"])
    assert run.load_widths(w.data) == {16: row_tiles * n * k // 2}
    assert run.bytes_read(w.scales) == row_tiles * n * k // 32
    with software_quantiser():
        same, software = simulate_linear(x, w)
    assert torch.equal(same, y) and software.instructions.mfma == run.instructions.mfma
    saved = software.instructions.valu - run.instructions.valu
    assert saved >= 20 * run.instructions.starting_with("v_cvt_scalef32_pk_fp4") > 0


@pytest.mark.parametrize(
    ("route", "layout", "precision"),
    [
        pytest.param("direct", "aiter", "a4w4", marks=pytest.mark.newest_triton),
        pytest.param("split_k", "plain", "a4w4", marks=pytest.mark.newest_triton),
        pytest.param("two_pass", "aiter", "a4w4", marks=pytest.mark.newest_triton),
        ("direct", "aiter", "a16w4"),
        ("two_pass", "plain", "a4w4"),
        ("split_k", "plain", "a16w4"),
    ],
)
def test_weights_load_16_bytes_a_lane_once_for_each_row_tile(route, layout, precision):
    x, w = torch.randn(70, 1312).bfloat16(), random_weight(208, 1312, layout=layout)
    with fp4gemm.sim.gfx950() as run:
        y = fp4gemm.linear(x, w, precision=precision, route=Choice(route, {"block_m": 32, "block_n": 128}))
    assert excess_error(y, exact_product(x, w, precision)) < 1e-6
    assert len(run.launches) == LAUNCHES[route]
    assert run.load_widths(w.data) == {16: 3 * w.data.nbytes}
    assert run.bytes_written(y) == y.nbytes


@pytest.mark.slow
def test_moe_reads_an_active_expert_once_for_each_token_tile_and_little_else():
    """A benchmark row with its true I, its 16 tokens sent to few of the experts, and H cut."""
    choice = fp4gemm.resolve(MoeProblem(16, 256, 7168, 257, 9, layout="aiter"), "gfx950")
    choice = replace(choice, config={**choice.config, "fp32_partials": True})
    operands = moe_operands(benchmark_routing(16, 65) * 2, 129, 256, 1024)
    y, tiles, loaded, distinct = moe_traffic(operands, choice)
    assert torch.allclose(y, fp4gemm.moe(*operands), rtol=2**-7, atol=1e-6)
    assert tiles == len(operands[-1].unique()) < 65
    assert loaded.weights == distinct.weights == tiles * expert_bytes(256, 1024)
    assert distinct.other < distinct.weights / 10


@pytest.mark.slow
def test_busy_experts_read_only_weights_activations_and_16_bit_rows():
    """A benchmark row with its true I and its load on each expert, and the rest cut."""
    tokens, experts, top_k, inter, hidden = 256, 5, 3, 512, 1024
    choice = fp4gemm.resolve(MoeProblem(512, inter, 7168, 33, 9, layout="aiter"), "gfx950")
    operands = moe_operands(benchmark_routing(tokens, experts, top_k), experts, inter, hidden)
    x, gate_up, down, _, ids = operands
    with fp4gemm.sim.gfx950() as run:
        y = fp4gemm.moe(*operands, route=choice)
    assert_accurate(y, exact_moe(Layer(*operands)))

    slots, tiles, config = ids.numel(), token_tiles(ids, choice), choice.config
    assert tiles > experts
    weights = tiles * (gate_up.data[0].nbytes + down.data[0].nbytes)
    assert run.bytes_read(gate_up.data) + run.bytes_read(down.data) == weights
    assert run.launches[2].bytes_written() == slots * (2 * hidden + 4 * hidden // config["down_block_n"])

    banks = sum(part.nbytes for bank in (gate_up, down) for part in (bank.data, bank.scales))
    quantised, rows = (x.numel() + slots * inter) * 17 // 32, run.launches[2].bytes_written()
    index_bytes = run.distinct_bytes_read() - (banks + x.nbytes + quantised + rows)
    assert 0 < index_bytes < 5 * 4 * slots  # four arrays with an entry for each slot, and the tiles


LIGHT_AND_BUSY = Choice(
    "two_stage",
    {"block_m": 16, "busy_block_m": 128, "block_n": 128, "down_block_n": 128, "fp32_partials": True},
)


@pytest.mark.newest_triton
def test_a_shared_expert_takes_dense_tiles_beside_light_experts():
    tokens, light, inter, hidden = 256, 32, 256, 512
    ids = torch.stack([torch.arange(tokens) % light, torch.full((tokens,), 39)], 1)
    operands = moe_operands(ids, 40, inter, hidden)
    with fp4gemm.sim.gfx950() as run:
        y = fp4gemm.moe(*operands, route=LIGHT_AND_BUSY)
    assert torch.allclose(y, fp4gemm.moe(*operands), rtol=2**-7, atol=1e-6)
    assert [each.name for each in run.launches] == [
        "fp4gemm_moe_sort_quantize",
        "fp4gemm_moe_gate_up",
        "fp4gemm_moe_down",
        "fp4gemm_moe_combine",
    ]
    # The shared expert wastes no MFMA and is read twice. A light one is padded to 16 rows, not to 128.
    assert run.instructions.mfma == (tokens + light * 16) * 3 * inter * hidden // (16 * 16 * 128)
    for bank in operands[1:3]:
        assert run.load_widths(bank.data) == {16: (2 + light) * bank.data[0].nbytes}
    # The intermediate reaches memory as MXFP4 alone.
    tiles = run.launches[1].resources.workgroups // (2 * inter // 128)
    assert run.launches[1].bytes_written() == ids.numel() * inter * 17 // 32 + 8 * tiles


@pytest.mark.slow
def test_moe_work_grows_no_faster_than_the_slots():
    def instructions(tokens):
        with fp4gemm.sim.gfx950() as run:
            fp4gemm.moe(*moe_operands(benchmark_routing(tokens, 40, 2), 40, 128, 512), route=LIGHT_AND_BUSY)
        return run.instructions.total()

    assert instructions(5120) <= 10 * instructions(512)


def test_moe_scratch_grows_no_faster_than_the_slots():
    problem = MoeProblem(512, 256, 7168, 257, 9, layout="aiter", rounding=fp4gemm.Rounding(ties="away"))
    storing_rows = Choice("two_stage", {"down_block_n": 256})
    choice, new_empty = fp4gemm.resolve(problem, "gfx950", route=storing_rows), torch.Tensor.new_empty

    def scratch_bytes(tokens):
        sizes = []

        def counted(*args, **options):
            sizes.append((tensor := new_empty(*args, **options)).nbytes)
            return tensor

        with fp4gemm.sim.gfx950(execute=False), mock.patch.object(torch.Tensor, "new_empty", counted):
            launch_on_blanks(replace(problem, m=tokens), choice)
        return sum(sizes)

    assert 512 * 9 * 7168 * 2 < scratch_bytes(512) < 1.06 * 512 * 9 * 7168 * 2
    assert scratch_bytes(5120) <= 10 * scratch_bytes(512)
