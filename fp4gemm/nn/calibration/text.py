"""Makes calibration batches from a text file."""

from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fp4gemm.format.layouts import ceil_div

WINDOW = 512
# More than any usual tokenizer needs to fill a window, so that a huge file is never tokenised whole.
_CHARACTERS_IN_A_WINDOW = 8 * WINDOW
# Pieces kept for each window while the file's length is still unknown. The more, the more even their spacing.
_SPARE_PIECES = 32


def read_excerpts(path: Path, tokens: int) -> str:
    """A short text whole, or enough evenly spaced pieces of a long one for that many tokens, in one pass."""
    count, stride, pieces = ceil_div(tokens, WINDOW), 1, []
    try:
        with path.open(encoding="utf-8-sig") as file:
            for index, piece in enumerate(iter(partial(file.read, _CHARACTERS_IN_A_WINDOW), "")):
                if "\0" in piece:
                    raise ValueError(f"{path} is not UTF-8 text, as it has NUL bytes; save it as UTF-8")
                if index % stride == 0:
                    pieces.append(piece)
                if len(pieces) > 2 * _SPARE_PIECES * count:
                    pieces, stride = pieces[::2], 2 * stride
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    return "".join(pieces if stride == 1 else (pieces[len(pieces) * each // count] for each in range(count)))


def windows_of(text: str, tokenizer: Any, tokens: int, longest: int = WINDOW) -> list[Tensor]:
    """Up to that many tokens, in [1, T] windows from evenly spaced places."""
    length = min(WINDOW, longest, tokens)
    # No more windows than the text can fill, at about four characters to a token.
    count = min(ceil_div(tokens, length), ceil_div(len(text), 4 * length))
    cuts = [len(text) * index // count for index in range(count)] + [len(text)]
    pieces = [text[start : min(stop, start + _CHARACTERS_IN_A_WINDOW)] for start, stop in pairwise(cuts)]
    encoded = (tokenizer(piece, truncation=True, max_length=length)["input_ids"] for piece in pieces)
    return [torch.tensor([ids]) for ids in encoded if ids]
