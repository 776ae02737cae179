"""Says so, and why, if a model that has MXFP4 layers is built with none of them ours."""

import functools
from collections.abc import Mapping
from typing import Any

from vllm.config.kernel import MEGA_MOE_BACKENDS
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from fp4gemm.format.rounding import BLOCK
from fp4gemm.integrations.vllm import VARIABLE, logger
from fp4gemm.integrations.vllm.configs import CONFIGS
from fp4gemm.integrations.vllm.method import Method


@functools.cache
def watch_models() -> None:
    """vLLM calls no plugin once a model is built, and never asks a config that is not the model's."""
    create_model = BaseModelLoader.create_model

    @functools.wraps(create_model)
    def create_and_check(self: Any, vllm_config: Any, model_config: Any, *args: Any, **kwargs: Any) -> Any:
        model = create_model(self, vllm_config, model_config, *args, **kwargs)
        if _has_mxfp4(model_config) and not any(map(_is_ours, model.modules())):
            cause = _cause(vllm_config, model_config)
            logger.warning(
                "%s is set, but fp4gemm takes none of this model's MXFP4 layers: %s", VARIABLE, cause
            )
        return model

    BaseModelLoader.create_model = create_and_check


def _is_ours(layer: object) -> bool:
    """vLLM may wrap our method in one that rotates the input."""
    method = getattr(layer, "quant_method", None)
    return method is not None and (isinstance(method, Method) or _is_ours(method))


def _has_mxfp4(model_config: Any) -> bool:
    stored = model_config.model_arch_config.quantization_config or {}
    has_fp4_experts = getattr(model_config.hf_config, "expert_dtype", None) == "fp4"
    return _names_mxfp4(stored) or (has_fp4_experts and stored.get("moe_quant_algo") != "NVFP4")


def _names_mxfp4(entry: object) -> bool:
    """Anywhere in a `quantization_config`, as any format spells it."""
    if isinstance(entry, Mapping):
        is_quarks = (entry.get("dtype"), entry.get("group_size")) == ("fp4", BLOCK)
        is_auto_rounds = str(entry.get("data_type")).startswith("mx_fp") and entry.get("bits") == 4
        return is_quarks or is_auto_rounds or _names_mxfp4(list(entry.values()))
    return any(map(_names_mxfp4, entry)) if isinstance(entry, list) else "mxfp4" in str(entry).lower()


def _cause(vllm_config: Any, model_config: Any) -> str:
    if (method := model_config.quantization) not in CONFIGS:
        return f"vLLM loads it as {method!r}, and the plugin takes only {', '.join(CONFIGS)}"
    if (backend := vllm_config.kernel_config.moe_backend) in MEGA_MOE_BACKENDS:
        return f"with --moe-backend {backend}, the model builds experts of its own"
    if getattr(vllm_config.quant_config, "online_quantization_config", None):
        return "--quantization-config has vLLM quantise them again"
    return "its quantization_config gives MXFP4 to no linear layer or experts that vLLM builds on this rank"
