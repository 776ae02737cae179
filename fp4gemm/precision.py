"""What each public `precision` string means. A route computes only those that it lists."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from fp4gemm.format.mxfp8 import decode_mxfp8, encode_mxfp8
from fp4gemm.format.rounding import Rounding, decode_blocks, encode_blocks


@dataclass(frozen=True)
class Precision:
    """Weights are always MXFP4, so a precision is a way of rounding the activations."""

    name: str
    activation_bits: int
    # The fp32 values that the GEMM multiplies in place of x. This is the definition.
    round_activations: Callable[[torch.Tensor, Rounding], torch.Tensor]

    @property
    def quantizes(self) -> bool:
        return self.activation_bits < 16


A4W4 = Precision("a4w4", 4, lambda x, rounding: decode_blocks(*encode_blocks(x, rounding), torch.float32))
A8W4 = Precision("a8w4", 8, lambda x, rounding: decode_mxfp8(*encode_mxfp8(x)))
A16W4 = Precision("a16w4", 16, lambda x, rounding: x.float())
PRECISIONS = {precision.name: precision for precision in (A4W4, A8W4, A16W4)}
