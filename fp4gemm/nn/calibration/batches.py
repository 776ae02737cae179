"""Checks what `convert` is given as `calibration`, before the model is changed."""

import statistics
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp4gemm.format.tensor import describe
from fp4gemm.nn.float_layers import weights_of

_FORMS = "[B, T] token ids, dicts of the model's inputs, or float inputs"


class Batch(NamedTuple):
    args: tuple[Tensor, ...]
    kwargs: dict[str, Any]
    real: Tensor | None  # for each position, whether it is a token and not padding


def read_batches(calibration: Any, model: nn.Module, layers: list[str]) -> list[Batch]:
    if isinstance(calibration, Mapping):
        calibration = [calibration]
    elif isinstance(calibration, Tensor):
        calibration = [calibration] if calibration.dim() < 2 else calibration.split(8)
    if isinstance(calibration, str | bytes) or not isinstance(calibration, Iterable):
        raise TypeError(
            f"calibration is of type {type(calibration).__name__}; it must be batches of {_FORMS}"
        )
    if any(weights_of(model.get_submodule(name))[0].is_meta for name in layers):
        raise ValueError("calibration needs the model's weights, and they are on the meta device")
    batches = [_read_batch(f"calibration[{index}]", each, model) for index, each in enumerate(calibration)]

    # With fewer tokens than inputs, most directions in a layer's input are never seen.
    widths = [weights_of(model.get_submodule(name))[0].shape[-1] for name in layers]
    tokens, needed = sum(map(_count_tokens, batches)), statistics.mode(widths or [1])
    if tokens < needed:
        raise ValueError(
            f"too little calibration text: it has {tokens:,} tokens, and this model needs at least "
            f"{needed:,}. Tens of thousands are usual"
        )
    return [batch for batch in batches if _count_tokens(batch)]


def _read_batch(where: str, given: object, model: Any) -> Batch:
    from_transformers = hasattr(model, "get_input_embeddings")
    if isinstance(given, Tensor):
        given = given[None] if given.dim() == 1 else given
        if not from_transformers:
            return Batch((_for_model(given, model),), {}, None)
        given = {model.main_input_name if given.is_floating_point() else "input_ids": given}
    if not isinstance(given, Mapping) or not any(isinstance(each, Tensor) for each in given.values()):
        kind = "text, which must be tokenised first" if isinstance(given, str) else describe(given)
        raise TypeError(f"{where} is {kind}; batches are {_FORMS}, as tensors")
    inputs = {key: _for_model(value, model) for key, value in given.items()}
    if from_transformers:
        if (ids := inputs.get("input_ids")) is not None:
            _check_ids(where, ids, model)
            if model.config.is_encoder_decoder and "labels" not in inputs:
                inputs.setdefault("decoder_input_ids", ids)
        # A cache would keep every block's keys and values.
        if hasattr(model.config.get_text_config(), "use_cache"):
            inputs["use_cache"] = False
    mask = inputs.get("attention_mask")
    padded = isinstance(mask, Tensor) and mask.dim() == 2 and not mask.all()
    return Batch((), inputs, mask.flatten() != 0 if padded else None)  # type: ignore[union-attr]


def _for_model(value: Any, model: nn.Module) -> Any:
    return value.to(next(model.parameters()).device) if isinstance(value, Tensor) else value


def _check_ids(where: str, ids: Any, model: Any) -> None:
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int32, torch.int64) or ids.dim() < 2:
        raise TypeError(f"{where}'s token ids are {describe(ids)}; they must be integers of shape [B, T]")
    vocabulary = getattr(model.get_input_embeddings(), "num_embeddings", torch.inf)
    if len(outside := ids[(ids < 0) | (ids >= vocabulary)]):
        raise ValueError(f"{where} has the token id {outside[0]}, and the model has {vocabulary:,} tokens")


def _count_tokens(batch: Batch) -> int:
    if batch.real is not None:
        return int(batch.real.sum())
    tensors = [each for each in (*batch.args, *batch.kwargs.values()) if isinstance(each, Tensor)]
    main = batch.kwargs.get("input_ids", tensors[0])
    return main.shape[:-1].numel() if main.is_floating_point() else main.numel()
