"""The portable rounding of x, which on NVIDIA's GPUs works on two bf16 values at a time."""

import itertools

import pytest
import torch

from fp4gemm import LinearProblem, Rounding
from fp4gemm.format.rounding import SCALE_CARRY, TIE_RULES
from fp4gemm.precision import PRECISIONS

RULES = [("a4w4", *rule) for rule in itertools.product(SCALE_CARRY, TIE_RULES)] + [("a8w4", "even", "even")]


def every_value_under_every_leader(dtype):
    """Blocks of one value twice, with both signs, beside a largest one up to 2^8 times its size."""
    values = torch.arange(1 << 15, device="cuda").short().view(dtype)
    factors = (
        torch.tensor([1, 1.25, 1.5, 1.75], device="cuda") * 2.0 ** torch.arange(9, device="cuda")[:, None]
    )
    leaders = (values.float()[:, None] * factors.flatten()).to(dtype)
    blocks = leaders.new_zeros(*leaders.shape, 32)
    blocks[..., 0], blocks[..., 1], blocks[..., 2] = values[:, None], -values[:, None], -leaders
    places = torch.rand(blocks.shape, device="cuda").argsort(-1)
    return blocks.gather(-1, places).view(-1, 32)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("precision", "scale", "ties"), RULES)
def test_every_16_bit_value_is_rounded_as_the_definition_says(precision, scale, ties, dtype):
    from fp4gemm.backends.common.quantizer_spec import quantizer_spec
    from fp4gemm.backends.portable.kernels.prepare import prepare_tokens

    x, rounding = every_value_under_every_leader(dtype), Rounding(scale=scale, ties=ties)
    quantizer = quantizer_spec(LinearProblem(len(x), 1, 32, precision, dtype, rounding=rounding))
    seen = prepare_tokens(x, quantizer, wgmma=False).view(-1, 4, 4, 2).transpose(2, 3).reshape(x.shape)
    expected = PRECISIONS[precision].round_activations(x, rounding)
    torch.testing.assert_close(seen.float(), expected, rtol=0, atol=0, equal_nan=True)
