"""Loads and launches hip/quantize.hip: through hiprtc on AMD GPUs, and NVRTC on NVIDIA's."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from fp4gemm.backends.gfx950.kernels.hip_runtime import launcher_of
from fp4gemm.backends.gfx950.kernels.hip_source import read_hip_source
from fp4gemm.format.layouts import Packed, ceil_div, round_up
from fp4gemm.format.rounding import BLOCK, SCALE_CARRY, Rounding
from fp4gemm.target import Target

HIP_QUANTIZER_NAME = "fp4gemm_quantize"
_QUANTIZER_LANES = 256
_VALUES_PER_LANE = 8
_QUANTIZER_GRID_WIDTH = 1 << 23  # HIP counts a dimension's threads in 32 bits, so longer grids fold


def hip_quantizer_source(k: int, dtype: torch.dtype, rounding: Rounding, rotation: int | None = None) -> str:
    """The kernel's text, specialised for one K, dtype, rounding and rotation."""
    settings = {
        "BLOCKS_PER_ROW": k // BLOCK,
        "INPUT_IS_FP16": dtype == torch.float16,
        "SCALE_CARRY": SCALE_CARRY[rounding.scale],
        "TIES_AWAY": rounding.ties == "away",
        "ROTATES": rotation is not None,
        "GROUP_LANES": _QUANTIZER_LANES,
        "GRID_WIDTH": _QUANTIZER_GRID_WIDTH,
    }
    return "".join(f"#define {name} {value:d}u\n" for name, value in settings.items()) + read_hip_source()


@functools.cache
def _load_hip_quantizer(compiler: Callable[..., Any], source: str, arch: str, device: torch.device) -> Any:
    """A loaded kernel serves one device, and every M."""
    return launcher_of(compiler(source, HIP_QUANTIZER_NAME), device)


def build_hip_quantizer(
    k: int, dtype: torch.dtype, rounding: Rounding, target: Target, rotation: int | None = None
) -> Callable[[torch.Tensor], Packed]:
    """`quantize(x)` takes a dense, aligned [M, K] tensor, with M >= 1, on the current device.

    It returns plain codes [M, K/2], and aiter's shuffled scales, whose shape is [M, K/32] rounded up
    to multiples of [32, 8]. The scales' padding holds any bytes.
    """
    source = hip_quantizer_source(k, dtype, rounding, rotation)
    scale_columns = round_up(k // BLOCK, 8)

    def quantize(x: torch.Tensor) -> Packed:
        # torch launches through the driver, which needs a context that a new thread does not have yet.
        torch.cuda.set_device(x.get_device())
        launch = _load_hip_quantizer(torch.cuda._compile_kernel, source, target.arch, x.device)
        rows = x.shape[0]
        data = x.new_empty((rows, k // 2), dtype=torch.uint8)
        scales = data.new_empty((round_up(rows, 32), scale_columns))
        groups = ceil_div(rows * k, _QUANTIZER_LANES * _VALUES_PER_LANE)
        grid = (min(groups, _QUANTIZER_GRID_WIDTH), ceil_div(groups, _QUANTIZER_GRID_WIDTH), 1)
        launch(grid, (_QUANTIZER_LANES, 1, 1), [x, data, scales, rows])
        return data, scales

    return quantize
