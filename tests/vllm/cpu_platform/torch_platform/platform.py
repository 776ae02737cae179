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
    def check_and_update_config(cls, vllm_config):
        super().check_and_update_config(vllm_config)
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.parallel_config.worker_cls = "torch_platform.worker.CPUWorker"
        # No OpenMP threads run here, so a fork is safe, and it saves each worker importing vLLM again.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
