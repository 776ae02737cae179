"""The eager `moe`. Long inputs are worked in chunks of tokens, which bounds every route's scratch."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fp4gemm.activation import PLAIN_SWIGLU, Activation
from fp4gemm.backends.route import Choice
from fp4gemm.format.rounding import DEFAULT_ROUNDING, Rounding
from fp4gemm.format.tensor import MXFP4Tensor, dense_aligned
from fp4gemm.ops.checks import (
    Signature,
    WeightSignature,
    check_activation,
    check_device,
    check_options,
    check_x,
    checked_bias,
    checked_dtype,
    signature_of,
    weight_signature_of,
    write_out,
)
from fp4gemm.ops.planning import PLANS_KEPT, build_launcher, routing_state
from fp4gemm.problem import MoeLauncher, MoeOperands, MoeProblem, build_in_chunks, chunk_tokens

MOST_EXPERTS = 4096
_ID_DTYPES = (torch.int32, torch.int64)
_WEIGHT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class MoeSignatures(NamedTuple):
    x: Signature
    gate_up: WeightSignature
    down: WeightSignature
    topk_weights: Signature
    topk_ids: Signature
    gate_up_bias: Signature | None
    down_bias: Signature | None
    expert_map: Signature | None

    @classmethod
    def of(cls, keys: tuple[Any, ...]) -> "MoeSignatures":
        x, gate_up, down, *others = keys
        banks = WeightSignature(*gate_up), WeightSignature(*down)
        return cls(Signature(*x), *banks, *(key and Signature(*key) for key in others))


def moe_signatures(operands: MoeOperands) -> tuple[Any, ...]:
    """The fields of `MoeSignatures`, as bare tuples."""
    x, gate_up, down, topk_weights, topk_ids, gate_up_bias, down_bias, expert_map = operands
    return (
        signature_of("x", x),
        weight_signature_of("gate_up", gate_up),
        weight_signature_of("down", down),
        signature_of("topk_weights", topk_weights),
        signature_of("topk_ids", topk_ids),
        None if gate_up_bias is None else signature_of("gate_up_bias", gate_up_bias),
        None if down_bias is None else signature_of("down_bias", down_bias),
        None if expert_map is None else signature_of("expert_map", expert_map),
    )


def check_moe(
    signatures: tuple[Any, ...], precision: str, rounding: Rounding, activation: Activation
) -> MoeProblem:
    x, gate_up, down, weights, ids, gate_up_bias, down_bias, expert_map = MoeSignatures.of(signatures)
    projections = activation.projections
    experts, hidden, inter = down.shape if len(down.shape) == 3 else (0, 0, 0)
    if len(down.shape) != 3 or gate_up.shape != (experts, projections * inter, hidden):
        raise ValueError(
            f"gate_up has shape {list(gate_up.shape)} and down {list(down.shape)}; "
            f"with {type(activation).__name__} they must be [E, {'2 * I' if projections == 2 else 'I'}, H] "
            "and [E, H, I]"
        )
    if experts > MOST_EXPERTS:
        raise ValueError(f"gate_up has {experts} experts; a bank may hold at most {MOST_EXPERTS}")
    tokens = check_x(x, "gate_up", gate_up)
    check_device("down", down.device, x.device)
    if gate_up.layout != down.layout:
        raise ValueError(
            f"gate_up's layout is {gate_up.layout!r} and down's {down.layout!r}; prepare both or neither"
        )
    if gate_up.rotation != down.rotation:
        raise ValueError(
            f"gate_up's rotation is {gate_up.rotation} and down's {down.rotation}; rotate both or neither"
        )
    if len(ids.shape) != len(x.shape) or not 1 <= ids.shape[-1] <= MOST_EXPERTS:
        raise ValueError(
            f"topk_ids has shape {list(ids.shape)}; it must be {[*x.shape[:-1], 'top_k']}, "
            f"with top_k from 1 to {MOST_EXPERTS}"
        )
    if expert_map is not None and (len(expert_map.shape) != 1 or 0 in expert_map.shape):
        raise ValueError(f"expert_map has shape {list(expert_map.shape)}; it must hold one index for each id")
    top_k = ids.shape[-1]
    slots = (*x.shape[:-1], top_k)
    return MoeProblem(
        tokens,
        inter,
        hidden,
        experts,
        top_k,
        precision,
        x.dtype,
        down.layout,
        rounding,
        activation,
        checked_dtype("topk_weights", weights, slots, _WEIGHT_DTYPES, x.device),
        checked_dtype("topk_ids", ids, slots, _ID_DTYPES, x.device),
        checked_bias("gate_up_bias", gate_up_bias, (experts, projections * inter), x),
        checked_bias("down_bias", down_bias, (experts, hidden), x),
        expert_map and checked_dtype("expert_map", expert_map, expert_map.shape, _ID_DTYPES, x.device),
        down.rotation,
        sparsity=max(expert_map.shape[0] // max(experts, 1), 1) if expert_map else 1,
    )


@functools.lru_cache(PLANS_KEPT)
def plan_moe(
    signatures: tuple[Any, ...],
    precision: str,
    rounding: Rounding,
    activation: Activation,
    batch_invariant: bool,
    padding: int,
    route: str | Choice | None,
    state: Any,
) -> MoeLauncher:
    problem = replace(check_moe(signatures, precision, rounding, activation), batch_invariant=batch_invariant)
    if padding:
        problem = replace(problem, sparsity=padding, padded=True)
    device, step = MoeSignatures.of(signatures).x.device, chunk_tokens(problem.top_k)
    return build_in_chunks(problem, step, lambda chunk: build_launcher(chunk, device, route))


def eager_moe(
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
    padding: int = 0,
) -> torch.Tensor:
    """With `padding`, top-k is 1 and about one token in that many has an expert. The rest may be skipped."""
    check_options(precision, rounding, route, batch_invariant)
    check_activation(activation)
    operands = MoeOperands(x, gate_up, down, topk_weights, topk_ids, gate_up_bias, down_bias, expert_map)
    signatures = moe_signatures(operands)
    launch = plan_moe(
        signatures, precision, rounding, activation, batch_invariant, padding, route, routing_state(x.device)
    )
    if out is None:
        return _run_moe(launch, operands, x.new_empty(x.shape))
    inputs: dict[str, Any] = {**operands._asdict(), "gate_up": gate_up.data, "down": down.data}
    inputs |= {"gate_up's scales": gate_up.scales, "down's scales": down.scales}
    return write_out(out, x.shape, inputs, functools.partial(_run_moe, launch, operands))


def flat_operands(operands: MoeOperands) -> MoeOperands:
    """As a launcher takes them."""
    x, gate_up, down, weights, ids, *optional = operands
    weights, ids = (slots.contiguous().view(-1, ids.shape[-1]) for slots in (weights, ids))
    optional = [None if tensor is None else tensor.contiguous() for tensor in optional]
    return MoeOperands(dense_aligned(x).view(-1, x.shape[-1]), gate_up, down, weights, ids, *optional)


def _run_moe(launch: MoeLauncher, operands: MoeOperands, out: torch.Tensor) -> torch.Tensor:
    with torch.cuda.device(out.get_device()):
        launch(flat_operands(operands), out.view(-1, out.shape[-1]))
    return out
