"""Orders in which a weight's bytes can lie in memory. Each converts to and from plain rows, losslessly."""

import math
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch

from fp4gemm.format.rounding import BLOCK

Packed = tuple[torch.Tensor, torch.Tensor]
CHUNK_VALUES = 1 << 22


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def row_chunks(rows: int, k: int, values: int = CHUNK_VALUES) -> Iterator[slice]:
    """Runs of rows, cut on multiples of 32, that bound the size of temporaries."""
    step = max(32, values // k // 32 * 32)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


class Addressing(NamedTuple):
    """Where a layout keeps each block, for kernels that read any layout.

    An offset is a row's part plus a block's. Each part is given as (stride, size, stride, ..., stride): the
    index is written in digits of those sizes, lowest first, and each digit is multiplied by its stride.
    """

    blocks: int  # in a row
    row_multiple: int  # to which each matrix of a bank is padded
    # In 32-bit words. A block's four follow each other.
    word_rows: tuple[int, ...]
    word_blocks: tuple[int, ...]
    # In bytes.
    scale_rows: tuple[int, ...]
    scale_blocks: tuple[int, ...]
    # If not 0, scales start at this byte of the data. Each is then `top_exponent` for its row's top scale,
    # which is the first of two bytes for that row in the scales.
    inline_scales: int = 0
    top_exponent: int = 0
    # Where each code of a word has its sign, if that is not its own top bit.
    sign_bits: tuple[int, ...] | None = None


class Layout(Protocol):
    name: str

    def addressing(self, k: int) -> Addressing: ...

    def pack(self, data: torch.Tensor, scales: torch.Tensor) -> Packed:
        """Plain [..., N, K/2] codes and [..., N, K/32] scales -> the two stored tensors."""

    def read_rows(self, stored: Packed, shape: torch.Size, matrix: int, rows: slice) -> Packed:
        """Plain codes and scales of some rows of one matrix. `rows` starts on a multiple of 32."""


class PlainLayout:
    """Row-major, with the even element of each pair in the low nibble. Checkpoints hold this."""

    name = "plain"

    def addressing(self, k: int) -> Addressing:
        return Addressing(k // BLOCK, 1, (k // 8,), (4,), (k // BLOCK,), (1,))

    def pack(self, data: torch.Tensor, scales: torch.Tensor) -> Packed:
        return data, scales

    def read_rows(self, stored: Packed, shape: torch.Size, matrix: int, rows: slice) -> Packed:
        data, scales = (part.view(-1, *part.shape[-2:])[matrix, rows] for part in stored)
        return data, scales


class AiterLayout:
    """aiter's `shuffle_weight(layout=(16, 16))` and `e8m0_shuffle`.

    With R = N rounded up to 16, data is [..., R, K/2], and in each matrix byte (n, b) lies at
    `(n // 16) * 8 * K + (b // 16) * 256 + (n % 16) * 16 + b % 16`.

    Scales are [rows, C] for all matrices together. C is K/32 rounded up to 8, and rows is at least
    matrices * R rounded up to 32. With `r = matrix * R + n`, scale (r, c) lies at
    `(r // 32) * 32 * C + (c // 8) * 256 + (c % 4) * 64 + (r % 16) * 4 + (c % 8 // 4) * 2 + r % 32 // 16`.
    Their padding may hold any bytes.
    """

    name = "aiter"

    def addressing(self, k: int) -> Addressing:
        strip = 32 * round_up(k // BLOCK, 8)
        return Addressing(k // BLOCK, 16, (4, 16, 2 * k), (64,), (4, 16, 1, 2, strip), (64, 4, 2, 2, 256))

    def pack(self, data: torch.Tensor, scales: torch.Tensor) -> Packed:
        blocks = scales.shape[-1]
        if spare_rows := -data.shape[-2] % 16:
            data, scales = (torch.nn.functional.pad(part, (0, 0, 0, spare_rows)) for part in (data, scales))
        shuffled = data.reshape(-1, 16, blocks, 16).transpose(1, 2).reshape(data.shape)
        return shuffled, shuffle_scales(scales.reshape(-1, blocks))

    def read_rows(self, stored: Packed, shape: torch.Size, matrix: int, rows: slice) -> Packed:
        count, blocks = rows.stop - rows.start, shape[-1] // BLOCK
        first = matrix * round_up(shape[-2], 16) + rows.start
        tiles = stored[0].view(-1, blocks, 16, 16)[first // 16 : ceil_div(first + count, 16)]
        scales = unshuffle_scales(stored[1][first // 32 * 32 : round_up(first + count, 32)])
        return tiles.transpose(1, 2).reshape(-1, blocks * 16)[:count], scales[first % 32 :][:count, :blocks]


PLAIN, AITER = PlainLayout(), AiterLayout()
# Saved files may hold these two. Each back end adds the one that its architecture prepares.
LAYOUTS: dict[str, Layout] = {layout.name: layout for layout in (PLAIN, AITER)}
PREPARED_LAYOUTS: dict[str, str] = {}


def register_layout(arch: str, layout: Layout) -> None:
    LAYOUTS[layout.name], PREPARED_LAYOUTS[arch] = layout, layout.name


def shuffle_scales(scales: torch.Tensor) -> torch.Tensor:
    """Plain 2-D scales -> aiter's order, padded with zeros to multiples of 256 rows and 8 columns."""
    padded = torch.nn.functional.pad(scales, (0, -scales.shape[1] % 8, 0, -scales.shape[0] % 256))
    tiles = padded.view(-1, 2, 16, padded.shape[1] // 8, 2, 4)
    return tiles.permute(0, 3, 5, 2, 4, 1).reshape(padded.shape)


def unshuffle_scales(scales: torch.Tensor) -> torch.Tensor:
    """The inverse of `shuffle_scales`, padding included."""
    tiles = scales.view(-1, scales.shape[1] // 8, 4, 16, 2, 2)
    return tiles.permute(0, 5, 3, 1, 4, 2).reshape(scales.shape)


def matrix_count(shape: torch.Size) -> int:
    return math.prod(shape[:-2])
