"""What a call asks for, without its data: all that the router and the kernel builders may depend on."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import torch

# Files saved by the first release name SwiGLU as a member of this module.
from fp4gemm.activation import PLAIN_SWIGLU, Activation, SwiGLU
from fp4gemm.format.layouts import ceil_div
from fp4gemm.format.rounding import DEFAULT_ROUNDING, Rounding
from fp4gemm.format.tensor import MXFP4Tensor
from fp4gemm.precision import PRECISIONS, Precision

ACTIVATION_DTYPES = (torch.bfloat16, torch.float16)
CHUNK_TOKENS = 8192
CHUNK_SLOTS = 81920  # tokens x top_k


@dataclass(frozen=True)
class LinearProblem:
    """`y[m, n] = x[m, k] @ w[n, k].T + bias`. `bias` is the bias's dtype, or None without one."""

    op: ClassVar[str] = "linear"
    m: int
    n: int
    k: int
    precision: str = "a4w4"
    dtype: torch.dtype = torch.bfloat16
    layout: str = "plain"
    rounding: Rounding = DEFAULT_ROUNDING
    bias: torch.dtype | None = None
    rotation: int | None = None
    batch_invariant: bool = False


@dataclass(frozen=True)
class MoeProblem:
    """`m` tokens of hidden size `k`, each sent to `top_k` of `experts` experts of intermediate size `n`.

    The five fields from `topk_weights` on are the dtypes of those operands, or None where one is not given.
    """

    op: ClassVar[str] = "moe"
    m: int
    n: int
    k: int
    experts: int
    top_k: int
    precision: str = "a4w4"
    dtype: torch.dtype = torch.bfloat16
    layout: str = "plain"
    rounding: Rounding = DEFAULT_ROUNDING
    activation: Activation = PLAIN_SWIGLU
    topk_weights: torch.dtype = torch.float32
    topk_ids: torch.dtype = torch.int32
    gate_up_bias: torch.dtype | None = None
    down_bias: torch.dtype | None = None
    expert_map: torch.dtype | None = None
    rotation: int | None = None
    batch_invariant: bool = False
    # One slot in this many is expected to name an expert of the bank. It steers only the speed.
    sparsity: int = 1
    # Each token has one slot. One with no expert is padding, whose row of the output need not be written.
    padded: bool = False

    @property
    def expected_slots(self) -> int:
        """Those that name an expert of this bank. Under expert parallelism most name another rank's."""
        return ceil_div(self.m * self.top_k, self.sparsity)

    @property
    def load(self) -> float:
        """The tokens that an expert can expect."""
        return self.m * self.top_k / (self.experts * self.sparsity)


Problem = LinearProblem | MoeProblem

# Parts of a route's `supports`, for the fields that most routes take in full.
_Supported = dict[str, tuple[Any, ...]]
_OPTIONAL_TENSOR = (None, torch.dtype)
ANY_DTYPE_AND_ROUNDING: _Supported = {"dtype": (torch.dtype,), "rounding": (Rounding,)}
ANY_BIAS: _Supported = {"bias": _OPTIONAL_TENSOR}
ANY_MOE_OPERANDS: _Supported = {
    "activation": (SwiGLU,),
    "sparsity": (int,),
    "padded": (bool,),
    **dict.fromkeys(("topk_weights", "topk_ids"), (torch.dtype,)),
    **dict.fromkeys(("gate_up_bias", "down_bias", "expert_map"), _OPTIONAL_TENSOR),
}


def precision_of(problem: Problem) -> Precision:
    return PRECISIONS[problem.precision]


def chunk_tokens(top_k: int) -> int:
    """The most tokens in one MoeProblem that is routed. Longer inputs are worked in chunks."""
    return min(CHUNK_TOKENS, CHUNK_SLOTS // top_k)


class LinearOperands(NamedTuple):
    x: torch.Tensor
    w: MXFP4Tensor
    bias: torch.Tensor | None = None


class MoeOperands(NamedTuple):
    x: torch.Tensor
    gate_up: MXFP4Tensor
    down: MXFP4Tensor
    topk_weights: torch.Tensor
    topk_ids: torch.Tensor
    gate_up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None
    expert_map: torch.Tensor | None = None


class MoeGradients(NamedTuple):
    """In fp32."""

    x: torch.Tensor
    topk_weights: torch.Tensor
    gate_up_bias: torch.Tensor
    down_bias: torch.Tensor


# A launcher is built once for a problem and then writes `out`, its last argument. It is given checked,
# contiguous tensors on the current device. x and out are 2-D, 16-byte aligned and have at least one row.
LinearLauncher = Callable[[LinearOperands, torch.Tensor], None]
MoeLauncher = Callable[[MoeOperands, torch.Tensor], None]
Launcher = Callable[[Any, torch.Tensor], None]


def build_in_chunks(
    problem: MoeProblem, step: int, build: Callable[[MoeProblem], MoeLauncher]
) -> MoeLauncher:
    """A launcher that works `step` tokens at a time, with one from `build` for each size of chunk."""
    sizes = {start: min(step, problem.m - start) for start in range(0, problem.m, step)}
    launchers = {m: build(replace(problem, m=m)) for m in {*sizes.values()}}
    if len(sizes) == 1:
        return launchers[problem.m]

    def launch(operands: MoeOperands, out: torch.Tensor) -> None:
        x, gate_up, down, weights, ids, *optional = operands
        for start, m in sizes.items():
            rows = slice(start, start + m)
            launchers[m](MoeOperands(x[rows], gate_up, down, weights[rows], ids[rows], *optional), out[rows])

    return launch
