"""Other libraries, called on the same weights. Each is checked against the definition before it is timed."""

import functools
import importlib.util
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fp4gemm.backends.gfx950.aiter.bridge import why_aiter_is_missing
from fp4gemm.format.tensor import MXFP4Tensor
from fp4gemm.tools.harness.cases import Case, Errors

Call = Callable[[torch.Tensor], torch.Tensor]
# For each precision that has one, the peer with FP4 weights and activations of the same width.
LIKE_FOR_LIKE = {"a8w4": "Humming a8", "a16w4": "Humming"}
_SWIGLU_IN_CUDA = "a / (1.0f + __expf(-a)) * b"


@dataclass(frozen=True)
class Peer:
    # For each op that it has: operands in, a call on x out. Weights are prepared here, outside the timing.
    builders: dict[str, Callable[[Case], Call]]
    # The definition that its result is near, and how near its own rounding lets it be.
    precision: str
    allowed: Errors
    why_missing: Callable[[], str | None] = lambda: None


def peers_here() -> dict[str, Peer]:
    bf16 = Peer({"linear": _dequantised_linear}, "a16w4", Errors(1e-2, 0.1))
    if torch.version.hip:
        # aiter's MoE rounds activations by other rules than our default, and differently in each version.
        aiter = Peer(
            {"linear": _aiter_linear, "moe": _aiter_moe}, "a4w4", Errors(0.25, 2), why_aiter_is_missing
        )
        return {"hipBLASLt": bf16, "aiter": aiter}
    return {
        "cuBLAS": bf16,
        "Humming": _humming(False, Errors(2e-2, 0.25)),
        "Humming a8": _humming(True, Errors(0.1, 1)),
    }


def _dequantised_linear(case: Case) -> Call:
    return functools.partial(torch.nn.functional.linear, weight=case.plain[0].dequantize(case.x.dtype))


def _humming(fp8: bool, allowed: Errors) -> Peer:
    def why_missing() -> str | None:
        return None if importlib.util.find_spec("humming") else "not installed (pip install 'fp4gemm[peers]')"

    builders: dict[str, Callable[[Case], Call]] = {
        "linear": functools.partial(_humming_linear, fp8=fp8),
        "moe": functools.partial(_humming_moe, fp8=fp8),
    }
    return Peer(builders, "a16w4", allowed, why_missing)


def _humming_gemm(weight: MXFP4Tensor, rows: int, fp8: bool) -> tuple[Any, Any, int]:
    """A call to the kernel that Humming picks for this many rows, the layer's config, and the tile's rows."""
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    *experts, n, k = weight.shape
    layer = HummingLayer(
        shape_n=n,
        shape_k=k,
        num_experts=experts[0] if experts else None,
        weight_config={"quant_method": "mxfp4"},
        input_config={"dtype": "float8e4m3"} if fp8 else None,
        pad_n_to_multiple=256,  # as vLLM pads for it
        pad_k_to_multiple=128,
        torch_dtype=torch.bfloat16,
    ).to(weight.device)
    layer.load_from_tensors({"weight": weight.data, "weight_scale": weight.scales})
    layer.transform()
    kind = "indexed" if experts else "dense"
    tuning = get_heuristics_config(layer.humming_config, shape_m=rows, gemm_type=kind)
    configs = {"compute_config": json.dumps({"gemm_type": kind}), "tuning_config": json.dumps(tuning)}
    return functools.partial(layer, **configs), layer.humming_config, tuning["block_shape"][0]


def _humming_linear(case: Case, fp8: bool) -> Call:
    return _humming_gemm(case.plain[0], case.problem.m, fp8)[0]


def _humming_moe(case: Case, fp8: bool) -> Call:
    from humming.forward import may_process_input

    from fp4gemm.tools.bench.glue import SlotSorter, weighted_sum

    weights, ids = case.routing
    slots, experts = ids.numel(), case.plain[0].shape[0]
    gate_up, _, first_tile = _humming_gemm(case.plain[0], slots, fp8)
    down, down_config, second_tile = _humming_gemm(case.plain[1], slots, fp8)
    sorters = {tile: SlotSorter(slots, experts, tile, ids.device) for tile in (first_tile, second_tile)}

    def call(x: torch.Tensor) -> torch.Tensor:
        order = sorters[first_tile](ids)
        hidden = gate_up(x, top_k=ids.shape[1], valid_shape_m=slots, **order._asdict())
        hidden, _, scales = may_process_input(
            down_config, hidden, activation_type="binary_split", activation_impl=_SWIGLU_IN_CUDA
        )
        if second_tile != first_tile:
            order = sorters[second_tile](ids)
        return weighted_sum(
            down(hidden, input_scale=scales, top_k=1, valid_shape_m=slots, **order._asdict()), weights
        )

    return call


def _aiter_linear(case: Case) -> Call:
    from fp4gemm.backends.gfx950.aiter.bridge import aiter_own_linear

    return aiter_own_linear(*case.plain[0].to_aiter())


def _aiter_moe(case: Case) -> Call:
    from fp4gemm.backends.gfx950.aiter.bridge import aiter_own_moe

    return aiter_own_moe(*case.plain[0].to_aiter(), *case.plain[1].to_aiter(), *case.routing)
