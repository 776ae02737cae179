"""vLLM's CPU platform, less the libraries that its CUDA wheel lacks."""

import os

from vllm.platforms.cpu import CpuArchEnum, CpuPlatform


class TorchPlatform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        """On x86, vLLM would need triton-cpu."""
        return CpuArchEnum.OTHER

    @classmethod
    def import_kernels(cls):
        """There are none."""

    @classmethod
    def supports_eplb(cls):
        return True

    @classmethod
    def get_device_communicator_cls(cls):
        return "torch_platform.ranks.GlooCommunicator"

    @classmethod
    def check_and_update_config(cls, vllm_config):
        super().check_and_update_config(vllm_config)
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.parallel_config.worker_cls = "torch_platform.worker.CPUWorker"
        # Our worker adds load balancing to the model runner.
        lacking = set(vllm_config._get_standalone_cpu_model_runner_unsupported_features())
        if lacking == {"expert parallel load balancing"}:
            type(vllm_config)._get_standalone_cpu_model_runner_unsupported_features = lambda self: []
        # No OpenMP threads run here, so a fork is safe, and it saves each worker importing vLLM again.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
