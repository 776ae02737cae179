"""Compiles every kernel that some layers can need, before the first request or graph capture does."""

import functools
import sys
import time
from collections.abc import Callable, Iterable, Iterator

import torch

from fp4gemm.backends.route import Choice
from fp4gemm.format.tensor import describe
from fp4gemm.ops.compiling import FirstCall, make_first_calls
from fp4gemm.ops.rehearsal import Call, Operands, rehearse
from fp4gemm.problem import MoeOperands, MoeProblem, chunk_tokens
from fp4gemm.routing.router import Decision, decide_installed, deciding_sizes
from fp4gemm.routing.table.files import active_rows, overlay_path
from fp4gemm.target import target_of

_PROGRESS_SECONDS = 2.0


@torch.no_grad()
def warm_up(example: Callable[[], object], *, max_tokens: int = 8192, progress: bool = True) -> None:
    """Compiles, loads and runs every kernel that the example's calls can reach with 1 to `max_tokens` tokens.

    Args:
        example: calls `linear` or `moe` for each layer, on this thread, with the weights, dtypes and options
            that it will serve with, and any number of tokens. Those calls launch nothing, and return zeros.
        max_tokens: the most rows that x will have.
        progress: whether to print a line to stderr every few seconds.
    """
    if not callable(example):
        raise TypeError(f"example is {describe(example)}; it must be a function that calls linear or moe")
    check_max_tokens(max_tokens)
    calls = rehearse(example)
    if not calls:
        raise ValueError("example called neither linear nor moe on this thread with at least one token")
    warm_up_to(((call.with_tokens(max_tokens), operands) for call, operands in calls.items()), progress)


def check_max_tokens(max_tokens: object) -> None:
    if type(max_tokens) is not int or max_tokens < 1:
        raise ValueError(f"max_tokens is {max_tokens!r}; it must be a positive integer")


def warm_up_to(largest: Iterable[tuple[Call, Operands]], progress: bool = True) -> None:
    """Warms each call for its own M and all below. Its operands may have any M."""
    calls = [
        _first_call(call, decision, operands)
        for layer, operands in dict(largest).items()
        for call, decision in distinct_decisions(layer)
    ]
    make_first_calls(calls, _progress_printer(len(calls)) if progress else lambda: None)


def distinct_decisions(largest: Call) -> Iterator[tuple[Call, Decision]]:
    """Each route and config that is picked up to this call's M, with the smallest call that gets it."""
    problem, target, seen = largest.problem, target_of(largest.device), set[Choice]()
    if isinstance(problem, MoeProblem):
        problem = largest.with_tokens(min(problem.m, chunk_tokens(problem.top_k))).problem
    rows = [
        row
        for row in active_rows(overlay_path())
        if row.matches(largest.with_tokens(row.sizes["m"][0]).problem, target.arch)
    ]
    for tokens in deciding_sizes(problem, rows):
        call = largest.with_tokens(tokens)
        decision = decide_installed(call.problem, target, rows, call.route)
        if (choice := decision.choice) not in seen:
            seen.add(choice)
            yield call, decision


def _first_call(call: Call, decision: Decision, example: Operands) -> FirstCall:
    problem, route = call.problem, decision.route

    def zeros(like: torch.Tensor) -> torch.Tensor:
        return like.new_zeros(problem.m, like.shape[1])

    def run() -> None:
        operands, width = example._replace(x=zeros(example.x)), problem.n
        if isinstance(operands, MoeOperands):
            weights, ids = zeros(operands.topk_weights), zeros(operands.topk_ids)
            operands, width = operands._replace(topk_weights=weights, topk_ids=ids), problem.k
        with torch.cuda.device(operands.x.get_device()):
            launch = route.build(problem, target_of(call.device), **decision.config)
            launch(operands, operands.x.new_empty(problem.m, width))

    return FirstCall(route.precompile and functools.partial(route.precompile, problem, decision.config), run)


def _progress_printer(total: int) -> Callable[[], None]:
    """Whole lines, as several ranks may share one log. A quick warm-up prints none."""
    start = printed = time.monotonic()
    done = 0

    def count_one() -> None:
        nonlocal done, printed
        done, now = done + 1, time.monotonic()
        if now - (start if done == total else printed) >= _PROGRESS_SECONDS:
            printed = now
            sys.stderr.write(f"fp4gemm: warmed up {done} of {total} configs in {now - start:.0f} s\n")

    return count_one
