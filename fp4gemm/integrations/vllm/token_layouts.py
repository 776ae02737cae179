"""`moe` on the padded buffers that all-to-all dispatchers fill. It imports nothing of vLLM.

On a GPU the counts stay on the device, so a CUDA graph replays with any of them.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fp4gemm.target import target_of

# `moe(x, topk_weights, topk_ids, out)`, with the layer's weights and options.
Moe = Callable[[Tensor, Tensor, Tensor, Tensor], object]


def run_list(
    moe: Moe, x: Tensor, weights: Tensor, ids: Tensor, out: Tensor, count: Tensor, most_rows: int
) -> None:
    """Of x's [capacity, H], the first `count` rows are tokens. The host knows only that they are `most_rows`
    or fewer. The other rows, and their ids, may hold anything."""
    x, weights, ids, out = (each[:most_rows] for each in (x, weights, ids, out))
    is_token = torch.arange(len(x), device=x.device)[:, None] < count
    moe(x, weights, ids.where(is_token, -1), out)


def run_batches(moe: Moe, x: Tensor, out: Tensor, counts: Tensor, most_rows: int) -> None:
    """Of x's [experts, capacity, H], each expert takes its first `counts[expert]` rows, and writes them to
    the same rows of `out`, unweighted. The host knows only that they are `most_rows` or fewer in all."""
    experts, capacity, hidden = x.shape
    if target_of(x.device).arch == "cpu":
        is_token = torch.arange(capacity) < counts[:, None]
        ids, tokens = is_token.nonzero()[:, :1].int(), x[is_token]
        if len(tokens) > most_rows:
            raise ValueError(f"the experts have {len(tokens)} rows, where at most {most_rows} were expected")
        results = torch.empty_like(tokens)
        moe(tokens, torch.ones(ids.shape, dtype=torch.float32), ids, results)
        out[is_token] = results
        return
    from fp4gemm.integrations.vllm.batch_kernels import move_rows, number_rows

    x, counts = x.contiguous(), counts.contiguous()
    # Copying the tokens into a list pays if that list is much shorter than the buffer.
    is_listed = 2 * most_rows <= experts * capacity
    rows = most_rows if is_listed else experts * capacity
    weights, ids = (x.new_empty(rows, 1, dtype=dtype) for dtype in (torch.float32, torch.int32))
    if is_listed:
        tokens, results = x.new_empty(2, rows, hidden)
        move_rows(x, counts, tokens, weights, ids)
        moe(tokens, weights, ids, results)
        move_rows(out, counts, results)
    else:
        number_rows(counts, capacity, weights, ids)
        moe(x.view(rows, hidden), weights, ids, out.view(rows, hidden))


def warm_up_batches(experts: int, token: Tensor) -> None:
    """Compiles what `run_batches` launches besides `moe`, for tokens like this [1, H] one."""
    x, counts = token.new_zeros(experts, 2, token.shape[1]), token.new_zeros(experts, dtype=torch.int32)
    for most_rows in 1, 2 * experts:
        run_batches(lambda *operands: None, x, x, counts, most_rows)
