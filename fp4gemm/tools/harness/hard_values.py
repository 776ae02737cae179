"""A case's operands with values that could send a kernel down a slow path, and the check of its result."""

from collections.abc import Callable

import torch
from torch import Tensor

from fp4gemm.format.rounding import BLOCK
from fp4gemm.format.tensor import MXFP4Tensor
from fp4gemm.tools.harness.cases import TOLERANCES, Case, WrongResultError

# Each changes x and the plain codes and scales of the first weight, in place.
Change = Callable[[Tensor, Tensor, Tensor], None]
_SPREAD = 40  # binades


def _non_finite_tokens(x: Tensor, codes: Tensor, scales: Tensor) -> None:
    x[len(x) // 2 :] = torch.nan


def _dead_row(x: Tensor, codes: Tensor, scales: Tensor) -> None:
    scales[..., 0, :] -= 63


def _wide_token(x: Tensor, codes: Tensor, scales: Tensor) -> None:
    # The large block meets zeros, so a kernel that dropped what lies far under it would be seen to.
    x[0, -BLOCK:] *= 2.0**-_SPREAD
    x[0, :BLOCK] *= 2.0**_SPREAD
    codes[..., : BLOCK // 2] = 0


def _wide_rows(x: Tensor, codes: Tensor, scales: Tensor) -> None:
    scales[..., ::100, -1] -= _SPREAD
    scales[..., ::100, 0] += _SPREAD
    x[:, :BLOCK] = 0


HARD_VALUES: dict[str, Change] = {
    "half of x NaN": _non_finite_tokens,
    "a dead weight row": _dead_row,
    "a wide token": _wide_token,
    "1% of rows wide": _wide_rows,
}


def with_hard_values(case: Case, change: Change) -> Case:
    x, (codes, scales) = case.x.clone(), case.plain[0].clone().to_packed()
    change(x, codes, scales)
    return case.with_operands(x, MXFP4Tensor.from_packed(codes, scales))


def check_hard_case(case: Case, precision: str) -> None:
    result, poisoned = case.run(case.x, precision, None), ~case.x.isfinite().all(1)
    if result[poisoned].isfinite().any():
        raise WrongResultError("a token with a NaN has finite results")
    result[poisoned] = case.expected(precision)[poisoned] = 0
    case.compare(result, precision, TOLERANCES[case.problem.op])
