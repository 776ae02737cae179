"""`per_token`: why it is quicker for a few tokens, when the rule takes it, and that any config is right."""

import random
from dataclasses import replace

import pytest
import torch

import fp4gemm
from fp4gemm import Choice, MoeProblem
from fp4gemm.backends.gfx950.routes import PER_TOKEN
from fp4gemm.sim import COMPUTE_UNITS
from tests.contract.cases import Layer, assert_accurate, exact_moe, random_layer
from tests.contract.probes import Allocations, same_bits
from tests.gfx950.calls import compiled_launches, moe_operands
from tests.gfx950.counts import benchmark_routing, expert_bytes


def run_moe(layer, **options):
    with fp4gemm.sim.gfx950() as run, Allocations(0xFF):
        return fp4gemm.moe(layer.x, layer.gate_up.prepare(), layer.down.prepare(), *layer[3:], **options), run


@pytest.mark.sim
@pytest.mark.newest_triton
def test_a_true_layer_takes_two_launches_and_stores_no_partial_result():
    """DeepSeek-R1's H, I and top-k on one of eight ranks, with few of its experts."""
    layer = Layer(*moe_operands(benchmark_routing(1, 12, 8), 12, 256, 7168))
    y, run = run_moe(layer)
    assert_accurate(y, exact_moe(layer))
    assert [each.name for each in run.launches] == ["fp4gemm_moe_slot_gate_up", "fp4gemm_moe_token_down"]
    assert run.bytes_written() == 8 * 256 * 17 // 32 + y.nbytes
    banks = [part for bank in (layer.gate_up, layer.down) for part in (bank.data, bank.scales)]
    assert sum(map(run.distinct_bytes_read, banks)) == 8 * expert_bytes(256, 7168)


@pytest.mark.sim
def test_slices_share_the_rounding_of_x_and_waste_no_mfma():
    layer = random_layer(1, 2, 2048, 64, 2)
    one, four = (
        run_moe(layer, route=Choice("per_token", {"slices": slices, "num_warps": 1}))[1].launches[0]
        for slices in (1, 4)
    )
    assert four.instructions.mfma == one.instructions.mfma == 2 * 128 * 2048 // (16 * 128)
    assert four.instructions.valu < one.instructions.valu / 2


@pytest.mark.sim
def test_a_tokens_bits_do_not_depend_on_the_others():
    layer, route = random_layer(5, 12, 512, 256, 9), Choice("per_token", {"slices": 2, "down_slots": 4})
    assert same_bits(run_moe(layer, route=route)[0][3:4], run_moe(layer.tokens([3]), route=route)[0])


@pytest.mark.sim
@pytest.mark.newest_triton
@pytest.mark.parametrize("seed", range(6))
def test_a_random_config(seed):
    pick, precision = random.Random(seed).choice, ("a4w4", "a8w4", "a16w4")[seed % 3]
    hidden, inter, top_k = pick([224, 1024, 2080]), pick([96, 256, 1312]), pick([1, 3, 9, 17])
    problem = MoeProblem(2, inter, hidden, 4, top_k, precision, layout="aiter")
    options = PER_TOKEN.options
    configs = ({option: pick(values) for option, values in options.items()} for _ in range(1000))
    config = next(each for each in configs if not PER_TOKEN.rejects(each, problem, None))
    layer = Layer(*moe_operands(torch.randint(-1, 4, (2, top_k)), 4, inter, hidden))
    y, _ = run_moe(layer, precision=precision, route=Choice("per_token", config))
    assert_accurate(y, exact_moe(layer, precision=precision))


@pytest.mark.parametrize(
    ("layer", "most_tokens"),
    [((256, 7168, 256, 8), 8), ((256, 7168, 257, 9), 8), ((2048, 7168, 32, 8), 1), ((384, 3584, 896, 16), 8)],
    ids=str,
)
def test_the_rule_takes_it_while_tokens_share_few_experts(layer, most_tokens):
    def route(tokens, layout="aiter"):
        return fp4gemm.resolve(MoeProblem(tokens, *layer, layout=layout), "gfx950").route

    assert (route(1), route(most_tokens), route(most_tokens + 1)) == ("per_token", "per_token", "two_stage")
    assert route(1, "plain") == "two_stage"


@pytest.mark.newest_triton
@pytest.mark.parametrize(
    ("problem", "workgroups"),
    [
        (MoeProblem(1, 256, 7168, 256, 8), [COMPUTE_UNITS // 4, 224]),
        (MoeProblem(4, 384, 3584, 896, 16, "a8w4"), [3 * COMPUTE_UNITS, 448]),
        (MoeProblem(1, 2880, 2880, 128, 4, "a16w4", torch.float16), [360, 90]),
    ],
    ids=["a4w4", "a8w4", "a16w4"],
)
def test_the_rules_kernels_spread_over_the_chip_and_do_not_spill(problem, workgroups):
    problem = replace(problem, layout="aiter")
    held = [launch.resources for launch in compiled_launches(problem, fp4gemm.resolve(problem, "gfx950"))]
    assert [each.workgroups for each in held] == workgroups
    assert not any(each.spills or each.scratch_bytes for each in held)
