"""The public `linear` and `moe`."""

from fp4gemm.ops.linear import eager_linear as linear
from fp4gemm.ops.moe import eager_moe as moe

__all__ = ["linear", "moe"]
