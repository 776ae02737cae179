"""Reads transformers' expert modules, which keep all experts in two 3-D parameters, by their own flags."""

from typing import Any

import torch
from torch import Tensor

from fp4gemm.problem import SwiGLU
from fp4gemm.reference import apply_activation

_PARAMETERS = {"gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias"}


def is_fused_experts(module: torch.nn.Module) -> bool:
    down = getattr(module, "down_proj", None)
    return isinstance(down, Tensor) and down.dim() == 3


def why_unsupported(experts: Any) -> str | None:
    names = {name for name, _ in experts.named_parameters()}
    if not hasattr(experts, "is_concatenated"):
        return "these experts do not follow transformers' experts interface"
    if "gate_up_proj" not in names or names - _PARAMETERS or getattr(experts, "has_post_expert_norm", False):
        return "these experts are not a gate, an up and a down projection alone"
    if activation_of(experts) is None:
        return "the experts' activation is not a SwiGLU"
    return None


def activation_of(experts: Any) -> SwiGLU | None:
    """The SwiGLU that the module computes. It is tried on values, as any model may override the gate."""
    values = torch.tensor([-300, -12, -3, -0.7, 0.4, 2, 9, 300], device="cpu")
    probe = torch.cartesian_prod(values, values).T.reshape(1, -1)
    expected = experts._apply_gate(probe if experts.is_concatenated else interleave(probe))
    alpha = getattr(experts, "alpha", getattr(experts, "swiglu_alpha", 1.0))
    limit = getattr(experts, "limit", getattr(experts, "swiglu_limit", None))
    for up_offset in (0.0, 1.0):
        candidate = SwiGLU(
            alpha=alpha, limit=limit if limit and limit < torch.inf else None, up_offset=up_offset
        )
        if torch.allclose(apply_activation(probe, candidate), expected, rtol=1e-4, atol=1e-6):
            return candidate
    return None


def banks_of(experts: Any) -> tuple[Tensor, Tensor]:
    """Views of shape [E, 2 * I, H] and [E, H, I], with gate and up rows in the module's own order."""
    gate_up, down = experts.gate_up_proj, experts.down_proj
    return (gate_up.mT, down.mT) if experts.is_transposed else (gate_up, down)


def interleave(rows: Tensor) -> Tensor:
    """[E, 2 * I, ...] with the gate rows first -> gate and up rows in turn, as GPT-OSS has them."""
    return rows.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2).contiguous()


def deinterleave(rows: Tensor) -> Tensor:
    return rows.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2).contiguous()
