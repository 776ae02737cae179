"""Our experts as vLLM's modular experts, which its own dispatchers send tokens to, in either layout.

Tokens travel in the model's dtype. `moe` rounds them where they arrive.
"""

import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NoReturn

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.fused_moe.modular_kernel import (
    FusedMoEActivationFormat,
    FusedMoEExpertsModular,
    FusedMoEKernel,
)
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)

from fp4gemm.integrations.vllm.method import refusal
from fp4gemm.integrations.vllm.token_layouts import run_batches, run_list

# How many tokens this rank dispatched, which vLLM does not tell the experts. Microbatches are threads.
dispatched_tokens: ContextVar[int] = ContextVar("dispatched_tokens")


def _any(*options: object) -> bool:
    return True


class Experts(FusedMoEExpertsModular):
    """`moe(x, topk_weights, topk_ids, out, expert_map)` is the layer's call, with its weights."""

    # These are for vLLM's choice among its own kernels. Our method has refused what it cannot run.
    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = staticmethod(_any)
    _supports_activation = _supports_parallel_config = staticmethod(_any)

    def __init__(self, name: str, moe: Callable[..., object], config: Any, **batching: int) -> None:
        super().__init__(config, FUSED_MOE_UNQUANTIZED_CONFIG, **batching)
        self.name, self.moe = name, moe
        # Whether tokens arrive in a buffer of a fixed size, with their count on the device.
        self.is_padded = self.activation_format().is_batched or config.use_mori_epv1_kernels

    @property
    def post_gemm2_hook(self) -> None:
        return None

    @post_gemm2_hook.setter
    def post_gemm2_hook(self, hook: object) -> NoReturn:
        raise refusal(self.name, "the model works on each expert's output before their sum, which moe fuses")

    def moe_problem_size(self, x: Tensor, w1: Tensor, w2: Tensor, topk_ids: Tensor) -> tuple[int, ...]:
        config = self.moe_config
        rows = config.w13_num_shards * config.intermediate_size_per_partition
        return len(w1), x.shape[-2], rows, x.shape[-1], topk_ids.shape[1]

    def most_tokens(self, capacity: int) -> int:
        """The most that all ranks together can have sent in this step. A graph's step has a fixed size."""
        config = self.moe_config
        known = get_forward_context().dp_metadata if is_forward_context_available() else None
        if known is None or config.pcp_size > 1:
            return capacity
        each_rank = math.ceil(int(known.num_tokens_across_dp_cpu.max()) / config.sp_size)
        # A draft model may run with its target's counts.
        own = math.ceil(int(known.num_tokens_across_dp_cpu[config.dp_rank]) / config.sp_size)
        return (
            capacity if dispatched_tokens.get() > own else min(max(each_rank * config.ep_size, 1), capacity)
        )


class Fp4gemmExperts(Experts):
    """A list of tokens, each with its experts' ids. An id of -1, or of another rank's, adds nothing."""

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.PaddedStandard

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, tokens: int, rows: int, hidden: int, *others: Any) -> tuple[Any, ...]:
        return (0,), (0,), (tokens, hidden)

    def apply(
        self,
        *,
        output: Tensor,
        hidden_states: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        expert_tokens_meta: Any,
        apply_router_weight_on_input: bool,
        **unused: Any,
    ) -> None:
        def moe(*operands: Tensor) -> None:
            self.moe(*operands, expert_map)

        weights = torch.ones_like(topk_weights) if apply_router_weight_on_input else topk_weights
        operands = hidden_states, weights.float(), topk_ids, output
        if self.is_padded:
            run_list(moe, *operands, expert_tokens_meta.expert_num_tokens, self.most_tokens(len(output)))
        else:
            moe(*operands)


class Fp4gemmBatchedExperts(Experts):
    """[experts, capacity, H], with a count for each expert. The dispatcher weighs and sums the results."""

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.BatchedExperts

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceDelegate()

    def workspace_shapes(
        self, capacity: int, rows: int, hidden: int, top_k: int, all_experts: int, experts: int, *others: Any
    ) -> tuple[Any, ...]:
        return (0,), (0,), (experts, capacity, hidden)

    def apply(
        self,
        *,
        output: Tensor,
        hidden_states: Tensor,
        topk_ids: Tensor,
        expert_tokens_meta: Any,
        **unused: Any,
    ) -> None:
        experts, capacity, _ = hidden_states.shape
        # A hashed router may send a token to one expert twice, so the experts here are no bound.
        most_rows = self.most_tokens(capacity) * topk_ids.shape[1]
        run_batches(
            self.moe, hidden_states, output, expert_tokens_meta.expert_num_tokens[:experts], most_rows
        )


def make_kernel(name: str, moe: Callable[..., object], config: Any, dispatcher: Any) -> Any:
    """The dispatcher, paired with the experts that take its layout."""
    if not dispatcher.activation_format.is_batched:
        return FusedMoEKernel(dispatcher, Fp4gemmExperts(name, moe, config))
    batching = {
        "max_num_tokens": dispatcher.max_num_tokens_per_rank(),
        "num_dispatchers": dispatcher.num_dispatchers(),
    }
    return FusedMoEKernel(dispatcher, Fp4gemmBatchedExperts(name, moe, config, **batching))
