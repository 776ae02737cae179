"""Golden data, and float64 expectations that share no code with the package."""

from pathlib import Path

import numpy as np
import torch

from fp4gemm import Rounding

DATA = Path(__file__).parent / "data"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
GOLDEN_ROUNDINGS = {
    "triton": Rounding(),
    "fusedsort": Rounding(ties="away"),
    "torch_head": Rounding(scale="rceil"),
}
GOLDEN_CASES = ["random", "wide", "ties", "boundary", "zeros", "tiny", "huge"]


def golden(name):
    """A golden file as tensors, with bf16 bits viewed as bf16."""
    with np.load(DATA / f"{name}.npz", allow_pickle=False) as arrays:
        tensors = {key: torch.tensor(arrays[key]) for key in arrays}
    return {key: t.view(torch.bfloat16) if t.dtype == torch.uint16 else t for key, t in tensors.items()}


def golden_quantiser_cases():
    return [
        (case, name)
        for case in GOLDEN_CASES
        for name in GOLDEN_ROUNDINGS
        if (case, name) != ("tiny", "torch_head")
    ]


def golden_blocks(case, quantiser):
    """x, codes and scales of a case. Blocks that reach 2^127, where aiter leaves its rule, are zeroed."""
    arrays = golden("quant")
    x, data, scales = (arrays[f"{case}__{key}"] for key in ("x", f"{quantiser}__q", f"{quantiser}__s"))
    huge = x.float().abs().unflatten(1, (-1, 32)).amax(2) >= 2.0**127
    return (
        x.masked_fill(huge.repeat_interleave(32, 1), 0),
        data.masked_fill(huge.repeat_interleave(16, 1), 0),
        scales.masked_fill(huge, 0),
    )


def exact_values(data, scales):
    codes = torch.stack([data & 15, data >> 4], -1).flatten(-2).long()
    factors = torch.where(scales == 255, torch.nan, torch.exp2(scales.double() - 127))
    return E2M1.to(data.device)[codes] * factors.repeat_interleave(32, -1)


def exact_mxfp8(x):
    """a8w4 as docs/api.md words it: four significant bits, in steps of at least 2^-6 of a block."""
    blocks = x.double().unflatten(-1, (-1, 32))
    largest = blocks.abs().amax(-1, keepdim=True)
    top = torch.frexp(largest / 1.75).exponent.clamp(-126, 124)
    top -= (largest < 1.5 * 2.0**-127).int()  # subnormals
    step = torch.exp2(torch.maximum(torch.frexp(blocks).exponent - 4, top - 6).double())
    return torch.where(largest.isfinite(), (blocks / step).round() * step, torch.nan).flatten(-2)


def excess_error(y, exact):
    """The worst row's relative L2 error, beyond half a unit in the last place of each output."""
    info = torch.finfo(y.dtype)
    half_ulp = torch.exp2(exact.abs().clamp(min=info.smallest_normal).log2().floor()) * info.eps / 2
    excess = ((y.double() - exact).abs() - half_ulp).clamp(min=0).norm(dim=-1)
    return (excess / exact.norm(dim=-1).clamp(min=1e-300)).nan_to_num(torch.inf).max().item()
