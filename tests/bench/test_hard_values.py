import pytest
import torch

from fp4gemm import LinearProblem, MXFP4Tensor
from fp4gemm.tools.harness.cases import Case, WrongResultError
from fp4gemm.tools.harness.hard_values import HARD_VALUES, check_hard_case, with_hard_values


def flushing(run):
    """A kernel that drops each block 2^-27 of its row's largest, and takes NaN for zero."""

    def flushed(case, x, *args):
        blocks = x.nan_to_num().unflatten(1, (-1, 32))
        tops = blocks.abs().amax(2, keepdim=True)
        x = torch.where(tops < tops.amax(1, keepdim=True) * 2.0**-27, 0, blocks).flatten(1)
        codes, scales = case.weights[0].clone().to_packed()
        codes.unflatten(1, (-1, 16))[scales.int() + 27 < scales.amax(1, keepdim=True)] = 0
        case.weights = (MXFP4Tensor.from_packed(codes, scales),)
        return run(case, x, *args)

    return flushed


@pytest.mark.parametrize("name", ["half of x NaN", "a wide token", "1% of rows wide"])
def test_the_check_sees_a_kernel_that_flushes(name, monkeypatch):
    normal = Case(LinearProblem(8, 200, 256), "cpu")
    hard = with_hard_values(normal, HARD_VALUES[name])
    check_hard_case(hard, "a4w4")
    monkeypatch.setattr(Case, "run", flushing(Case.run))
    check_hard_case(with_hard_values(normal, lambda *operands: None), "a4w4")
    with pytest.raises(WrongResultError):
        check_hard_case(hard, "a4w4")
    assert normal.fingerprint() == normal.first_fingerprint
