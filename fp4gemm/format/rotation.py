"""The Hadamard rotation of each block of 32, which spreads an outlier over its block before rounding.

The matrix is Sylvester's over the square root of 32. Being symmetric and orthogonal it is its own inverse,
and rotating both x and the weight leaves their product as it was. Every kernel must give these same bits.
"""

import torch

from fp4gemm.format.rounding import BLOCK

ROTATIONS = (None, BLOCK)
ROTATION_FACTOR = BLOCK**-0.5


def check_rotation(rotation: object) -> None:
    if rotation is not None and (type(rotation) is not int or rotation not in ROTATIONS):
        raise ValueError(f"rotation is {rotation!r}; it must be {BLOCK}, to rotate each block, or None")


def rotate_blocks(x: torch.Tensor, rotation: int | None) -> torch.Tensor:
    """In fp32: butterflies 1, 2, 4, 8 and 16 apart, in that order, then one product. Rounded to x's dtype."""
    if rotation is None:
        return x
    values = x.to(torch.promote_types(x.dtype, torch.float32))
    for distance in (1, 2, 4, 8, 16):
        low, high = values.reshape(-1, 2, distance).unbind(1)
        values = torch.stack([low + high, low - high], 1)
    return (values * ROTATION_FACTOR).to(x.dtype).view(x.shape)
