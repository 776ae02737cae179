"""Describes a matrix to the TMA unit, which then copies boxes of it into shared memory."""

import ctypes
from collections.abc import Callable

import torch
from cuda.bindings import driver

from fp4gemm.backends.sm90.compiler import checked
from fp4gemm.backends.sm90.runtime import bind_context
from fp4gemm.format.layouts import ceil_div

PANEL_VALUES = 64  # 128 bytes, the width of wgmma's swizzle
_MOST_BOX_ROWS = 256
_Words = ctypes.c_uint64 * 16


def panel_map(rows: int, columns: int, tile_rows: int) -> Callable[[int], list[int]]:
    """From the address of a bf16 matrix to the words of a map whose boxes are swizzled panels."""
    device = torch.cuda.current_device()
    box_rows = tile_rows // ceil_div(tile_rows, _MOST_BOX_ROWS)
    shape = (
        [driver.cuuint64_t(columns), driver.cuuint64_t(rows)],
        [driver.cuuint64_t(2 * columns)],
        [driver.cuuint32_t(PANEL_VALUES), driver.cuuint32_t(box_rows)],
        [driver.cuuint32_t(1), driver.cuuint32_t(1)],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    dtype = driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16

    def words_at(address: int) -> list[int]:
        bind_context(device)
        tensor_map = checked(driver.cuTensorMapEncodeTiled(dtype, 2, address, *shape))
        return _Words.from_address(tensor_map.getPtr())[:]

    return words_at
