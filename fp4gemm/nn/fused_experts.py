"""Reads transformers' expert modules, which keep all experts in two 3-D parameters, by their own flags."""

from typing import Any

import torch
from torch import Tensor

from fp4gemm.activation import Activation, GeGLU, ReLU2, SwiGLU
from fp4gemm.format.weight_store import interleave
from fp4gemm.reference import apply_activation

# What checkpoints call one expert's gate, up and down projections.
EXPERT_NAMINGS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"), ("fc1", "fc3", "fc2"))


def is_fused_experts(module: torch.nn.Module) -> bool:
    """In floats: `MXFP4Experts` has these parameters too."""
    down = getattr(module, "down_proj", None)
    return isinstance(down, Tensor) and down.dim() == 3 and not hasattr(module, "runs_packed")


def weighs_input(experts: torch.nn.Module) -> bool:
    """Llama 4's experts, which have no flags, and are given every token already weighed for each expert."""
    return type(experts).__name__ == "Llama4TextExperts"


def is_interleaved(experts: Any) -> bool:
    return not getattr(experts, "is_concatenated", True)


def is_transposed(experts: Any) -> bool:
    return weighs_input(experts) or getattr(experts, "is_transposed", False)


def bank_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj", "down_proj"


def why_unsupported(experts: Any) -> str | None:
    if not hasattr(experts, "is_concatenated") and not weighs_input(experts):
        return "these experts do not follow transformers' experts interface"
    banks, held = set(bank_names(experts)), experts.state_dict().keys()
    others = held - banks - {f"{name}_bias" for name in banks}
    if banks - held or others or getattr(experts, "has_post_expert_norm", False):
        return "these experts are not a gate, an up and a down projection alone"
    if activation_of(experts) is None:
        return "the experts' activation is not a SwiGLU, a GeGLU or a squared ReLU"
    return None


def activation_of(experts: Any) -> Activation | None:
    """The one that the module computes. It is tried on values, as any model may override the gate."""
    values = torch.tensor([-300, -12, -3, -0.7, 0.4, 2, 9, 300], dtype=torch.float32, device="cpu")
    probe = torch.cartesian_prod(values, values).T.reshape(1, -1)
    candidates: list[Activation] = [ReLU2()]
    if not getattr(experts, "has_gate", True):
        expected = experts.act_fn(probe.clone())
    else:
        if weighs_input(experts):
            gate, up = probe.clone().chunk(2, -1)
            expected = experts.act_fn(gate) * up
        else:
            expected = experts._apply_gate(interleave(probe) if is_interleaved(experts) else probe.clone())
        alpha = getattr(experts, "alpha", getattr(experts, "swiglu_alpha", 1.0))
        limit = getattr(experts, "limit", getattr(experts, "swiglu_limit", None))
        limit = limit if limit and limit < torch.inf else None
        candidates = [*(SwiGLU(alpha=alpha, limit=limit, up_offset=offset) for offset in (0, 1)), GeGLU()]
    for candidate in candidates:
        if torch.allclose(apply_activation(probe, candidate), expected, rtol=1e-4, atol=1e-4):
            return candidate
    return None


def deinterleave(rows: Tensor) -> Tensor:
    return rows.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2).contiguous()
