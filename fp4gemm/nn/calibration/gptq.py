"""GPTQ (Frantar et al., arXiv 2210.17323) for MXFP4.

Columns are rounded one by one, those with the largest inputs first, and each makes up for the errors of the
ones before it. With `hessian = R @ R.T` and R upper triangular, column i is the nearest to
`w[i] + sum(error[j] * R[j, i] / R[i, i] for j < i)`, which needs no inverse of the Hessian.
"""

from itertools import pairwise

import torch
from torch import Tensor

from fp4gemm.format.layouts import row_chunks
from fp4gemm.format.rotation import rotate_blocks
from fp4gemm.format.rounding import BLOCK, Rounding, encode_blocks
from fp4gemm.format.tensor import MXFP4Tensor

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_VALUES = (*(-each for each in _MAGNITUDES[:0:-1]), *_MAGNITUDES)
_CODES = (*range(15, 8, -1), *range(8))
_MIDPOINTS = tuple((low + high) / 2 for low, high in pairwise(_VALUES))
# Columns whose errors reach the later ones in one product.
_PANEL = 128


def gptq(
    weights: Tensor, hessians: Tensor, tokens: Tensor, rounding: Rounding, rotation: int | None
) -> MXFP4Tensor:
    """Rounds finite [B, N, K] weights, given for each the [K, K] sum of `x.T @ x` over that many tokens.

    The Hessians are overwritten. A column costs five launches whatever B and N are, so pass many at once.
    """
    batch, n, k = weights.shape
    for rows in row_chunks(k, batch * k, 1 << 24):
        hessians[:, rows] = rotate_blocks(hessians[:, rows], rotation)
    for rows in row_chunks(k, batch * k, 1 << 24):
        hessians.mT[:, rows] = rotate_blocks(hessians.mT[:, rows].contiguous(), rotation)
    order = hessians.diagonal(dim1=1, dim2=2).argsort(descending=True, stable=True)
    feedback = _feedback(hessians, order, tokens)

    # From here on a column of the weight is a row, so that it is contiguous.
    columns = weights.new_empty(batch, k, n, dtype=torch.float32)
    scales = weights.new_empty(batch, n, k // BLOCK, dtype=torch.uint8)
    for rows in row_chunks(n, batch * k, 1 << 20 if weights.is_cpu else 1 << 25):
        values = rotate_blocks(weights[:, rows].float().contiguous(), rotation)
        scales[:, rows] = _best_scales(values, rounding)
        columns[:, :, rows] = values.mT.take_along_dim(order[..., None], 1)
    codes = _round_columns(columns, _steps(scales).mT.contiguous(), order // BLOCK, feedback)
    codes = codes.take_along_dim(order.argsort()[..., None], 1).mT
    return MXFP4Tensor.from_packed(codes[..., 0::2] | codes[..., 1::2] << 4, scales, rotation=rotation)


def _feedback(hessians: Tensor, order: Tensor, tokens: Tensor) -> Tensor:
    """R[j, i] / R[i, i] at [i, j], with the columns in that order."""
    backwards = order.flip(1)
    hessians.copy_(hessians.take_along_dim(backwards[..., None], 1))
    hessians.copy_(hessians.take_along_dim(backwards[:, None], 2))
    diagonal = hessians.diagonal(dim1=1, dim2=2)
    hessians /= diagonal.mean(1).clamp(min=torch.finfo(torch.float32).tiny)[:, None, None]
    # The fewer the tokens, the less their Hessian is trusted, and the nearer this is to plain rounding.
    damping = (0.1 * order.shape[1] / tokens.clamp(min=1)).clamp(min=0.01)[:, None]
    diagonal += damping
    lower = torch.empty_like(hessians).mT
    # One at a time, as CUDA's batched factorisation is for small matrices.
    for hessian, factor, step in zip(hessians, lower, damping, strict=True):
        while torch.linalg.cholesky_ex(hessian, out=(factor, hessian.new_empty((), dtype=torch.int32)))[1]:
            hessian.diagonal().add_(step.mul_(10))
    return lower.div_(lower.diagonal(dim1=1, dim2=2).clone()[:, None]).mT.flip(1, 2)


def _steps(scales: Tensor) -> Tensor:
    return scales.view(torch.float8_e8m0fnu).float()


def _best_scales(values: Tensor, rounding: Rounding) -> Tensor:
    """Of the rule's scale and its two neighbours, the one that rounds each block with the least error."""
    blocks, usual = values.unflatten(-1, (-1, BLOCK)), encode_blocks(values, rounding)[1]
    candidates = torch.stack([usual, usual.clamp(min=1) - 1, usual + 1])
    errors = []
    for steps in _steps(candidates):
        sizes = (blocks / steps[..., None]).abs_()
        # Values are 0.5 apart below 2, 1 apart below 4, and then 2.
        spacing = (sizes.clamp(1, 6).view(torch.int32) & 0x7F800000).view(torch.float32).mul_(0.5)
        missed = (sizes / spacing).round_().mul_(spacing).clamp_(max=6).sub_(sizes)
        errors.append(missed.norm(dim=-1) * steps)
    return candidates.gather(0, torch.stack(errors).min(0, keepdim=True).indices)[0]


def _round_columns(columns: Tensor, steps: Tensor, blocks: Tensor, feedback: Tensor) -> Tensor:
    """The codes of [B, K, N] columns, where `steps[b, blocks[b, i]]` scales column i. They become errors."""
    values, midpoints = columns.new_tensor(_VALUES), columns.new_tensor(_MIDPOINTS)
    code_of = torch.tensor(_CODES, dtype=torch.uint8, device=columns.device)
    codes = torch.empty_like(columns, dtype=torch.uint8)
    for start in range(0, columns.shape[1], _PANEL):
        panel = slice(start, start + _PANEL)
        errors, step = columns[:, panel], steps.take_along_dim(blocks[:, panel, None], 1)
        wanted = torch.baddbmm(errors, feedback[:, panel, :start], columns[:, :start])
        within, nearest = feedback[:, panel, panel], []
        for i in range(errors.shape[1]):
            row = slice(i, i + 1)
            target = torch.baddbmm(wanted[:, row], within[:, row, :i], errors[:, :i])
            nearest.append(torch.bucketize(target.div_(step[:, row]), midpoints))
            errors[:, row].addcmul_(values.take(nearest[-1]), step[:, row], value=-1)
        codes[:, panel] = code_of[torch.cat(nearest, 1)]
    return codes
