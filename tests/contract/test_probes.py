"""The probes that the contract relies on do see the faults that they look for."""

import pytest
import torch

import fp4gemm
from fp4gemm import Rounding
from tests.contract.cases import assert_accurate, normal, random_weight
from tests.contract.probes import Allocations, forbid_compiling, guarded, guards_are_intact, strided


def test_allocations_sees_copies_and_dirties_scratch():
    x = strided(torch.zeros(8))
    with Allocations(0xFF) as allocations:
        x.view(2, 4).contiguous()
        scratch = x.new_empty(3)
    assert allocations.sizes == [32, 12]
    assert scratch.isnan().all()


@pytest.mark.sim
@pytest.mark.parametrize("name", ["direct", "hip_asm"])
def test_a_new_kernel_is_noticed(name):
    x, w, unusual = normal(1, 256 * 37), random_weight(32, 256 * 37), Rounding(scale="floor", ties="away")
    with (
        fp4gemm.sim.gfx950(execute=False),
        pytest.raises(AssertionError, match="new kernel"),
        forbid_compiling(),
    ):
        fp4gemm.linear(x, w.prepare(), rounding=unusual, route=name)


@pytest.mark.parametrize("offset", [-1, 4])
def test_a_stray_write_breaks_a_guard(offset):
    out = guarded(torch.ones(4))
    assert guards_are_intact(out)
    out.as_strided((1,), (1,), out.storage_offset() + offset).zero_()
    assert not guards_are_intact(out)


@pytest.mark.parametrize("factor", [1.01, torch.nan, 0])
def test_one_wrong_row_among_larger_ones_is_noticed(factor):
    exact = torch.randn(64, 64, dtype=torch.float64)
    exact[5] *= 2.0**-40
    y = exact.bfloat16()
    assert_accurate(y, exact)
    y[5] *= factor
    with pytest.raises(AssertionError):
        assert_accurate(y, exact)
