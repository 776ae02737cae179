"""Calibration text that a model writes itself (Williams et al., arXiv 2410.17170)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp4gemm.format.layouts import ceil_div
from fp4gemm.nn.calibration.blocks import in_eval_mode
from fp4gemm.nn.calibration.options import SelfCalibration
from fp4gemm.nn.calibration.wide_products import Float32OnCpu

LENGTH, AT_ONCE = 256, 32
# Vocabularies begin with special tokens and bytes, and go on in order of frequency.
_FIRST_TOKENS = range(100, 5000)


def own_batches(model: Any, request: SelfCalibration) -> list[Tensor]:
    """`sample_text` for a model that a user gave, with errors that say what to give in its place."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT's wrapper
    reason = why_it_cannot_write(model)
    if any(each.is_meta for each in model.parameters()):
        raise ValueError("calibration needs the model's weights, and they are on the meta device")
    if reason is None:
        try:
            return sample_text(model, request)
        except torch.OutOfMemoryError:
            reason = "it is too large to sample from"
    raise ValueError(f"the model cannot calibrate itself, as {reason}; pass batches of a text as calibration")


def why_it_cannot_write(model: Any) -> str | None:
    if not (hasattr(model, "can_generate") and model.can_generate()):
        return f"a {type(model).__name__} cannot generate text"
    if model.config.is_encoder_decoder or model.main_input_name != "input_ids":
        return f"a {type(model).__name__} writes only in answer to an input"
    return None


def longest_input(model: Any, wanted: int) -> int:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return min(wanted, positions) if isinstance(positions, int) and positions > 0 else wanted


@torch.no_grad()
def sample_text(
    model: Any, request: SelfCalibration, progress: Callable[[int], object] = lambda tokens: None
) -> list[Tensor]:
    """Batches of token ids, on the CPU. `progress` is told how many tokens there are so far."""
    length = max(3, longest_input(model, min(LENGTH, request.tokens)))
    count, rows = ceil_div(request.tokens, length), []
    logits_device = getattr(model.get_output_embeddings(), "weight", model).device
    generator = torch.Generator(logits_device).manual_seed(request.seed)
    with in_eval_mode(model), Float32OnCpu():
        for start in range(0, count, AT_ONCE):
            prompts = _prompts(model, min(AT_ONCE, count - start), generator)
            rows.append(_continued(model, prompts, length, generator).cpu())
            progress(sum(each.numel() for each in rows))
    return list(torch.cat(rows).split(2))


def _prompts(model: Any, count: int, generator: torch.Generator) -> Tensor:
    """A common token at random, after the token that begins a text if the model has one."""
    vocabulary, config = model.get_input_embeddings().weight.shape[0], model.config.get_text_config()
    low, high = min(_FIRST_TOKENS.start, vocabulary // 8), min(_FIRST_TOKENS.stop, vocabulary)
    ids = torch.randint(low, high, (count, 1), generator=generator, device=generator.device)
    begin = getattr(config, "bos_token_id", None)
    if isinstance(begin, int) and 0 <= begin < vocabulary:
        ids = torch.cat([torch.full_like(ids, begin), ids], 1)
    return ids.to(model.device)


def _continued(model: Any, prompts: Tensor, length: int, generator: torch.Generator) -> Tensor:
    """`generate` knows each model's cache. The draw is ours, so that torch's own generator is untouched."""
    settings = model.generation_config
    stops = settings.eos_token_id if isinstance(settings.eos_token_id, list) else [settings.eos_token_id]
    # A placeholder for an image or a sound is an error in a text that comes with none.
    stops = [*stops, *(value for key, value in vars(model.config).items() if _names_a_medium(key))]

    def draw(ids: Tensor, scores: Tensor) -> Tensor:
        scores = scores.to(generator.device, copy=True)
        scores[
            :, [each for each in stops if isinstance(each, int) and 0 <= each < scores.shape[1]]
        ] = -torch.inf
        totals = scores.softmax(-1).double().cumsum(-1)
        if not totals[:, -1].isfinite().all():
            raise ValueError("the model's logits are not finite, so it cannot write its calibration text")
        places = torch.rand(len(totals), 1, generator=generator, device=totals.device, dtype=totals.dtype)
        drawn = torch.searchsorted(totals, places * totals[:, -1:], right=True)
        return torch.zeros_like(scores).scatter_(1, drawn, 1.0).to(ids.device)

    # Fresh settings, as the model's own may hold penalties, beams or a length.
    model.generation_config = type(settings)()
    try:
        return model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=length - prompts.shape[1],
            do_sample=False,
            use_cache=True,
            logits_processor=[draw],
        )
    finally:
        model.generation_config = settings


def _names_a_medium(key: str) -> bool:
    return key.startswith(("image_", "video_", "audio_")) and key.endswith(("token_id", "token_index"))
