from typing import NamedTuple

import torch


class MXFP4Tensor(NamedTuple):
    """A weight as the board gives it, in aiter's shuffle. The kernels take its bytes as uint8."""

    data: torch.Tensor
    scales: torch.Tensor

    @classmethod
    def from_aiter(cls, data: torch.Tensor, scales: torch.Tensor) -> "MXFP4Tensor":
        return cls(data.view(torch.uint8), scales.view(torch.uint8))
