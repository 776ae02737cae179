"""The public `linear` and `moe`. Plain eager calls go round the custom ops, which cost more than a launch."""

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from fp4gemm.activation import PLAIN_SWIGLU, Activation
from fp4gemm.backends.route import Choice
from fp4gemm.format.rounding import DEFAULT_ROUNDING, Rounding
from fp4gemm.format.tensor import MXFP4Tensor
from fp4gemm.ops.custom import dispatched_linear, dispatched_moe
from fp4gemm.ops.linear import eager_linear
from fp4gemm.ops.moe import eager_moe
from fp4gemm.problem import MoeOperands

__all__ = ["linear", "moe"]


def linear(
    x: torch.Tensor,
    w: MXFP4Tensor,
    bias: torch.Tensor | None = None,
    *,
    precision: str = "a4w4",
    rounding: Rounding = DEFAULT_ROUNDING,
    batch_invariant: bool = False,
    route: str | Choice | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`x @ w.T + bias`, accumulated in fp32 and returned as [..., N] in x's dtype.

    It compiles whole under `torch.compile` and captures into CUDA graphs. Gradients reach `x` and `bias`;
    they pass straight through any rounding of `x`.

    Args:
        x: [..., K] activations in bfloat16 or float16, with any strides.
        w: an [N, K] weight. `w.prepare()` gives the layout that is fastest on its device.
        bias: [N], in x's dtype or float32.
        precision: "a4w4" rounds `x` to MXFP4 first, and "a8w4" to MXFP8; "a16w4" multiplies it as it is.
        rounding: how "a4w4" rounds `x`.
        batch_invariant: whether a row's bits must depend on that row alone, which costs some speed.
        route: a route's name or a `Choice`, in place of the router's pick.
        out: where to write the result, in place of a new tensor.
    """
    if type(w) is not MXFP4Tensor:
        w = getattr(w, "packed", w)  # a layer's weight
    if _needs_dispatcher(x, bias, out):
        return dispatched_linear(x, w, bias, precision, rounding, batch_invariant, route, out)
    return eager_linear(
        x,
        w,
        bias,
        precision=precision,
        rounding=rounding,
        batch_invariant=batch_invariant,
        route=route,
        out=out,
    )


def moe(
    x: torch.Tensor,
    gate_up: MXFP4Tensor,
    down: MXFP4Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    *,
    precision: str = "a4w4",
    rounding: Rounding = DEFAULT_ROUNDING,
    activation: Activation = PLAIN_SWIGLU,
    gate_up_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
    expert_map: torch.Tensor | None = None,
    batch_invariant: bool = False,
    route: str | Choice | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """For each token, the weighted sum of its experts' `down(activation(gate_up(x)))`, shaped like `x`.

    It compiles whole under `torch.compile` and captures into CUDA graphs. Gradients reach `x`,
    `topk_weights` and the biases, and pass straight through every rounding.

    Args:
        x: [..., H] activations in bfloat16 or float16.
        gate_up: an [E, 2 * I, H] bank, each expert's gate rows before its up rows. [E, I, H] for ReLU2.
        down: an [E, H, I] bank with the same layout and rotation.
        topk_weights: [..., top_k] in float32, bfloat16 or float16.
        topk_ids: [..., top_k] in int32 or int64. Ids outside [0, E) add nothing; repeated ids add up.
        precision: "a4w4" rounds `x` and the intermediate to MXFP4, and "a8w4" to MXFP8; "a16w4" keeps
            both in x's dtype.
        rounding: how "a4w4" rounds them.
        activation: a `SwiGLU`, `GeGLU`, `SiTU` or `ReLU2`.
        gate_up_bias: one value for each row of `gate_up`, in x's dtype or float32.
        down_bias: [E, H], in x's dtype or float32.
        expert_map: for each id, its index in these banks, or -1 if that expert lives on another rank.
        batch_invariant: whether a row's bits must depend on that row alone, which costs some speed.
        route: a route's name or a `Choice`, in place of the router's pick.
        out: where to write the result, in place of a new tensor.
    """
    if _needs_dispatcher(x, topk_weights, gate_up_bias, down_bias, out):
        operands = MoeOperands(x, gate_up, down, topk_weights, topk_ids, gate_up_bias, down_bias, expert_map)
        return dispatched_moe(operands, precision, rounding, activation, batch_invariant, route, out)
    return eager_moe(
        x,
        gate_up,
        down,
        topk_weights,
        topk_ids,
        precision=precision,
        rounding=rounding,
        activation=activation,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        expert_map=expert_map,
        batch_invariant=batch_invariant,
        route=route,
        out=out,
    )


def _needs_dispatcher(x: Tensor, *others: Tensor | None) -> bool:
    """Whether a compiler, a tensor subclass or autograd has to see this call."""
    if is_compiling() or type(x) is not Tensor or forward_ad._current_level >= 0:
        return True
    if is_grad_enabled():
        for tensor in (x, *others):
            if tensor is not None and getattr(tensor, "requires_grad", False):
                return True
    return False
