"""Random operands for a problem, its result by the definition, and the check of a result against that."""

import copy
import functools
import math
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch

import fp4gemm
from fp4gemm.backends.route import Choice
from fp4gemm.format.layouts import ceil_div, row_chunks
from fp4gemm.format.rounding import decode_blocks
from fp4gemm.format.tensor import MXFP4Tensor
from fp4gemm.problem import MoeProblem, Problem
from fp4gemm.reference import apply_activation, seen_activations
from fp4gemm.tools.harness.random_weights import random_weight


class Errors(NamedTuple):
    """Relative L2 error, and the worst element's error over its size plus the root mean square."""

    overall: float
    worst: float


# Rounding to bf16 costs up to 2^-8. In MoE, an intermediate that lies on a rounding boundary may fall
# either way, which moves one token's whole row.
TOLERANCES = {"linear": Errors(4e-3, 0.008), "moe": Errors(1e-2, 0.25)}


class WrongResultError(Exception):
    pass


class Case:
    """One shape's operands, drawn as the leaderboards draw them. The same shape gives the same values."""

    def __init__(self, problem: Problem, device: str, load: str = "even") -> None:
        self.problem = problem
        self.plain, self.weights = _weights(replace(problem, m=1), device)
        random = torch.Generator(device).manual_seed(problem.m)
        self.x = torch.randn(problem.m, problem.k, generator=random, device=device).to(problem.dtype)
        # Timing uses other activations than checking, so that no scratch memory is left holding the answer.
        self.timed_x = -self.x
        self.routing = draw_routing(problem, load, random) if isinstance(problem, MoeProblem) else ()
        self.options = _optional_operands(problem, random)
        self._expected: dict[str, torch.Tensor] = {}
        self.first_fingerprint = self.fingerprint()

    def with_operands(self, x: torch.Tensor, first_weight: MXFP4Tensor) -> Self:
        other = copy.copy(self)
        other.x, other.timed_x, other._expected = x, -x, {}
        other.plain = first_weight, *self.plain[1:]
        other.weights = _prepared(first_weight, self.problem), *self.weights[1:]
        return other

    def run(
        self, x: torch.Tensor, precision: str, route: str | Choice | None, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        op = getattr(fp4gemm, self.problem.op)
        options = {"precision": precision, "rounding": self.problem.rounding, **self.options}
        options["batch_invariant"] = self.problem.batch_invariant
        return op(x, *self.weights, *self.routing, route=route, out=out, **options)

    def expected(self, precision: str) -> torch.Tensor:
        """The result by the definition, summed in float64 and kept in float32."""
        if precision not in self._expected:
            problem = replace(self.problem, precision=precision)
            exact: Any = _exact_moe if self.routing else _exact_product
            self._expected[precision] = exact(problem, self.x, *self.plain, *self.routing, **self.options)
        return self._expected[precision]

    def check(self, precision: str, route: str | Choice | None) -> Errors:
        out = torch.full_like(self.expected(precision), math.nan, dtype=self.x.dtype)
        return self.compare(self.run(self.x, precision, route, out), precision, TOLERANCES[self.problem.op])

    def compare(self, result: torch.Tensor, precision: str, allowed: Errors) -> Errors:
        expected = self.expected(precision)
        if result.shape != expected.shape:
            raise WrongResultError(f"its shape is {list(result.shape)}, not {list(expected.shape)}")
        difference = (result.float() - expected).abs()
        typical = expected.square().mean().sqrt().clamp(min=1e-30)
        overall = difference.square().mean().sqrt() / typical
        errors = Errors(*torch.stack([overall, (difference / (expected.abs() + typical)).max()]).tolist())
        if not (errors.overall <= allowed.overall and errors.worst <= allowed.worst):
            raise WrongResultError(
                f"relative error {errors.overall:.2g} (allowed {allowed.overall:g}), "
                f"worst element {errors.worst:.2g} (allowed {allowed.worst:g})"
            )
        return errors

    def fingerprint(self) -> list[int]:
        """Changes if a kernel writes over the operands."""
        parts = self.x, *self.routing, *(weight.data for weight in self.weights)
        return [int(part.view(torch.int16).sum(dtype=torch.int32)) for part in parts]

    def bytes_to_read(self) -> int:
        """The activations, and the weights of every expert that a token goes to."""
        weights = sum(weight.nbytes for weight in self.plain)
        if isinstance(self.problem, MoeProblem):
            weights = weights // self.problem.experts * len(_local_experts(self.problem, self.routing[1]))
        return self.x.nbytes + weights


def case_for(problem: Problem, device: str, load: str = "even") -> Case:
    """The last case is kept, and serves every precision."""
    return _kept_case(replace(problem, precision="a4w4"), device, load)


def forget_cases() -> None:
    _kept_case.cache_clear()
    _weights.cache_clear()


_kept_case = functools.lru_cache(1)(Case)


def flops(problem: Problem) -> int:
    return (
        2 * problem.m * problem.n * problem.k * (3 * problem.top_k if isinstance(problem, MoeProblem) else 1)
    )


def bytes_needed(problem: Problem) -> int:
    """Roughly what a case holds while it is checked."""
    m, n, k = problem.m, problem.n, problem.k
    matrices = 3 * problem.experts if isinstance(problem, MoeProblem) else 1
    return 2 * matrices * n * k + 28 * m * (n + k)


def _optional_operands(problem: Problem, random: torch.Generator) -> dict[str, Any]:
    """The keywords of the problem's call, besides precision and rounding."""

    def bias(dtype: torch.dtype | None, *shape: int) -> torch.Tensor | None:
        return None if dtype is None else torch.randn(shape, generator=random, device=random.device).to(dtype)

    if not isinstance(problem, MoeProblem):
        return {"bias": bias(problem.bias, problem.n)}
    experts, mapped = problem.experts, problem.expert_map
    return {
        "activation": problem.activation,
        "gate_up_bias": bias(problem.gate_up_bias, experts, problem.activation.projections * problem.n),
        "down_bias": bias(problem.down_bias, experts, problem.k),
        # Ids past its end are other ranks'.
        "expert_map": mapped and torch.arange(experts, dtype=mapped, device=random.device),
    }


def _exact_product(
    problem: Problem, x: torch.Tensor, w: MXFP4Tensor, matrix: int = 0, bias: torch.Tensor | None = None
) -> torch.Tensor:
    x = seen_activations(x, problem)
    x, product = x.double(), x.new_empty(len(x), w.shape[-2], dtype=torch.float32)
    for rows in row_chunks(w.shape[-2], w.shape[-1], 1 << 20 if x.is_cpu else 1 << 25):
        product[:, rows] = x @ decode_blocks(*w.read_rows(matrix, rows), torch.float64).T
    return product if bias is None else product + bias.view(-1, w.shape[-2])[matrix]


def _local_experts(problem: MoeProblem, ids: torch.Tensor) -> list[int]:
    return [expert for expert in ids.unique().tolist() if expert < problem.experts]


def _exact_moe(
    problem: MoeProblem,
    x: torch.Tensor,
    gate_up: MXFP4Tensor,
    down: MXFP4Tensor,
    weights: torch.Tensor,
    ids: torch.Tensor,
    **options: Any,
) -> torch.Tensor:
    total = torch.zeros_like(x, dtype=torch.float64)
    for expert in _local_experts(problem, ids):
        tokens, slots = (ids == expert).nonzero(as_tuple=True)
        projected = _exact_product(problem, x[tokens], gate_up, expert, options["gate_up_bias"])
        hidden = apply_activation(projected, problem.activation).to(x.dtype)
        result = _exact_product(problem, hidden, down, expert, options["down_bias"])
        total[tokens] += weights[tokens, slots, None] * result
    return total.float()


def draw_routing(problem: MoeProblem, load: str, random: torch.Generator) -> tuple[torch.Tensor, ...]:
    """Top-k weights and ids. Of an odd number of experts the last is shared, and takes every token.

    Under a "skewed" load the r-th expert is drawn about 1/r as often as the first. A load such as "even/8"
    is that of one of 8 expert-parallel ranks: most ids name the others' experts, and none is shared.
    """
    spread, _, stated = load.partition("/")
    ranks = max(int(stated or 1), ceil_div(problem.top_k, problem.experts))
    shared = int(problem.experts % 2 == 1 and problem.top_k > 1 and ranks == 1)
    experts, top_k = problem.experts * ranks - shared, problem.top_k - shared
    scores = torch.randn(problem.m, experts, generator=random, device=random.device)
    if spread == "skewed":
        gumbel = -torch.empty_like(scores).exponential_(generator=random).log()
        scores = gumbel - torch.arange(1, experts + 1, device=random.device).log()
    weights, ids = scores.softmax(1).topk(top_k)
    if ranks > 1:  # The slowest rank sets the pace, and that is one with some work.
        ids = (ids - ids[0, 0]) % experts
    pad = torch.nn.functional.pad
    weights, ids = pad(weights, (0, shared), value=1.0), pad(ids, (0, shared), value=experts)
    return weights.to(problem.topk_weights), ids.to(problem.topk_ids)


@functools.lru_cache(1)
def _weights(problem: Problem, device: str) -> tuple[tuple[MXFP4Tensor, ...], tuple[MXFP4Tensor, ...]]:
    """The weights in the plain layout, and in the problem's."""
    random = torch.Generator(device).manual_seed(0)
    n, k = problem.n, problem.k
    if isinstance(problem, MoeProblem):
        shapes = (problem.experts, problem.activation.projections * n, k), (problem.experts, k, n)
        plain = tuple(random_weight(shape, shape[-1] ** -0.5, random) for shape in shapes)
    else:
        plain = (random_weight((n, k), 1.0, random),)
    return plain, tuple(_prepared(weight, problem) for weight in plain)


def _prepared(weight: MXFP4Tensor, problem: Problem) -> MXFP4Tensor:
    # Rotated normal values are normal values, so the same bytes will do.
    return replace(weight, rotation=problem.rotation).with_layout(problem.layout)
