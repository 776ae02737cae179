"""Writes a transformers model with MXFP4 layers as a checkpoint that other libraries read too."""

import os
import shutil
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from fp4gemm.format.tensor import describe
from fp4gemm.integrations.transformers.checkpoints.destinations import check_destination
from fp4gemm.integrations.transformers.checkpoints.folders import CONFIG, TOKENIZER_FILES, replacing
from fp4gemm.integrations.transformers.quantizer import give_quantizer, has_mxfp4_layers


def save(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    format: str | None = None,
    tokenizer: Any = None,
    max_shard_size: int | str = "5GB",
) -> None:
    """Writes the model as safetensors. If that fails, a checkpoint already in the folder stays whole.

    Args:
        model: a transformers model with MXFP4 layers.
        folder: where it goes. Other files there are kept, and a model that is not MXFP4 is never replaced.
        format: "quark", "compressed-tensors" or "gpt-oss". The default is the first, or GPT-OSS's own
            format where that can hold the model.
        tokenizer: a tokenizer or processor to save with it, in place of any that is there.
        max_shard_size: the most that one file holds, in bytes or as in "5GB".
    """
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"model is {describe(model)}; it must be from transformers. For any other, save its state_dict()"
        )
    if not has_mxfp4_layers(model) and not hasattr(model, "hf_quantizer"):
        raise ValueError(
            "the model has no MXFP4 layer; call fp4gemm.nn.convert first, or use save_pretrained"
        )
    if getattr(model, "_hf_peft_config_loaded", False):
        raise ValueError("the model has an adapter; save that with model.save_pretrained(folder)")
    give_quantizer(model)
    folder = Path(folder).expanduser()
    check_destination(folder, model)
    with replacing(folder, () if tokenizer is None else TOKENIZER_FILES) as staging:
        model.save_pretrained(staging, max_shard_size=max_shard_size, format=format)
        # safetensors makes files that only their owner can read.
        for path in staging.glob("*.safetensors"):
            shutil.copymode(staging / CONFIG, path)
        if tokenizer is not None:
            tokenizer.save_pretrained(staging)
