"""Times one expert-parallel rank's experts beside Humming's, in both of vLLM's token layouts, on an H100.

python -m benchmarks.expert_parallel_speed [CASE ...] [--precision P] [--repeats N] [--stages]

The rank has 32 of DeepSeek's 256 experts. Each side is checked against the definition, and then timed.
"""

import argparse
import functools
import json
from collections.abc import Callable
from typing import NamedTuple

import torch
from humming.forward import may_process_input
from humming.tune import get_heuristics_config

import fp4gemm
from fp4gemm import MoeProblem
from fp4gemm.backends.portable.kernels.combine import combine_rows
from fp4gemm.integrations.vllm.token_layouts import run_batches
from fp4gemm.ops.moe import eager_moe
from fp4gemm.tools.bench.glue import SlotSorter
from fp4gemm.tools.bench.peers import _SWIGLU_IN_CUDA, LIKE_FOR_LIKE, _humming_gemm, peers_here
from fp4gemm.tools.harness.cases import TOLERANCES, Case
from fp4gemm.tools.harness.timing import time_cold, time_launches

HIDDEN, INTER, EXPERTS, TOP_K, RANKS = 7168, 2048, 32, 8, 8
SWIGLU = {"activation_type": "binary_split", "activation_impl": _SWIGLU_IN_CUDA}


class Contest(NamedTuple):
    case: Case
    ours: Callable[[], torch.Tensor]
    hummings: Callable[[], torch.Tensor]
    # From either's result to the rows that `case` expects.
    tokens_of: Callable[[torch.Tensor], torch.Tensor] = lambda result: result


def listed(precision: str, tokens: int) -> Contest:
    """Every rank's tokens, as an all-gather delivers them. Humming is given its local ids for nothing."""
    case = Case(MoeProblem(tokens, INTER, HIDDEN, EXPERTS, TOP_K, layout="hopper"), "cuda", f"even/{RANKS}")
    x, (weights, ids) = case.x, case.routing
    every = torch.arange(EXPERTS * RANKS, dtype=torch.int32, device="cuda")
    options = {"precision": precision, "expert_map": every.where(every < EXPERTS, -1)}

    local_ids, rows = ids.clamp(max=EXPERTS), ids.numel() // RANKS
    slots = torch.arange(ids.numel(), dtype=torch.int32, device="cuda").where(ids.flatten() < EXPERTS, -1)
    gate_up, _, first_tile = _humming_gemm(case.plain[0], rows, precision == "a8w4")
    down, down_config, second_tile = _humming_gemm(case.plain[1], rows, precision == "a8w4")
    sorters = {tile: SlotSorter(ids.numel(), EXPERTS, tile, ids.device) for tile in (first_tile, second_tile)}

    def hummings() -> torch.Tensor:
        order, out = sorters[first_tile](local_ids), torch.empty_like(x)
        hidden = gate_up(x, top_k=TOP_K, valid_shape_m=rows, **order._asdict())
        hidden, _, scales = may_process_input(
            down_config, hidden, layout="scatter", scatter_idx=slots[:, None], **SWIGLU
        )
        if second_tile != first_tile:
            order = sorters[second_tile](local_ids)
        results = down(hidden, input_scale=scales, top_k=1, valid_shape_m=rows, **order._asdict())
        combine_rows(out, results, TOP_K, row_of_slot=slots, weights=weights)
        return out

    return Contest(case, lambda: fp4gemm.moe(x, *case.weights, weights, ids, **options), hummings)


def batched(precision: str, rows: int, capacity: int, most_rows: int) -> Contest:
    """`rows` in all, at experts drawn evenly. `most_rows` is what the host knows of them."""
    case = Case(MoeProblem(rows, INTER, HIDDEN, EXPERTS, 1, layout="hopper"), "cuda")
    weights, ids = case.routing
    weights.fill_(1), ids.copy_(ids.sort(0).values)
    counts = ids.flatten().bincount(minlength=EXPERTS).int()
    is_token = torch.arange(capacity, device="cuda") < counts[:, None]
    x = case.x.new_full((EXPERTS, capacity, HIDDEN), torch.nan)
    x[is_token] = case.x

    def moe(x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, out: torch.Tensor) -> None:
        eager_moe(x, *case.weights, weights, ids, precision=precision, out=out, padding=most_rows // rows)

    def ours() -> torch.Tensor:
        run_batches(moe, x, out := torch.empty_like(x), counts, most_rows)
        return out

    def masked_gemm(bank: fp4gemm.MXFP4Tensor, **activation: str) -> Callable[[torch.Tensor], torch.Tensor]:
        gemm, config, _ = _humming_gemm(bank, rows, precision == "a8w4")
        options = {
            "compute_config": json.dumps({"gemm_type": "grouped_masked"}),
            "tuning_config": json.dumps(
                get_heuristics_config(config, shape_m=rows, gemm_type="grouped_masked")
            ),
        }

        def call(inputs: torch.Tensor) -> torch.Tensor:
            inputs, _, scales = may_process_input(
                config, inputs, layout="grouped_mask", expert_tokens=counts, **activation
            )
            return gemm(inputs, input_scale=scales, valid_shape_m=rows, expert_layout=counts, **options)

        return call

    gate_up, down = masked_gemm(case.plain[0]), masked_gemm(case.plain[1], **SWIGLU)
    return Contest(case, ours, lambda: down(gate_up(x.flatten(0, 1))), lambda y: y.view_as(x)[is_token])


# By layout and the mean of an expert's rows.
CASES = {
    "list-8": functools.partial(listed, tokens=256),
    "list-64": functools.partial(listed, tokens=2048),
    "quarter-16": functools.partial(batched, rows=512, capacity=64, most_rows=EXPERTS * 64),
    "quarter-64": functools.partial(batched, rows=2048, capacity=256, most_rows=EXPERTS * 256),
    # A low-latency dispatcher's buffer for 256 tokens a rank, in a step with 32 a rank.
    "decode-8": functools.partial(batched, rows=256, capacity=2048, most_rows=256 * TOP_K),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="|".join(CASES))
    parser.add_argument("--precision", action="append", choices=list(LIKE_FOR_LIKE))
    parser.add_argument("--repeats", type=int, default=16)
    parser.add_argument("--stages", action="store_true", help="list each launch, at the cost of later times")
    arguments = parser.parse_args()
    for name in arguments.cases:
        for precision in arguments.precision or LIKE_FOR_LIKE:
            case, ours, hummings, tokens_of = CASES[name](precision)
            peer = peers_here()[LIKE_FOR_LIKE[precision]]
            case.compare(tokens_of(ours()), precision, TOLERANCES["moe"])
            case.compare(tokens_of(hummings()), peer.precision, peer.allowed)
            our_us, their_us = (time_cold(call, arguments.repeats) for call in (ours, hummings))
            print(
                f"{name:11}{precision:6}{our_us:7.1f} us, Humming {their_us:7.1f}: {their_us / our_us:.2f}x"
            )
            for launch in time_launches(ours) + time_launches(hummings) if arguments.stages else ():
                print("  {start_us:7.1f} {us:7.1f}  {kernel:.60}".format_map(launch))


if __name__ == "__main__":
    main()
