"""What the gfx950 kernels assume of the chip. Each check raises WrongResultError where the chip differs."""

import functools
from collections.abc import Callable

import torch

import fp4gemm
from fp4gemm.backends.common.quantizer_spec import quantizer_spec
from fp4gemm.backends.route import Choice
from fp4gemm.format.mxfp8 import encode_mxfp8
from fp4gemm.format.rounding import Rounding, decode_blocks, encode_blocks
from fp4gemm.format.tensor import MXFP4Tensor
from fp4gemm.precision import PRECISIONS
from fp4gemm.problem import ACTIVATION_DTYPES, LinearProblem
from fp4gemm.tools.harness.cases import Case, WrongResultError


def every_value(dtype: torch.dtype) -> torch.Tensor:
    """Every bit pattern among its neighbours and under larger maxima, and every mantissa as a maximum."""
    patterns = torch.arange(1 << 16).to(torch.int16).view(dtype)
    neighbours = patterns.view(-1, 16)
    larger = [
        torch.cat([neighbours, (neighbours.float() * factor).to(dtype)], 1) for factor in (1, 2, 4, 8, 16)
    ]
    leaders = patterns[0x3C00:0x4000]
    alone = torch.zeros(len(leaders), 32, dtype=dtype)
    alone[torch.arange(len(leaders)), torch.arange(len(leaders)) % 31] = leaders
    return torch.cat([*larger, alone])


def check_conversion(device: str, precision: str, ties: str = "even") -> None:
    from fp4gemm.backends.gfx950.kernels.quantizer import quantize_with_triton

    for dtype in ACTIVATION_DTYPES:
        x, rounding = every_value(dtype), Rounding(ties=ties)
        spec = quantizer_spec(
            LinearProblem(len(x), 1, 32, precision, dtype, rounding=rounding), hardware=True
        )
        codes, scales = (part.cpu() for part in quantize_with_triton(x.to(device), spec))
        right_codes, right_scales = encode_blocks(x, rounding) if precision == "a4w4" else encode_mxfp8(x)
        # With one block in a row, its scale is the first of that row's eight.
        wrong = (codes != right_codes).any(1) | (scales[: len(x), 0] != right_scales[:, 0])
        if wrong.any():
            first = int(wrong.nonzero()[0])
            raise WrongResultError(
                f"{int(wrong.sum())} of {len(x)} blocks of {dtype} differ. The first, {x[first].tolist()}, "
                f"gives the bytes {codes[first].tolist()} under scale {int(scales[first, 0])}"
            )


def check_every_code_under_every_scale(device: str, precision: str, form: str = "native") -> None:
    """Weight row s has scale s. A row of x picks one code, by a factor that keeps some scales in range."""
    codes, scales = (
        (torch.arange(16, dtype=torch.uint8) * 17).repeat(256, 1),
        torch.arange(256).byte()[:, None],
    )
    codes[253:255] &= 0x99  # larger values under these two scales are beyond fp32
    x = torch.cat([torch.eye(32)[::2] * 2.0**60, torch.eye(32)[1::2] * 2.0**-60]).bfloat16()
    w, route = MXFP4Tensor.from_packed(codes, scales).to(device), Choice("direct", form=form)
    y = fp4gemm.linear(x.to(device), w, precision=precision, route=route).cpu().double()
    seen = PRECISIONS[precision].round_activations(x, Rounding()).double()
    exact = seen @ decode_blocks(codes, scales, torch.float64).T
    in_range = (exact == 0) | (exact.abs() >= 2.0**-126) & (exact.abs() < 2.0**127)
    wrong = (in_range & (y != exact)) | (exact.isnan() & ~y.isnan())
    if wrong.any():
        raise WrongResultError(
            f"products are wrong under the scale bytes {wrong.any(0).nonzero()[:, 0].tolist()}"
        )


def check_loads_past_the_end(device: str) -> None:
    """K ends inside a step whose stage has held an earlier one, so stale values would be multiplied."""
    ring = {"block_m": 16, "block_n": 64, "block_k": 256, "num_warps": 2, "lds_stages": 2}
    Case(LinearProblem(16, 64, 1056, layout="aiter"), device).check("a4w4", Choice("direct", ring))


ASSUMPTIONS: dict[str, Callable[[str], None]] = {
    "FP4 conversion, ties to even": functools.partial(check_conversion, precision="a4w4"),
    "FP4 conversion, ties away": functools.partial(check_conversion, precision="a4w4", ties="away"),
    "FP8 conversion": functools.partial(check_conversion, precision="a8w4"),
    "scaled MFMA, FP4 by FP4": functools.partial(check_every_code_under_every_scale, precision="a4w4"),
    "scaled MFMA, FP8 by FP4": functools.partial(check_every_code_under_every_scale, precision="a8w4"),
    "upcast to bf16": functools.partial(check_every_code_under_every_scale, precision="a16w4"),
    "zeros in LDS for lanes out of range": check_loads_past_the_end,
}
