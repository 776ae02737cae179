"""What every engine needs, imported once in the process that they are all forked from."""

import os

import torch

if not torch.version.cuda and not torch.version.hip:
    # Or even an eager engine compiles C++, for its log-probabilities.
    os.environ["TORCHDYNAMO_DISABLE"] = "1"

import vllm.model_executor.models.gpt_oss
import vllm.model_executor.models.qwen3_moe
import vllm.v1.worker.gpu_worker  # noqa: F401
from vllm import LLM  # noqa: F401
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.models import registry

get_quantization_config("quark")
# vLLM would import itself again in a new process, to inspect each model class.
registry._run_in_subprocess = lambda inspect: inspect()
