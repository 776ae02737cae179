"""Single expert layers, built and loaded by vLLM, with no engine. Use them through `in_process`."""

import tempfile
from contextlib import contextmanager

import torch

from tests.vllm.engines import ON_GPU, OPTIONS

DEVICE = "cuda" if ON_GPU else "cpu"


@contextmanager
def one_rank(folder, **options):
    """What a worker sets up before it loads a model. It gives vLLM's config."""
    from vllm import EngineArgs
    from vllm.config import set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    from vllm.v1.worker.workspace import init_workspace_manager

    config = EngineArgs(str(folder), **OPTIONS | {"enforce_eager": True} | options).create_engine_config()
    if not ON_GPU:
        import torch_platform.worker  # noqa: F401
    with set_current_vllm_config(config), tempfile.TemporaryDirectory() as store:
        init_distributed_environment(1, 0, f"file://{store}/store", 0, "nccl" if ON_GPU else "gloo")
        initialize_model_parallel()
        init_workspace_manager(torch.device(DEVICE))
        yield config


def replayed(call):
    """On a GPU, the call is captured in a CUDA graph, and the result is a replay's."""
    if not ON_GPU:
        return call()
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = call()
    result.fill_(torch.nan)
    graph.replay()
    return result


@torch.inference_mode()
def in_both_layouts(experts, *inputs):
    """The routed experts' result for x, weights and ids: as a list, and batched by vLLM's dispatcher."""
    from vllm.model_executor.layers.fused_moe.prepare_finalize import BatchedPrepareAndFinalize

    x, weights, ids = (each.to(DEVICE) for each in inputs)
    results = {"list": replayed(lambda: experts.forward_modular(x, weights, ids))}

    method = experts.quant_method
    method.use_dispatcher(experts, BatchedPrepareAndFinalize(len(x), experts.local_num_experts, 1, 0))
    # That dispatcher reads counts on the host, so the graph holds the experts alone.
    batched, apply = method.moe_kernel.fused_experts, method.moe_kernel.fused_experts.apply

    def apply_in_a_graph(**operands):
        replayed(lambda: apply(**operands) or operands["output"])

    batched.apply = apply_in_a_graph
    results["batched"] = experts.forward_modular(x, weights, ids)
    return {name: result.tolist() for name, result in results.items()}
