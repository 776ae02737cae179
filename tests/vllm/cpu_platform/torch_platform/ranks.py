"""What data and expert parallelism need of a platform, and vLLM's CPU one lacks."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.fused_moe import all2all_utils
from vllm.model_executor.layers.fused_moe.router import base_router
from vllm.v1.worker import cpu_worker
from vllm.v1.worker.gpu.eplb_utils import EPLBController


class GlooCommunicator(CpuCommunicator):
    def all_gatherv(self, input_, dim=0, sizes=None):
        if isinstance(input_, list):
            return [self.all_gatherv(each, dim, sizes) for each in input_]
        sizes = sizes or [len(input_)] * self.world_size
        return self.all_to_all_single(torch.cat([input_] * len(sizes)), sizes, [len(input_)] * len(sizes))

    def reduce_scatterv(self, input_, dim=0, sizes=None):
        sizes = sizes or [len(input_) // self.world_size] * self.world_size
        parts = self.all_to_all_single(input_, [sizes[self.rank_in_group]] * len(sizes), sizes)
        return parts.unflatten(0, (len(sizes), -1)).sum(0)


def map_to_physical_and_record(
    topk_ids, expert_load_view, logical_to_physical_map, logical_replica_count, record_enabled, **_
):
    """Tokens take turns at an expert's replicas."""
    ids = topk_ids.long().clamp(min=0)
    replicas = torch.arange(len(ids))[:, None] % logical_replica_count[ids]
    physical = logical_to_physical_map[ids, replicas].where(topk_ids >= 0, -1)
    if record_enabled:
        expert_load_view += physical[physical >= 0].bincount(minlength=len(expert_load_view))
    return physical.to(topk_ids.dtype)


base_router.eplb_map_to_physical_and_record = map_to_physical_and_record
# vLLM's batched all-to-all is plain torch, but is offered only on Intel's GPUs.
all2all_utils.current_platform = SimpleNamespace(
    is_xpu=lambda: True, fp8_dtype=all2all_utils.current_platform.fp8_dtype
)


@contextmanager
def without_streams():
    """There is none to wait for, or to time."""
    with mock.patch("torch.accelerator.current_stream"), mock.patch("torch.Event") as event:
        event.return_value.elapsed_time.return_value = 0
        yield


class CPUWorker(cpu_worker.CPUWorker):
    """It steps vLLM's expert load balancer where the GPU's model runner does."""

    def __init__(self, vllm_config, **options):
        vllm_config.parallel_config.assigned_physical_gpu_ids = None  # or each rank needs a NUMA node
        super().__init__(vllm_config, **options)

    def load_model(self, **options):
        super().load_model(**options)
        self.balancer = EPLBController(self.parallel_config, self.device)
        with without_streams():
            self.balancer.prepare_load()
            self.balancer.maybe_register_model(self.get_model(), self.model_config)

    def sample_tokens(self, *args):
        output = super().sample_tokens(*args)
        self.balance(is_dummy=False)
        return output

    def execute_dummy_batch(self):
        super().execute_dummy_batch()
        self.balance(is_dummy=True)

    @torch.inference_mode()
    def balance(self, is_dummy):
        with without_streams():
            self.balancer.step(is_dummy)
