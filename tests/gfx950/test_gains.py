"""Why the rule's and the rows' tiles are quick, in counts that need no timing model."""

import pytest
import torch
import triton
import triton.language as tl

import fp4gemm
from fp4gemm import Choice, LinearProblem, MoeProblem
from fp4gemm.backends.gfx950.kernels.moe import TileOrder
from fp4gemm.backends.gfx950.kernels.moe_gemms import place_in_grid
from fp4gemm.sim.clock.trace import occupancy_limits
from tests.contract.cases import Layer, assert_accurate, exact_moe
from tests.gfx950.calls import check_in_simulator, compiled_launches, moe_operands, random_weight

pytestmark = pytest.mark.sim


def test_a_short_tile_rounds_only_its_rows_and_divides_nothing():
    x, w = torch.randn(32, 512).bfloat16(), random_weight(4096, 512)
    with fp4gemm.sim.gfx950() as run:
        fp4gemm.linear(x, w)
    [launch] = run.launches
    pairs_rounded = 64 * run.instructions.starting_with("v_cvt_scalef32_pk_fp4")
    assert pairs_rounded == launch.resources.workgroups * 4 * 512 // 2
    assert launch.resources.lds_bytes <= 4 * 512 // 2  # x's codes. The weights go straight to registers
    assert not run.instructions.starting_with("v_rcp")


@pytest.mark.newest_triton
@pytest.mark.parametrize("precision", ["a8w4", "a16w4"])
def test_two_workgroups_of_a_large_layer_share_a_compute_unit(precision):
    """So one multiplies while the other loads. Each upcasts a weight once."""
    problem = LinearProblem(8192, 10240, 8192, precision, layout="aiter")
    unbanded = Choice("two_pass", {"block_m": 128, "block_k": 128, "num_warps": 4, "lds_stages": 2})
    choice = fp4gemm.resolve(problem, "gfx950", route=unbanded if precision == "a8w4" else None)
    held = compiled_launches(problem, choice)[-1].resources
    assert min(occupancy_limits(held).values()) == 2 and not held.spills
    lanes, step = 64 * held.waves_per_workgroup, choice.config["block_n"] * choice.config["block_k"]
    assert 2 * lanes * held.k_loop["v_cvt_scalef32_pk_bf16_fp4"] == step * (precision == "a16w4")
    check_in_simulator(LinearProblem(130, 300, 1184, precision, layout="aiter"), choice)


def test_a_busy_down_gemm_multiplies_no_padding_where_i_is_384():
    choice = fp4gemm.resolve(MoeProblem(8192, 384, 7168, 384, 6, "a8w4", layout="aiter"), "gfx950")
    layer = Layer(*moe_operands(torch.zeros(128, 1), 1, 384, 512))
    with fp4gemm.sim.gfx950() as run:
        y = fp4gemm.moe(*layer, precision="a8w4", route=Choice("two_stage", choice.config))
    assert_accurate(y, exact_moe(layer, precision="a8w4"))
    assert run.launches[2].instructions.mfma == 128 * 512 * 384 // (16 * 16 * 128)


@triton.jit
def record_places(out, columns: tl.constexpr, order: tl.constexpr):
    row, column = place_in_grid(tl.program_id(0), columns, order)
    tl.store(out + tl.program_id(0), row * columns + column)


@pytest.mark.parametrize(("whole_rows", "dies"), [(False, 3), (True, 1)])
def test_with_whole_rows_one_die_fetches_a_tile_of_x(whole_rows, dies):
    places = torch.empty(64 * 3, dtype=torch.int32)
    with fp4gemm.sim.gfx950():
        record_places[(len(places),)](places, 3, TileOrder(4, whole_rows), num_warps=1)
    assert sorted(places.tolist()) == list(range(len(places)))
    assert {len(row.unique()) for row in (places.argsort() % 8).view(64, 3)} == {dies}


def test_many_busy_experts_are_right_in_that_order():
    layer = Layer(*moe_operands(torch.randint(128, (300, 2)) // 8 * 8, 128, 96, 160))
    with fp4gemm.sim.gfx950():
        y = fp4gemm.moe(*layer, route=Choice("two_stage", {"block_m": 64, "block_n": 64, "down_block_n": 64}))
    assert_accurate(y, exact_moe(layer))
