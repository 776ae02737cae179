"""MoE for few tokens, where gate/up does the sorting. The contract's small layers take this way too."""

import pytest
import torch

import fp4gemm
from fp4gemm import Choice
from tests.contract.cases import assert_accurate, exact_moe, random_layer
from tests.contract.probes import Allocations, same_bits
from tests.contract.test_moe import every_option

pytestmark = pytest.mark.sim
FEW = {"block_m": 16, "busy_block_m": 16}


def run_moe(layer, fused_sort, **options):
    with fp4gemm.sim.gfx950() as run, Allocations(0xFF):
        operands = layer.x, layer.gate_up.prepare(), layer.down.prepare(), *layer[3:]
        y = fp4gemm.moe(*operands, route=Choice("two_stage", {**FEW, "fused_sort": fused_sort}), **options)
    return y, len(run.launches)


@pytest.mark.newest_triton
def test_it_saves_a_launch_and_changes_no_bit():
    layer, options = every_option(torch.float16, torch.float32, torch.int64, torch.bfloat16)
    layer = layer.tokens(slice(16))
    layer.topk_ids[4:, :2] = 2  # more slots for one expert than a tile has rows
    (fused, launches), (apart, more_launches) = (run_moe(layer, each, **options) for each in (True, False))
    assert (launches, more_launches) == (3, 4)
    assert_accurate(fused, exact_moe(layer, **options))
    assert same_bits(fused, apart)


@pytest.mark.parametrize("fused_sort", [True, False])
def test_neither_sort_reads_past_the_expert_map(fused_sort):
    layer, expert_map = random_layer(16), torch.arange(4, dtype=torch.int32)[:3]
    layer.topk_ids[:, :2] = torch.tensor([1, 3])
    y, _ = run_moe(layer, fused_sort, expert_map=expert_map)
    assert_accurate(y, exact_moe(layer, expert_map=expert_map))


def test_with_more_tokens_the_same_config_sorts_apart():
    layer = random_layer(17)
    y, launches = run_moe(layer, True)
    assert launches == 4
    assert_accurate(y, exact_moe(layer))
