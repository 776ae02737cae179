"""An input that most models of each kind accept."""

from typing import Any

import torch
from torch import Tensor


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
