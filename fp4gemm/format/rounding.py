"""How values become MXFP4 bytes and back. Every kernel's quantiser must give these same bytes."""

from dataclasses import dataclass

import torch

BLOCK = 32
NAN_SCALE = 255
TIE_RULES = ("even", "away")
# Added to the fp32 bits of a block's maximum, each carries into the exponent from the mantissa at which
# its rule steps up: 1.75 and above, never, and above 1.5.
SCALE_CARRY = {"even": 0x200000, "floor": 0, "rceil": 0x3FFFFF}


@dataclass(frozen=True, kw_only=True)
class Rounding:
    """How a block's scale is chosen ("even", "floor" or "rceil") and how ties round ("even" or "away")."""

    scale: str = "even"
    ties: str = "even"

    def __post_init__(self) -> None:
        if self.scale not in tuple(SCALE_CARRY):
            raise ValueError(f"Rounding's scale is {self.scale!r}; it must be 'even', 'floor' or 'rceil'")
        if self.ties not in TIE_RULES:
            raise ValueError(f"Rounding's ties is {self.ties!r}; it must be 'even' or 'away'")


DEFAULT_ROUNDING = Rounding()


def encode_blocks(x: torch.Tensor, rounding: Rounding) -> tuple[torch.Tensor, torch.Tensor]:
    """[..., K] values -> [..., K/2] packed codes and [..., K/32] scale bytes."""
    bits = x.float().contiguous().view(torch.int32).unflatten(-1, (x.shape[-1] // BLOCK, BLOCK))
    magnitudes = bits & 0x7FFFFFFF
    largest = magnitudes.amax(-1, keepdim=True)
    finite = largest < 0x7F800000
    scales = (((largest * finite + SCALE_CARRY[rounding.scale]) >> 23) - 2).clamp_(min=0)
    scaled = magnitudes.view(torch.float32) * ((254 - scales) << 23).view(torch.float32)

    codes = (bits < 0).to(torch.uint8) << 3
    for below, midpoint in enumerate((0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)):
        tie_goes_up = rounding.ties == "away" or below % 2 == 1
        codes += scaled >= midpoint if tie_goes_up else scaled > midpoint
    codes = (codes * finite).flatten(-2)
    scales = torch.where(finite, scales, NAN_SCALE).squeeze(-1)
    return codes[..., 0::2] | codes[..., 1::2] << 4, scales.to(torch.uint8)


def decode_blocks(data: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The inverse of `encode_blocks`, exact wherever `dtype` can hold the value."""
    exact = torch.float64 if dtype == torch.float64 else torch.float32
    # An e2m1 code in fp16's sign bit and bits 9 to 11 is its value times 2^-14, subnormal 0.5 included.
    codes = torch.stack([data & 15, data >> 4], -1).to(torch.int16)
    values = ((codes & 7) << 9 | (codes >> 3) << 15).view(torch.float16).to(exact).mul_(2.0**14)
    factors = scales.view(torch.float8_e8m0fnu).float().to(exact).unsqueeze(-1)
    return values.view(*scales.shape, BLOCK).mul_(factors).flatten(-2).to(dtype)
