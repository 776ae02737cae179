"""Builds a transformers model from a checkpoint, with errors where `from_pretrained` would only warn."""

import os
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from fp4gemm.format.rounding import DEFAULT_ROUNDING
from fp4gemm.integrations.transformers.checkpoints.configs import model_class, read_config
from fp4gemm.integrations.transformers.checkpoints.folders import CONFIG, locate, read_json, read_tensors
from fp4gemm.integrations.transformers.checkpoints.schemes import ROUNDING_KEY, read_scheme
from fp4gemm.integrations.transformers.opening import METHOD, CheckpointConfig
from fp4gemm.nn.packed import PackedModule
from fp4gemm.ops.checks import check_options
from fp4gemm.problem import ACTIVATION_DTYPES

_MOST_SHARED_LAYERS = 1000  # ALBERT's all have the same tensors
Source = str | os.PathLike[str]


def load_config(source: Source, *, precision: str | None = None, revision: str | None = None) -> Any:
    """An MXFP4 checkpoint's config, with which `from_pretrained(source, config=...)` runs it on our kernels.

    The arguments are `load`'s.
    """
    if precision is not None:
        check_options(precision, DEFAULT_ROUNDING, None)
    folder = locate(source, revision, weights=False)
    config, quantization = read_config(folder)
    if not quantization:
        raise ValueError(
            f"{folder / CONFIG} has no quantization_config. Quantise a model with fp4gemm.nn.convert, "
            "and write it with fp4gemm.nn.save"
        )
    scheme: list[Any] = [quantization, precision, getattr(config, ROUNDING_KEY, None)]
    try:
        read_scheme(*scheme)
    except (ValueError, TypeError, AttributeError, re.error) as error:
        raise ValueError(f"cannot use the quantization_config of {folder / CONFIG}: {error}") from None
    config.name_or_path, config.quantization_config = os.fspath(source), CheckpointConfig(METHOD, scheme)
    return config


def load(
    source: Source,
    *,
    device: torch.device | str | int = "cpu",
    device_map: str | dict[str, Any] | None = None,
    max_memory: dict[int | str, int | str] | None = None,
    dtype: torch.dtype | None = None,
    precision: str | None = None,
    batch_invariant: bool = False,
    revision: str | None = None,
    attn_implementation: str | None = None,
) -> Any:
    """A transformers model, in eval mode, from a GPT-OSS, Quark, compressed-tensors or DeepSeek checkpoint.

    The stored MXFP4 bytes are used as they are. No pickle is read and no code from the checkpoint is run.

    Args:
        source: a folder, or the name of a repository on the Hugging Face hub.
        device: where the model goes.
        device_map: as in `from_pretrained`, in place of `device`. "auto" spreads the model over the GPUs.
        max_memory: as in `from_pretrained`, the most that `device_map` may use of each device.
        dtype: of the activations and the weights that are not MXFP4. By default, the checkpoint's.
        precision: "a4w4", "a8w4" or "a16w4" for every layer, whatever the checkpoint does to its activations.
        batch_invariant: as in `fp4gemm.linear`, for every MXFP4 layer.
        revision: the hub's branch, tag or commit.
        attn_implementation: as in `from_pretrained`.
    """
    if dtype not in (None, torch.float32, *ACTIVATION_DTYPES):
        raise TypeError(f"dtype is {dtype!r}; it must be torch.bfloat16, float16, float32 or None")
    device = torch.device(device)
    if device_map is not None and device.type != "cpu":
        raise ValueError("both device and device_map say where the model goes; pass one")
    config = load_config(source, precision=precision, revision=revision)
    folder = locate(source, revision, weights=True)
    config.quantization_config.update(folder=str(folder), device="" if device_map else str(device))
    model = _from_folder(
        source,
        folder,
        config,
        read_tensors(folder),
        dtype=dtype or config.dtype or torch.bfloat16,
        device_map=device_map,
        max_memory=max_memory,
        attn_implementation=attn_implementation,
    )
    for layer in model.modules():
        if isinstance(layer, PackedModule):
            layer.batch_invariant = batch_invariant
    return model.eval() if device_map else model.to(device).eval()


def _from_folder(
    source: Source, folder: Path, config: Any, tensors: dict[str, Tensor], **options: Any
) -> Any:
    try:
        # Building a layer takes time even on the meta device.
        depth = getattr(config.get_text_config(), "num_hidden_layers", 0)
        if isinstance(depth, int) and depth > max(len(tensors), _MOST_SHARED_LAYERS):
            raise ValueError(
                f"its {CONFIG} has {depth:,} layers, and its files only {len(tensors):,} tensors"
            )
        model, found = model_class(config).from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
        )
        _check_whole(model, found)
    except ValueError as error:
        raise ValueError(f"cannot load {source}: {error}") from None
    except (RuntimeError, TypeError, OverflowError) as error:
        if not re.search("DefaultCPUAllocator|[Oo]verflow|too large to convert", str(error)):
            raise
        raise ValueError(
            f"cannot load {source}: its {CONFIG} asks for a tensor that memory cannot hold"
        ) from error
    model.name_or_path = model.config.name_or_path = os.fspath(source)
    if model.can_generate() and (path := folder / "generation_config.json").is_file():
        model.generation_config = transformers.GenerationConfig.from_dict(read_json(path))
    return model


def _check_whole(model: Any, found: dict[str, Any]) -> None:
    if missing := sorted(found["missing_keys"]):
        others = f", and {len(missing) - 1} more" if missing[1:] else ""
        raise ValueError(f"the tensor {missing[0]} is missing{others}")
    for key, stored, needed in sorted(found["mismatched_keys"]):
        raise ValueError(f"{key} has shape {list(stored)}; this model needs {list(needed)}")
    inside_layers = tuple(
        f"{name}." for name, each in model.named_modules() if isinstance(each, PackedModule)
    )
    for key in sorted(found["unexpected_keys"]):
        if key.startswith(inside_layers) or "weight_scale" in key:
            raise ValueError(f"it has a tensor {key}, for which this model in MXFP4 has no place")
