"""The banded ring: why it is quick, and that it is right at every edge."""

import itertools
import re

import pytest
import torch

import fp4gemm
from fp4gemm import Choice, LinearProblem, MoeProblem
from tests.contract.cases import Layer, assert_accurate, exact_moe
from tests.gfx950.calls import check_in_simulator, compiled_launches, moe_operands, random_weight

pytestmark = pytest.mark.sim
RING = {"block_n": 256, "block_k": 128, "num_warps": 8, "lds_stages": 3, "waves_per_eu": 2}
TILES = {
    "a8w4": Choice("two_pass", {**RING, "block_m": 256}),
    "a16w4": Choice("direct", {**RING, "block_m": 128}),
}


def simulated_gemm(m, k, precision):
    x, w = torch.randn(m, k).bfloat16(), random_weight(256, k)
    with fp4gemm.sim.gfx950() as run:
        fp4gemm.linear(x, w, precision=precision, route=TILES[precision])
    return run.launches[-1], w


@pytest.mark.newest_triton
@pytest.mark.parametrize("k", [384, 1024, 1184], ids=["three steps", "whole pairs", "ragged"])
@pytest.mark.parametrize("precision", TILES)
def test_ragged_tiles_are_right(precision, k):
    check_in_simulator(LinearProblem(300, 270, k, precision, layout="aiter"), TILES[precision])


@pytest.mark.parametrize(("precision", "depth"), [("a8w4", 128), ("a16w4", 32)])
def test_it_multiplies_only_the_bands_that_have_rows_and_loads_each_scale_once(precision, depth):
    gemm, w = simulated_gemm(90, 1024, precision)
    assert gemm.instructions.mfma == 96 * 256 * 1024 // (16 * 16 * depth)
    assert gemm.bytes_read(w.scales) == 256 * 1024 // 32


def test_a_step_has_one_barrier():
    """Triton 3.9 adds more, before loads."""
    short, long = (simulated_gemm(256, k, "a8w4")[0].instructions["s_barrier"] for k in (1024, 2048))
    assert long - short == RING["num_warps"] * 1024 // RING["block_k"]


@pytest.mark.newest_triton
@pytest.mark.parametrize("precision", TILES)
def test_mfmas_stand_between_its_loads_and_nothing_spills(precision):
    problem = LinearProblem(8192, 10240, 8192, precision, layout="aiter")
    gemm = compiled_launches(problem, fp4gemm.resolve(problem, "gfx950", route=TILES[precision]))[-1]
    kinds = (
        found[0] for line in gemm.kernel.lines if (found := re.match("v_mfma|buffer_load", line.mnemonic))
    )
    _, *in_loop = (len(list(run)) for kind, run in itertools.groupby(kinds) if kind == "buffer_load")
    assert max(in_loop) <= 2 and not gemm.resources.spills


@pytest.mark.newest_triton
@pytest.mark.parametrize(("precision", "tokens", "rows"), [("a8w4", 8192, 150), ("a16w4", 4096, 80)])
def test_a_busy_expert_reads_gate_and_up_once_and_down_takes_it_in_halves(precision, tokens, rows):
    choice = fp4gemm.resolve(MoeProblem(tokens, 512, 7168, 384, 6, precision, layout="aiter"), "gfx950")
    layer = Layer(*moe_operands(torch.randperm(rows + 5)[:, None] // rows, 2, 128, 512))
    with fp4gemm.sim.gfx950() as run:
        y = fp4gemm.moe(*layer, precision=precision, route=choice)
    assert_accurate(y, exact_moe(layer, precision=precision))
    assert run.bytes_read(layer.gate_up.data) == layer.gate_up.data.nbytes
    assert run.bytes_read(layer.down.data) == 3 * layer.down.data[0].nbytes
