"""MoE where down does the summing. The contract has a runner for it too, on layers of one window."""

import pytest
import torch

import fp4gemm
from fp4gemm import Choice, MoeProblem
from tests.contract.cases import Layer, exact_moe
from tests.contract.probes import Allocations
from tests.gfx950.calls import moe_operands
from tests.gfx950.counts import benchmark_routing
from tests.support import excess_error

pytestmark = pytest.mark.sim
TILE = {"block_m": 16, "busy_block_m": 32, "block_n": 64, "num_warps": 2}


def run_moe(layer, precision="a4w4", **config):
    with fp4gemm.sim.gfx950() as run, Allocations(0xFF):
        y = fp4gemm.moe(*layer, precision=precision, route=Choice("two_stage", {**TILE, **config}))
    return y, run


def test_it_saves_a_launch_stores_only_the_result_and_reads_a_light_expert_once():
    layer = Layer(*moe_operands(torch.arange(480).view(120, 4) % 40, 40, 256, 64))
    (y, fused), (_, apart) = (run_moe(layer, combine_tokens=tokens) for tokens in (128, 0))
    assert (len(fused.launches), len(apart.launches)) == (3, 4)
    assert fused.launches[2].bytes_written() == y.nbytes < apart.launches[2].bytes_written() / 4
    assert fused.load_widths(layer.down.data) == {16: layer.down.data.nbytes}


@pytest.mark.newest_triton
@pytest.mark.parametrize(
    ("tokens", "most", "inter", "precision"),
    [(16, 64, 256, "a4w4"), (150, 256, 352, "a8w4"), (300, 512, 96, "a4w4")],
)
def test_over_many_windows_it_matches_the_sum_of_fp32_rows(tokens, most, inter, precision):
    ids = benchmark_routing(tokens, 70, 5)
    ids[::7, 1], ids[3::5, 2], ids[5] = ids[::7, 0], -1, -1  # experts named twice, and none
    layer = Layer(*moe_operands(ids, 70, inter, 64))
    layer.x[9] = torch.nan
    (y, run), (apart, _) = (
        run_moe(layer, precision, combine_tokens=most),
        run_moe(layer, precision, fp32_partials=True),
    )
    assert run.launches[-1].name == "fp4gemm_moe_down_combine"
    assert y[9].isnan().all() and not y[5].any()
    assert torch.allclose(y, apart, rtol=2**-7, atol=1e-6, equal_nan=True)


def test_with_more_tokens_the_same_config_sums_apart():
    layer = Layer(*moe_operands(benchmark_routing(65, 4, 2), 4, 256, 64))
    y, run = run_moe(layer, combine_tokens=64)
    assert len(run.launches) == 4 and excess_error(y, exact_moe(layer)) < 1e-3


@pytest.mark.parametrize(
    ("sizes", "given", "tokens"),
    [
        ((100, 256, 7168, 256, 8), {}, 128),
        ((100, 256, 7168, 256, 8), {"down_block_n": 128}, 0),
        ((100, 256, 7168, 256, 8), {"fp32_partials": False}, 0),
        ((513, 256, 7168, 256, 8), {}, 0),
        ((512, 512, 7168, 33, 9), {}, 0),
        ((100, 256, 4096, 256, 8), {}, 0),
    ],
    ids=["light", "a row's own down", "a row's own partials", "many tokens", "busy", "half the chip"],
)
def test_when_the_rule_takes_it(sizes, given, tokens):
    choice = fp4gemm.resolve(MoeProblem(*sizes, layout="aiter"), "gfx950", route=Choice("two_stage", given))
    assert choice.config["combine_tokens"] == tokens


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        (MoeProblem(32, 256, 512, 8, 2, "a16w4", layout="aiter"), "needs lds_stages, and a4w4 or a8w4"),
        (MoeProblem(32, 256, 512, 8, 2), "needs lds_stages"),
        (MoeProblem(32, 2048, 512, 8, 2, layout="aiter"), "I is 2048"),
        (MoeProblem(32, 256, 512, 32, 17, layout="aiter"), "top_k is 17"),
    ],
)
def test_what_it_cannot_do_is_refused(problem, message):
    with pytest.raises(ValueError, match=message):
        fp4gemm.resolve(problem, "gfx950", route=Choice("two_stage", {"combine_tokens": 64}))
