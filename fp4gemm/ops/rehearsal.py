"""Finds out which layers a function calls, with nothing compiled or launched."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import NamedTuple

import torch

from fp4gemm.backends.route import Choice
from fp4gemm.problem import Launcher, LinearOperands, MoeOperands, Problem

Operands = LinearOperands | MoeOperands


class Call(NamedTuple):
    """All that picks a call's kernels."""

    problem: Problem
    device: torch.device
    route: str | Choice | None

    def with_tokens(self, tokens: int) -> "Call":
        return self._replace(problem=replace(self.problem, m=tokens))


class Rehearsal:
    def __init__(self) -> None:
        self.calls: dict[Call, Operands] = {}

    def launcher(self, call: Call) -> Launcher:
        def note(operands: Operands, out: torch.Tensor) -> None:
            if out.is_cuda and torch.cuda.is_current_stream_capturing():
                raise RuntimeError("warm_up's example is being captured, into a graph that would give zeros")
            self.calls.setdefault(call, operands)
            out.zero_()

        return note


active_rehearsal: ContextVar[Rehearsal | None] = ContextVar("active_rehearsal", default=None)


def rehearse(example: Callable[[], object]) -> dict[Call, Operands]:
    """Each distinct call of `linear` or `moe` that the example makes, and its first operands."""
    rehearsal = Rehearsal()
    token = active_rehearsal.set(rehearsal)
    try:
        example()
        return dict(rehearsal.calls)
    finally:
        active_rehearsal.reset(token)
        rehearsal.calls.clear()  # Its launchers stay among the cached plans, and must not keep weights alive.
