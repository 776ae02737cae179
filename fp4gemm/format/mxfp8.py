"""How `a8w4` rounds activations: e4m3 codes, and a power-of-two scale for each block of 32.

A block's largest value lands near 2^-3, not at the top of e4m3's range. Small values then have MXINT8's step,
2^-6 of that, and 11 binades are left above. So a GPU whose tensor cores take no block scales can fold them
into the codes, and still multiply exactly these values.
"""

import torch

from fp4gemm.format.rounding import BLOCK, NAN_SCALE, SCALE_CARRY

# The scale rule is always "even", and ties round to even.
MXFP8_SCALE_CARRY = SCALE_CARRY["even"]
# What is added to the exponent of a block's largest magnitude to give its scale byte.
MXFP8_SCALE_OFFSET = 3


def encode_mxfp8(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """[..., K] values -> [..., K] e4m3 bytes and [..., K/32] scale bytes."""
    blocks = x.float().contiguous().unflatten(-1, (x.shape[-1] // BLOCK, BLOCK))
    largest = (blocks.view(torch.int32) & 0x7FFFFFFF).amax(-1, keepdim=True)
    finite = largest < 0x7F800000
    scales = (((largest * finite + MXFP8_SCALE_CARRY) >> 23) + MXFP8_SCALE_OFFSET).clamp_(max=NAN_SCALE - 1)
    codes = (blocks / (scales << 23).view(torch.float32)).to(torch.float8_e4m3fn).view(torch.uint8) * finite
    return codes.flatten(-2), torch.where(finite, scales, NAN_SCALE).squeeze(-1).to(torch.uint8)


def decode_mxfp8(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """The fp32 values, all of which bf16 holds too."""
    values = codes.view(torch.float8_e4m3fn).float().view(*scales.shape, BLOCK)
    return values.mul_(scales.view(torch.float8_e8m0fnu).float().unsqueeze(-1)).flatten(-2)
