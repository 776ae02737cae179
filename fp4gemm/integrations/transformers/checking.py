"""Opens and runs a checkpoint that was just written, before it replaces anything."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fp4gemm.integrations.transformers.loading import load


def check_saved(folder: Path, model: Any, original: Callable[[], Any]) -> str:
    """Raises unless the folder gives this model back, and runs wherever the float `original()` does."""
    try:
        loaded = load(folder)
    except Exception as error:
        raise ValueError(f"the result does not load, so nothing was written: {error}") from error
    for name, module in model.named_modules():
        ours, theirs = dict[str, Tensor](), dict[str, Tensor]()
        module._save_to_state_dict(ours, "", False)
        loaded.get_submodule(name)._save_to_state_dict(theirs, "", False)
        for key, tensor in ours.items():
            if key not in theirs or not _same(tensor, theirs[key]):
                raise ValueError(f"{name}.{key} does not load as it was saved, so nothing was written")
    if (failure := _why_it_fails(loaded)) is None:
        return "the result loads and runs"
    if _why_it_fails(original()) is None:
        raise ValueError(f"the result does not run, so nothing was written: {failure}")
    return f"the result loads. It was not run, as the float model fails on our sample input too: {failure}"


def _same(ours: Tensor, theirs: Tensor) -> bool:
    return ours.shape == theirs.shape and torch.equal(ours.to(theirs).nan_to_num(), theirs.nan_to_num())


def sample_inputs(model: Any) -> dict[str, Tensor]:
    config, ids = model.config, torch.arange(5, 13)[None]
    if model.main_input_name == "pixel_values":
        vision = getattr(config, "vision_config", config)
        size = vision.image_size if isinstance(vision.image_size, list | tuple) else 2 * [vision.image_size]
        inputs = {"pixel_values": torch.ones(1, getattr(vision, "num_channels", 3), *size, dtype=model.dtype)}
        inputs |= {"input_ids": ids} if vision is not config else {}
    elif model.main_input_name == "input_features":
        shape = 1, config.num_mel_bins, 2 * config.max_source_positions
        inputs = {"input_features": torch.ones(shape, dtype=model.dtype)}
    elif model.main_input_name == "input_values":
        inputs = {"input_values": torch.linspace(-1, 1, 16000, dtype=model.dtype)[None]}
    else:
        inputs = {"input_ids": ids}
    return inputs | ({"decoder_input_ids": ids} if config.is_encoder_decoder else {})


@torch.no_grad()
def _why_it_fails(model: Any) -> str | None:
    try:
        output = model(**sample_inputs(model))[0]
        return "its output has NaN" if output.isnan().any() else None
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())}"
