"""The hardware's conversion to FP8 (OCP e4m3). It uses only the exponent field of its scale."""

import numpy as np
import torch

from fp4gemm.sim.decode import Instruction
from fp4gemm.sim.errors import UnsupportedInstruction
from fp4gemm.sim.isa import numerics
from fp4gemm.sim.isa.fp4 import SCALE_VALUES
from fp4gemm.sim.isa.operands import F32, U32, reader, writer
from fp4gemm.sim.isa.registry import Step, models
from fp4gemm.sim.waves import Waves

FP8_VALUES = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()
# The midpoints between codes. Past the last, 464, lies NaN's code.
_MIDPOINTS = np.append((FP8_VALUES[:126] + FP8_VALUES[1:127]) / 2, 464)


def _encode(values: np.ndarray) -> np.ndarray:
    below, above = (np.searchsorted(_MIDPOINTS, np.abs(values), side) for side in ("left", "right"))
    return np.where(below % 2, above, below).astype(U32) | np.signbit(values).astype(U32) << 7


@models("v_cvt_scalef32_pk_fp8_f32")
def to_fp8(instruction: Instruction) -> Step:
    """Two values divided by the scale, to nearest even, into one half of the destination."""
    destination, *operands = instruction.operands
    *unused, high_half = instruction.take("op_sel", [0] * 4)
    if any(unused):
        raise UnsupportedInstruction("op_sel on a source")
    write = writer(destination, U32, f"WORD_{high_half}", keep_rest=True)
    low, high, read_scale = (reader(each, F32) for each in operands)

    def step(waves: Waves) -> None:
        scale = SCALE_VALUES.take(numerics.exponent_field(read_scale(waves)))
        write(waves, _encode(low(waves) / scale) | _encode(high(waves) / scale) << 8)

    return step
