"""The launcher of `per_slot`: gate/up for each slot, then the activation, down and the sum for each token."""

from dataclasses import replace
from typing import Any

import torch

from fp4gemm.backends.sm90.geometry.per_slot import slot_down_pipeline, slot_gate_up_pipeline
from fp4gemm.backends.sm90.launchers.moe_arguments import (
    Routing,
    SlotDown,
    SlotGateUp,
    Weights,
    address,
    words,
)
from fp4gemm.backends.sm90.launchers.shared_specs import (
    activation_constants,
    dense_tile_spec,
    routing_constants,
)
from fp4gemm.backends.sm90.runtime import KernelSpec, Launch
from fp4gemm.format.layouts import ceil_div
from fp4gemm.problem import MoeLauncher, MoeOperands, MoeProblem
from fp4gemm.target import Target


def per_slot_specs(problem: MoeProblem, **config: Any) -> tuple[KernelSpec, KernelSpec]:
    up, down = slot_gate_up_pipeline(problem, config), slot_down_pipeline(problem, config)
    shared = {**routing_constants(problem), "TOP_K": problem.top_k, "EVICT": True}
    height = problem.activation.projections * problem.n
    gate_up = dense_tile_spec("slot_gate_up", problem, up, N=height, BIAS=problem.gate_up_bias, **shared)
    shared |= activation_constants(problem.activation)
    # The tile's own bias would be added once for the token, and this one is weighted for each slot.
    down_spec = dense_tile_spec(
        "slot_down", problem, down, N=problem.k, BIAS=None, DOWN_BIAS=problem.down_bias, **shared
    )
    return replace(gate_up, starts_early=False), down_spec


def build_hopper_per_slot(problem: MoeProblem, target: Target, **config: Any) -> MoeLauncher:
    slots, height = problem.m * problem.top_k, problem.activation.projections * problem.n
    gate_up_spec, down_spec = per_slot_specs(problem, **config)
    gate_up = Launch(gate_up_spec, slots * ceil_div(height, config["up_block_n"]) * config["up_splits"])
    down = Launch(down_spec, problem.m * ceil_div(problem.k, config["down_block_n"]) * config["down_splits"])

    def launch(operands: MoeOperands, out: torch.Tensor) -> None:
        memory = operands.x.new_empty(slots * height, dtype=torch.float32)
        routing, projected = Routing.of(operands), memory.data_ptr()
        first = SlotGateUp(
            weights=Weights.of(operands.gate_up),
            x=address(operands.x),
            bias=address(operands.gate_up_bias),
            routing=routing,
            projected=projected,
        )
        second = SlotDown(
            weights=Weights.of(operands.down),
            projected=projected,
            bias=address(operands.down_bias),
            routing=routing,
            y=address(out),
        )
        gate_up(*words(first))
        down(*words(second))

    return launch
