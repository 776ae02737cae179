"""Real engines with data and expert parallelism on two ranks, against `fp4gemm.nn`."""

import asyncio

import pytest

from fp4gemm.format.layouts import PREPARED_LAYOUTS
from tests.vllm.checkpoints import TOLERANCE, gap, load, write
from tests.vllm.engines import ON_GPU, OPTIONS, PROMPTS, answer_of, in_process, sampling, two_ranks

pytestmark = two_ranks
EXPERTS = "model.layers.0.mlp.experts.routed_experts"


class Inspection:
    """vLLM adds these methods to its workers."""

    def held_experts(self):
        """The class and layout of the first layer's experts, and a checksum of each that this rank holds."""
        layer = self.get_model().get_submodule(EXPERTS)
        checksums = sum(weights.sum(1) for weights in layer.get_expert_weights())
        method = layer.quant_method
        return [
            type(method.moe_kernel.fused_experts).__name__,
            method.specs["w2_"].layout,
        ], checksums.tolist()


async def _rounds(folder, rounds, options):
    from vllm import AsyncEngineArgs
    from vllm.v1.engine.async_llm import AsyncLLM

    options = {"data_parallel_size": 2, "worker_extension_cls": f"{__name__}.Inspection", **options}
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(str(folder), **OPTIONS | options))

    async def ask(name, ids, rank):
        async for result in engine.generate(
            {"prompt_token_ids": ids}, sampling(), name, data_parallel_rank=rank
        ):
            if result.finished:
                return answer_of(result)

    try:
        results = []
        for index, ranks in enumerate(rounds):
            kind, held = (await engine.collective_rpc("held_experts"))[0]
            requests = zip(PROMPTS, ranks, strict=True)
            answers = await asyncio.gather(*(ask(f"{index}-{len(ids)}", ids, rank) for ids, rank in requests))
            results.append((answers, kind, held))
        return results
    finally:
        engine.shutdown()


def answer_in_rounds(folder, rounds, layout="plain", **options):
    """A round names a rank for each prompt. It gives the answers, and `held_experts` before them."""
    PREPARED_LAYOUTS["cpu"] = layout
    return asyncio.run(_rounds(folder, rounds, options))


def run(*args, **options):
    return in_process(answer_in_rounds, *args, **options, env={"VLLM_ENABLE_V1_MULTIPROCESSING": "1"})[0]


@pytest.mark.parametrize(
    ("backend", "kind", "layout"),
    [
        ("allgather_reducescatter", "Fp4gemmExperts", "aiter"),
        ("alltoall_batched", "Fp4gemmBatchedExperts", "hopper"),
    ],
)
def test_with_an_idle_rank_and_after_experts_have_moved(tmp_path, backend, kind, layout):
    """The layouts are the GPUs', in which experts must move too."""
    if ON_GPU and backend == "alltoall_batched":
        pytest.skip("vLLM gathers tokens in its place")
    # With five experts on each rank, aiter's layout pads the scales after the last.
    folder = write(tmp_path, "qwen3_moe", "quark", sizes={"num_experts": 8})
    balancing = {"window_size": 4, "step_interval": 6, "num_redundant_experts": 2, "use_async": False}
    rounds = run(
        folder,
        [(0, 0, 0), (1, 1, 1), (0, 1, 1)],
        layout,
        enable_expert_parallel=True,
        all2all_backend=backend,
        enable_eplb=True,
        eplb_config={**balancing, "communicator": "torch_gloo"},
    )
    model = load(folder)
    for answers, found, _ in rounds:
        assert found[0] == kind and (ON_GPU or found[1] == layout)
        assert gap(answers, model) < TOLERANCE["a16w4"]
    first, *later = (held for _, _, held in rounds)
    assert any(set(held) - set(first) for held in later), "rank 0 was sent no expert"


def test_without_expert_parallelism_each_rank_has_a_slice_of_every_expert(tmp_path):
    folder = write(tmp_path, "gpt_oss", "gpt-oss", exclude=["lm_head", "self_attn"])
    ((answers, _, held),) = run(folder, [(0, 1, 1)])
    assert len(held) == 4 and gap(answers, load(folder)) < TOLERANCE["a16w4"]
