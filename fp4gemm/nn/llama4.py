"""Llama 4's MoE block sends every token to every expert, nearly all weighed by zero. This one routes."""

from typing import Any

from torch import Tensor
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe

from fp4gemm.nn.modules import MXFP4Experts


class MXFP4Llama4Moe(Llama4TextMoe):
    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        if not isinstance(self.experts, MXFP4Experts):  # floats again, or under an adapter
            return super().forward(hidden_states)
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(x)
        weights, ids = scores.topk(self.top_k)
        return self.shared_expert(x) + self.experts(x, ids, weights), logits


def route_sparsely(block: Any) -> None:
    # The same object, so that its hooks and its place in the model stay.
    block.__class__ = MXFP4Llama4Moe
    if hasattr(block, "_old_forward"):  # what accelerate's hook calls
        block._old_forward = MXFP4Llama4Moe.forward.__get__(block)
