"""Makes calibration batches from a text file."""

from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fp4gemm.format.layouts import ceil_div

WINDOW = 512
# More than any usual tokenizer needs to fill a window, so that a huge file is never tokenised whole.
_CHARACTERS_IN_A_WINDOW = 8 * WINDOW


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text (see byte {error.start}); save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text, as it has NUL bytes; save it as UTF-8")
    return text


def windows_of(text: str, tokenizer: Any, tokens: int, longest: int = WINDOW) -> list[Tensor]:
    """Up to that many tokens, in [1, T] windows from evenly spaced places."""
    length = min(WINDOW, longest, tokens)
    # No more windows than the text can fill, at about four characters to a token.
    count = min(ceil_div(tokens, length), ceil_div(len(text), 4 * length))
    cuts = [len(text) * index // count for index in range(count)] + [len(text)]
    pieces = [text[start : min(stop, start + _CHARACTERS_IN_A_WINDOW)] for start, stop in pairwise(cuts)]
    encoded = (tokenizer(piece, truncation=True, max_length=length)["input_ids"] for piece in pieces)
    return [torch.tensor([ids]) for ids in encoded if ids]
