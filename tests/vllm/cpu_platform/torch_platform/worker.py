"""vLLM's CPU worker, with torch in place of the C++ ops that it calls. Sampling is always greedy."""

from typing import NamedTuple

import torch
from vllm import _cpu_ops, _custom_ops

from torch_platform.ranks import CPUWorker

__all__ = ["CPUWorker"]
torch.ops._C.init_cpu_memory_env = lambda nodes: None
# With AMX, vLLM packs small float layers by a C++ op that its CUDA wheel lacks.
torch.cpu._is_amx_tile_supported = lambda: False


def stands_in(module):
    def install(function):
        assert hasattr(module, function.__name__), f"vLLM no longer has {function.__name__}"
        setattr(module, function.__name__, function)

    return install


class Request(NamedTuple):
    index: int  # in the batch
    state: int  # its row in the runner's tables
    span: slice  # of the batch's tokens
    length: int


def requests(states, starts):
    starts = starts.tolist()
    for index, state in enumerate(states.tolist()):
        if state >= 0:
            yield Request(index, state, slice(*starts[index : index + 2]), starts[index + 1] - starts[index])


@stands_in(_cpu_ops)
def gather_block_table_cpu(block_table, output, states, num_blocks, padded):
    output[: len(states)] = block_table[states]


@stands_in(_cpu_ops)
def compute_slot_mapping_cpu(block_table, slots, states, starts, positions, block_size, enabled, padding):
    slots[:] = padding
    if enabled:
        for each in requests(states, starts):
            at = positions[each.span]
            slots[each.span] = block_table[each.state][at // block_size] * block_size + at % block_size


@stands_in(_cpu_ops)
def prepare_prefill_inputs_cpu(input_ids, next_tokens, states, starts, all_ids, prefill_len, computed):
    for each in requests(states, starts):
        rest = all_ids[each.state, computed[each.state] : prefill_len[each.state]]
        if len(rest):
            input_ids[each.span] = rest[: each.length]
            next_tokens[0, each.state] = rest[each.length] if len(rest) > each.length else 0


@stands_in(_cpu_ops)
def prepare_pos_seq_lens_cpu(states, starts, computed, positions, seq_lens):
    seq_lens[:] = 0
    for each in requests(states, starts):
        first = int(computed[each.state])
        positions[each.span] = torch.arange(first, first + each.length)
        seq_lens[each.index] = first + each.length


@stands_in(_cpu_ops)
def combine_sampled_and_draft_tokens_cpu(input_ids, states, sampled, starts, seq_lens, prefill_len, *drafts):
    lasts = starts[1 : len(states) + 1].long() - 1
    decoding = seq_lens[: len(states)] > prefill_len[states]
    input_ids[lasts[decoding]] = sampled[states[decoding]].flatten().to(input_ids.dtype)
    return lasts


@stands_in(_cpu_ops)
def post_update_cpu(states, computed, last, bins, sampled, num_sampled, rejected, starts, all_ids, total_len):
    for each in requests(states, starts):
        computed[each.state] += each.length
        if num_sampled[each.index]:
            token = int(sampled[each.index, 0])
            last[each.state] = all_ids[each.state, total_len[each.state]] = token
            total_len[each.state] += 1


@stands_in(_cpu_ops)
def get_prompt_logprobs_token_ids_cpu(num_tokens, starts, states, computed, all_ids):
    following = torch.empty(num_tokens, dtype=torch.int64)
    for each in requests(states, starts):
        following[each.span] = all_ids[each.state].narrow(0, int(computed[each.state]) + 1, each.length)
    return following


@stands_in(_cpu_ops)
def gumbel_sample_cpu(logits, *sampling):
    return logits.argmax(-1)


@stands_in(_cpu_ops)
def cpu_attn_get_scheduler_metadata(**sizes):
    """It only divides the work among threads."""


@stands_in(_cpu_ops)
def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *args, **kwargs):
    slots, block_size = slots[: len(key)], key_cache.shape[2]
    real = slots >= 0
    for new, cache in (key, key_cache), (value, value_cache):
        cache[slots[real] // block_size, :, slots[real] % block_size] = new[: len(slots)][real]


@stands_in(_cpu_ops)
def cpu_attention_with_kv_cache(
    query,
    key_cache,
    value_cache,
    output,
    query_start_loc,
    seq_lens,
    scale,
    sliding_window,
    block_table,
    s_aux,
    **_,
):
    heads = query.shape[1]
    for each in requests(torch.arange(len(query_start_loc) - 1), query_start_loc):
        length = int(seq_lens[each.index])
        blocks = block_table[each.index, : -(-length // key_cache.shape[2])]
        keys, values = (
            cache[blocks]
            .transpose(0, 1)
            .flatten(1, 2)[:, :length]
            .repeat_interleave(heads // cache.shape[1], 0)
            for cache in (key_cache, value_cache)
        )
        seen = torch.ones(each.length, length, dtype=torch.bool).tril(length - each.length)
        if sliding_window > 0:
            seen = seen.triu(length - each.length - sliding_window + 1)
        scores = (query[each.span].transpose(0, 1).float() @ keys.mT.float() * scale).where(seen, -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if s_aux is not None:  # GPT-OSS's sinks take a share of the softmax
            total = total.logaddexp(s_aux.float().view(heads, 1, 1))
        output[each.span] = ((scores - total).exp() @ values.float()).transpose(0, 1)


@stands_in(_custom_ops)
def topk_softmax(topk_weights, topk_ids, indices, logits, renormalize=False, *args, **kwargs):
    chosen = logits.float().softmax(-1).topk(topk_ids.shape[1])
    topk_ids[:] = chosen.indices
    topk_weights[:] = chosen.values / (chosen.values.sum(-1, keepdim=True) if renormalize else 1)
