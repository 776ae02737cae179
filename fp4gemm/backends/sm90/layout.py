"""The prepared layout for sm_90. It is private and may change: saved weights never hold it."""

import torch

from fp4gemm.format.layouts import Addressing, Packed, ceil_div, row_chunks
from fp4gemm.format.rounding import BLOCK, NAN_SCALE

STRIP_ROWS, STEP = 32, 128
PIECE_CODE_BYTES = STRIP_ROWS * STEP // 2
PIECE_BYTES = PIECE_CODE_BYTES + STRIP_ROWS * STEP // BLOCK
TOP_EXPONENT = 27  # e5m2's exponent field for 0.5 in a row's largest block, which puts 6 in its last binade
LOWEST_TOP = 14  # which keeps the factor that undoes the normalising a normal fp32 number

# A piece's rows and blocks as [strip, warp, lane / 4, row of the lane's pair, step, lane % 4, bytes].
_CODE_ORDER = (0, 4, 1, 3, 2, 5, 6)
_SCALE_ORDER = (0, 4, 1, 2, 5, 3, 6)
# (stored bit, plain bit) of each sign in a word of eight codes. Stored, they lie where FP8 bytes need them.
_SIGN_BITS = [(8 * (i % 4) + (7 if i < 4 else 3), 4 * i + 3) for i in range(8)]


class HopperLayout:
    """Pieces of 32 rows x 128 k in the order that MMA fragments are read, and two bytes for each row.

    Data is [..., strips, steps, 2176]: a piece's codes, 16 bytes (one whole block) for each lane, then its
    scales. A scale is stored modulo 256 relative to the row's top scale, as an e5m2 exponent.
    Scales is [..., strips * 32, 2]: the row's top scale, and 1 if the row is wide, which means that e5m2
    cannot hold it and the kernels take their exact path.
    """

    name = "hopper"

    def addressing(self, k: int) -> Addressing:
        strip = ceil_div(k, STEP) * PIECE_BYTES
        return Addressing(
            blocks=k // BLOCK,
            row_multiple=STRIP_ROWS,
            word_rows=(128, 2, 16, 8, 256, 2, strip // 4),
            word_blocks=(4, 4, PIECE_BYTES // 4),
            scale_rows=(1, 2, 8, 8, 64, 2, strip),
            scale_blocks=(2, 4, PIECE_BYTES),
            inline_scales=PIECE_CODE_BYTES,
            top_exponent=TOP_EXPONENT,
            sign_bits=tuple(stored for stored, _ in _SIGN_BITS),
        )

    def pack(self, data: torch.Tensor, scales: torch.Tensor) -> Packed:
        n, k = data.shape[-2], data.shape[-1] * 2
        strips, steps = ceil_div(n, STRIP_ROWS), ceil_div(k, STEP)
        padding = (0, 0, 0, strips * STRIP_ROWS - n)
        codes = torch.nn.functional.pad(data, padding).flatten(0, -2) if padding[3] else data.flatten(0, -2)
        scales = torch.nn.functional.pad(scales, padding).flatten(0, -2)
        pieces = data.new_empty(len(codes) // STRIP_ROWS, steps, PIECE_BYTES)
        row_info = data.new_empty(len(codes), 2)
        for rows in row_chunks(len(codes), k, 1 << 26):
            these = slice(rows.start // STRIP_ROWS, rows.stop // STRIP_ROWS)
            pieces[these], row_info[rows] = _pack_strips(codes[rows], scales[rows], steps)
        leading = data.shape[:-2]
        return pieces.view(*leading, strips, steps, PIECE_BYTES), row_info.view(*leading, -1, 2)

    def read_rows(self, stored: Packed, shape: torch.Size, matrix: int, rows: slice) -> Packed:
        strips = slice(rows.start // STRIP_ROWS, ceil_div(rows.stop, STRIP_ROWS))
        pieces = stored[0].view(-1, *stored[0].shape[-3:])[matrix, strips]
        top = stored[1].view(-1, *stored[1].shape[-2:])[matrix, rows, :1]
        words = _from_pieces(pieces[..., :PIECE_CODE_BYTES], _CODE_ORDER, 16).view(torch.int32)
        codes = _move_signs(words, [(plain, moved) for moved, plain in _SIGN_BITS]).view(torch.uint8)
        exponents = _from_pieces(pieces[..., PIECE_CODE_BYTES:], _SCALE_ORDER, 1)
        k = shape[-1]
        return codes[: len(top), : k // 2], exponents[: len(top), : k // BLOCK] + top - TOP_EXPONENT


HOPPER = HopperLayout()


def _pack_strips(codes: torch.Tensor, scales: torch.Tensor, steps: int) -> Packed:
    spare_blocks = steps * STEP // BLOCK - scales.shape[1]
    words = torch.nn.functional.pad(codes, (0, 16 * spare_blocks)).view(torch.int32)
    scales = torch.nn.functional.pad(scales, (0, spare_blocks))

    # A block of zeros decodes to zeros under any exponent, so its scale does not widen the row.
    in_use = (words & 0x77777777).view(len(words), -1, 4).any(-1)
    top = torch.where(in_use.any(1), (scales * in_use).amax(1), 127).clamp(min=LOWEST_TOP)
    bottom = torch.where(in_use, scales, top[:, None]).amin(1)
    wide = (top - bottom >= TOP_EXPONENT) | (scales == NAN_SCALE).any(1)

    code_bytes = _to_pieces(_move_signs(words, _SIGN_BITS).view(torch.uint8), _CODE_ORDER, steps)
    scale_bytes = _to_pieces(scales - top[:, None] + TOP_EXPONENT, _SCALE_ORDER, steps)
    return torch.cat([code_bytes, scale_bytes], -1), torch.stack([top, wide.to(torch.uint8)], -1)


def _move_signs(words: torch.Tensor, moves: list[tuple[int, int]]) -> torch.Tensor:
    moved = words & 0x77777777
    for destination, source in moves:
        moved |= (words >> source & 1) << destination
    return moved


def _to_pieces(rows: torch.Tensor, order: tuple[int, ...], steps: int) -> torch.Tensor:
    strips = len(rows) // STRIP_ROWS
    return rows.view(strips, 2, 8, 2, steps, 4, -1).permute(order).reshape(strips, steps, -1)


def _from_pieces(pieces: torch.Tensor, order: tuple[int, ...], block_bytes: int) -> torch.Tensor:
    strips, steps = pieces.shape[:2]
    sizes = (strips, 2, 8, 2, steps, 4, block_bytes)
    tiles = pieces.reshape([sizes[axis] for axis in order])
    return tiles.permute([order.index(axis) for axis in range(7)]).reshape(strips * STRIP_ROWS, -1)
