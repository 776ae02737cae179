"""`blas`, and `linear`'s gradient: slabs of the weight are decoded for the vendor's own GEMM."""

from dataclasses import replace

import torch
import triton
import triton.language as tl

from fp4gemm.backends.common.quantizer_spec import QuantizerSpec, quantizer_spec
from fp4gemm.backends.portable.kernels.prepare import RUN, empty_tokens, prepare_run
from fp4gemm.format.kernels.dequantize import WINDOW_STEP, dequantize_into, dequantize_tile, tile_count
from fp4gemm.format.layouts import LAYOUTS, ceil_div, round_up
from fp4gemm.format.tensor import MXFP4Tensor
from fp4gemm.problem import LinearLauncher, LinearOperands, LinearProblem
from fp4gemm.target import Target

GRADIENT_SLAB_MB = 128
# With less output than a tile of this size for each SM, the vendor may split K and add the parts in bf16.
_UNSPLIT_TILE = 96 * 128


@triton.jit(do_not_specialize=["blocks", "rows"])
def fp4gemm_prepare_operands(
    x: tl.tensor,
    tokens: tl.tensor,
    blocks: tl.int64,
    w: tl.tuple,
    slab: tl.tensor,
    rows: tl.int32,
    quantizer: tl.constexpr,
    addressing: tl.constexpr,
) -> None:
    """The first programs each round a run of x, and the others each decode a tile of the first slab."""
    tile = tl.program_id(0) - tl.cdiv(blocks, RUN // 32).to(tl.int32)
    if tile < 0:
        prepare_run(x, tokens, blocks, tl.program_id(0), quantizer, None)
    else:
        dequantize_tile(w, slab, tile, rows, 0, rows, 0, 32 * addressing.blocks, addressing, False)


def _prepare_operands(
    x: torch.Tensor, quantizer: QuantizerSpec, slab: torch.Tensor, w: MXFP4Tensor
) -> torch.Tensor:
    """Fills the first slab, and in the same launch makes the values of x that the GEMM multiplies."""
    if quantizer.bits == 16 and not quantizer.rotates:
        dequantize_into(slab, w)
        return x
    rows, k = slab.shape
    tokens = empty_tokens(x, len(x), k, quantizer)
    fp4gemm_prepare_operands[(ceil_div(x.numel(), RUN.value) + tile_count(rows, k),)](
        *(x, tokens, x.numel() // 32),
        *((w.data, w.scales), slab, rows),
        *(quantizer, LAYOUTS[w.layout].addressing(k)),
        enable_fp_fusion=False,
    )
    return tokens


def build_slabs(problem: LinearProblem, target: Target, slab_mb: int) -> LinearLauncher:
    m, n, k, quantizer = problem.m, problem.n, problem.k, quantizer_spec(problem)
    step = _slab_size(n, k, slab_mb)
    in_place = problem.dtype == torch.bfloat16 and problem.bias in (None, torch.bfloat16)

    def launch(operands: LinearOperands, out: torch.Tensor) -> None:
        x, w, bias = operands
        stored, scratch = replace(w, rotation=None), x.new_empty(step, k, dtype=torch.bfloat16)
        x = _prepare_operands(x, quantizer, scratch, stored)
        if x.dtype == torch.float16:  # fp16 cannot hold every weight, so x goes in as two rows of bf16
            leading = x.bfloat16()
            x = torch.cat([leading, (x.float() - leading).bfloat16()])
        for first in range(0, n, step):
            slab, columns = scratch[: n - first], slice(first, first + step)
            if first:
                dequantize_into(slab, stored, first)
            if not in_place or m * len(slab) < _UNSPLIT_TILE * target.compute_units:
                product = torch.mm(x, slab.T, out_dtype=torch.float32)
                product = product if len(x) == m else product[:m] + product[m:]
                torch.add(product, 0 if bias is None else bias[columns], out=out[:, columns])
            elif bias is None:
                torch.mm(x, slab.T, out=out[:, columns])
            else:
                torch.addmm(bias[columns], x, slab.T, out=out[:, columns])

    return torch.autocast("cuda", enabled=False)(launch)


def slab_input_gradient(grad: torch.Tensor, w: MXFP4Tensor) -> torch.Tensor:
    """`grad @ w` in grad's dtype. Slabs are columns of w, so no sum crosses them."""
    n, k = w.shape
    step = _slab_size(k, n, GRADIENT_SLAB_MB)
    out, scratch = grad.new_empty(len(grad), k), grad.new_empty(n * step)
    for first in range(0, k, step):
        width = min(step, k - first)
        slab = scratch[: n * width].view(n, width)
        dequantize_into(slab, w, 0, first)
        torch.mm(grad, slab, out=out[:, first : first + width])
    return out


def _slab_size(size: int, other_side: int, slab_mb: int) -> int:
    """Cuts `size` into the fewest even slabs of at most that many MB in 16 bits, but at least one step."""
    largest = max((slab_mb << 20) // (2 * other_side) // WINDOW_STEP, 1) * WINDOW_STEP
    return min(round_up(ceil_div(size, ceil_div(size, largest)), WINDOW_STEP), size)
