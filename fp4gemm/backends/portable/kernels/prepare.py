"""Rounds activations once, and stores the 16-bit values that a GEMM multiplies. A program takes one run."""

import torch
import triton
import triton.language as tl

from fp4gemm.backends.common.quantizer_spec import QuantizerSpec
from fp4gemm.backends.portable.kernels.decode import to_decode_order
from fp4gemm.backends.portable.kernels.rounding import seen_tile
from fp4gemm.format.layouts import ceil_div

RUN = tl.constexpr(1024)


@triton.jit
def prepare_run(
    x: tl.tensor,
    out: tl.tensor,
    blocks: tl.tensor,
    run: tl.tensor,
    quantizer: tl.constexpr,
    wgmma: tl.constexpr,
) -> None:
    """In the decode order of that MMA, or with None in x's own."""
    block = run.to(tl.int64) * (RUN // 32) + tl.arange(0, RUN // 32)[:, None]
    offsets = block * 32 + tl.arange(0, 32)
    values = seen_tile(tl.load(x + offsets, block < blocks, eviction_policy="evict_first"), quantizer)
    tl.store(out + offsets, values if wgmma is None else to_decode_order(values, wgmma), block < blocks)


@triton.jit(do_not_specialize=["blocks"])
def fp4gemm_prepare_tokens(
    x: tl.tensor, out: tl.tensor, blocks: tl.int64, quantizer: tl.constexpr, wgmma: tl.constexpr
) -> None:
    prepare_run(x, out, blocks, tl.program_id(0), quantizer, wgmma)


@triton.jit(do_not_specialize=["blocks"])
def fp4gemm_prepare_padded_tokens(
    x: tl.tensor,
    row_of_token: tl.tensor,
    out: tl.tensor,
    blocks: tl.int64,
    k: tl.constexpr,
    quantizer: tl.constexpr,
    wgmma: tl.constexpr,
) -> None:
    """A run that holds only padding, whose rows are -1, is skipped."""
    block = tl.program_id(0).to(tl.int64) * (RUN // 32) + tl.arange(0, RUN // 32)
    if tl.max(tl.load(row_of_token + block // (k // 32), block < blocks, other=-1)) >= 0:
        prepare_run(x, out, blocks, tl.program_id(0), quantizer, wgmma)


def empty_tokens(x: torch.Tensor, rows: int, k: int, quantizer: QuantizerSpec) -> torch.Tensor:
    return x.new_empty(rows, k, dtype=torch.bfloat16 if quantizer.bits < 16 else x.dtype)


def prepare_tokens(
    x: torch.Tensor, quantizer: QuantizerSpec, wgmma: bool, row_of_token: torch.Tensor | None = None
) -> torch.Tensor:
    out = empty_tokens(x, len(x), x.shape[1], quantizer)
    grid, blocks = (ceil_div(x.numel(), RUN.value),), x.numel() // 32
    if row_of_token is None:
        fp4gemm_prepare_tokens[grid](x, out, blocks, quantizer, wgmma, enable_fp_fusion=False)
    else:
        fp4gemm_prepare_padded_tokens[grid](
            x, row_of_token, out, blocks, x.shape[1], quantizer, wgmma, enable_fp_fusion=False
        )
    return out
