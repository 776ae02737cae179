"""The launch that sorts and quantises: what it reads, and what expert parallelism lets it leave out."""

from dataclasses import replace

import pytest
import torch

import fp4gemm
from fp4gemm import MoeProblem
from fp4gemm.backends.common.quantizer_spec import quantizer_spec
from fp4gemm.backends.gfx950.kernels.moe_sort_quantize import sort_and_quantize
from fp4gemm.backends.gfx950.routes import TWO_STAGE
from fp4gemm.backends.registry import named_target
from fp4gemm.problem import MoeOperands
from tests.contract.cases import Layer, assert_accurate, exact_moe
from tests.gfx950.calls import moe_operands

pytestmark = pytest.mark.sim
EXPERTS, TOP_K = 5, 4


def sort(ids):
    problem = MoeProblem(len(ids), 32, 32, EXPERTS, TOP_K)
    operands = MoeOperands(torch.empty(len(ids), 32).bfloat16(), None, None, None, ids)
    with fp4gemm.sim.gfx950() as run:
        return sort_and_quantize(problem, operands, None, quantizer_spec(problem, hardware=True)), run


@pytest.mark.newest_triton
@pytest.mark.parametrize("slots", [1536, 1540, 5124, 15360, 15364, 31000])
def test_each_slot_gets_a_row_of_its_expert(slots):
    ids = torch.randint(-1, EXPERTS + 1, (slots // TOP_K, TOP_K), dtype=torch.int32)
    (rows, tokens, first_rows), _ = sort(ids)
    named = ((ids >= 0) & (ids < EXPERTS)).flatten()
    experts, own = ids.flatten()[named], rows[named].long()
    assert first_rows.tolist() == [0, *experts.bincount().cumsum(0).tolist()]
    assert sorted(own.tolist()) == list(range(len(own))) and (rows[~named] == -1).all()
    assert ((first_rows[experts] <= own) & (own < first_rows[experts + 1])).all()
    assert tokens[own].tolist() == (named.nonzero()[:, 0] // TOP_K).tolist()


def test_a_program_reads_the_ids_of_a_chunk_once():
    ids = torch.randint(EXPERTS, (15360 // TOP_K, TOP_K), dtype=torch.int32)
    assert sort(ids)[1].bytes_read(ids) == (EXPERTS + 1) * ids.nbytes


def test_padding_is_neither_read_nor_written():
    ids = torch.full((64, 1), -1)
    ids[:8], ids[32:40] = 0, 1
    layer, out = Layer(*moe_operands(ids, 2, 64, 512)), torch.ones(64, 512).bfloat16()
    problem, target = (
        MoeProblem(64, 64, 512, 2, 1, layout="aiter", sparsity=4, padded=True),
        named_target("gfx950"),
    )
    with fp4gemm.sim.gfx950() as run:
        TWO_STAGE.build(problem, target, **TWO_STAGE.configure({}, problem, target))(MoeOperands(*layer), out)
    real = ids[:, 0] >= 0
    assert_accurate(out[real], exact_moe(layer)[real])
    assert run.bytes_read(layer.x) == run.bytes_written(out) == out[real].nbytes


@pytest.mark.parametrize("tokens", [16, 1024, 8192])
def test_one_rank_of_eight_gets_the_tiles_that_its_experts_would_get_beside_the_others(tokens):
    whole = MoeProblem(tokens, 2048, 7168, 256, 8, layout="aiter", expert_map=torch.int32)
    rank, alone = replace(whole, experts=32, sparsity=8), replace(whole, experts=32)
    sizes = [
        (choice.route, choice.config.get("busy_block_m"))
        for choice in (fp4gemm.resolve(each, "gfx950") for each in (whole, rank, alone))
    ]
    assert sizes[0] == sizes[1] and (tokens != 1024 or sizes[1][1] < sizes[2][1])
