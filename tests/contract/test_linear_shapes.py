"""`linear` at the edges of its tiles and buffers."""

import copy
import io
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fp4gemm
from fp4gemm import Choice, MXFP4Tensor
from fp4gemm.format.layouts import shuffle_scales
from tests.contract.cases import K, M, N, assert_accurate, check_linear, exact_linear, normal, random_weight
from tests.contract.probes import Allocations, guarded, guards_are_intact, same_bits, strided
from tests.contract.routes import on_routes

RAGGED = (33, 75, 352)


@on_routes("linear", both_layouts=True)
@pytest.mark.parametrize("k", [32, 1664, 2880])
def test_k_tail(route, k):
    n, k = route.fit(256, k)
    y = route.linear(torch.ones(32, k, dtype=torch.bfloat16), fp4gemm.quantize(torch.ones(n, k)))
    assert y.unique().tolist() == [k]


@on_routes("linear", both_layouts=True, precisions=True)
def test_nothing_past_the_end_of_an_operand_is_used(route, precision):
    n, k = route.fit(24, 192)
    x, w = normal(2, k), random_weight(n, k)
    y = route.launch(fp4gemm.linear, guarded(route.put(x)), guarded(route.put(w)), precision=precision)
    assert_accurate(y, exact_linear(x, w, precision=precision))


@on_routes("linear", both_layouts=True)
@pytest.mark.parametrize("n", [1, 8, 24])
def test_small_m_and_n_stay_inside_out(route, n):
    n, k = route.fit(n, 192)
    w = random_weight(n, k)
    for m in 1, 2, 31, 33:
        x = normal(m, k)
        out = guarded(route.put(torch.full((m, n), torch.nan, dtype=x.dtype)))
        assert route.launch(fp4gemm.linear, route.put(x), route.put(w), out=out) is out
        assert_accurate(out, exact_linear(x, w))
        assert guards_are_intact(out)


@on_routes("linear", both_layouts=True, without=["hip_asm"], precisions=True)
def test_memcheck_ragged_linear(route, precision):
    m, n, k = RAGGED
    for rows in m, 5 * m:
        check_linear(route, normal(rows, k), random_weight(n, k), normal(n), precision=precision)


@on_routes("linear", without=["hip_asm"], precisions=True, needs=("dtype", torch.float16))
def test_fp16_with_an_fp32_bias(route, precision):
    m, n, k = RAGGED
    x, bias = normal(m, k, dtype=torch.float16), 30 * torch.randn(n)
    check_linear(route, x, random_weight(n, k), bias, precision=precision)


@on_routes("linear", without=["hip_asm"])
@pytest.mark.parametrize(
    ("dtype", "bias_dtype"),
    [(torch.bfloat16, torch.float32), (torch.float16, torch.float16)],
    ids=["bf16", "fp16"],
)
def test_bias_is_added_before_the_output_is_rounded(route, dtype, bias_dtype):
    x, w = normal(1, K, dtype=dtype).expand(M, K), random_weight(N, K)
    # It cancels nine tenths and more of the product, which would magnify any earlier rounding.
    bias = (torch.randn(N) / 2 - exact_linear(x, w)[0]).to(bias_dtype)
    y = route.launch(fp4gemm.linear, route.put(x), route.put(w), strided(route.put(bias)))
    assert_accurate(y, exact_linear(x, w, bias))


@on_routes("linear")
def test_no_rows(route):
    y = route.linear(normal(2, 0, K), random_weight(N, K))
    assert (y.shape, y.dtype) == ((2, 0, N), torch.bfloat16)


@on_routes("linear", both_layouts=True)
def test_padding_and_scratch_may_hold_any_bytes(route):
    n, k = route.fit(96, 320)
    x, w = normal(3, k), random_weight(n, k)
    data, scales = w.to_aiter()
    is_padding = shuffle_scales(torch.ones_like(w.scales)) == 0
    results = []
    for junk in 0x00, 0x7F, 0xFF:
        operands = route.put(x), route.put(MXFP4Tensor.from_aiter(data, scales.masked_fill(is_padding, junk)))
        with Allocations(junk):
            results.append(route.launch(fp4gemm.linear, *operands))
    assert_accurate(results[0], exact_linear(x, w))
    assert all(same_bits(y, results[0]) for y in results)


@on_routes("linear", only="split_k")
@pytest.mark.parametrize("splits", [3, 16])
def test_more_splits_than_k_are_right_or_refused(route, splits):
    x, w = normal(M, K), random_weight(N, K)
    choice = Choice("split_k", {"splits": splits}, route.form)
    operands = route.put(x), route.put(w)
    try:
        fp4gemm.resolve(fp4gemm.LinearProblem(M, N, K, layout=operands[1].layout), route.arch, route=choice)
    except ValueError as refusal:
        assert "split" in str(refusal).replace("split_k", "")
        with pytest.raises(ValueError, match=re.escape(str(refusal))):
            fp4gemm.linear(*operands, route=choice)
    else:
        with Allocations(0xFF):
            y = fp4gemm.linear(*operands, route=choice)
        assert_accurate(y, exact_linear(x, w))


def saved_and_loaded(w):
    file = io.BytesIO()
    torch.save(w, file)
    return torch.load(io.BytesIO(file.getvalue()))


@on_routes("linear", both_layouts=True)
def test_a_layout_is_never_lost(route):
    x, w = route.put(normal(M, K)), route.put(random_weight(N, K))
    expected = route.launch(fp4gemm.linear, x, w)
    for again in w.clone(), copy.deepcopy(w), w.to("cpu").to(route.device), saved_and_loaded(w):
        assert again.layout == w.layout
        assert same_bits(route.launch(fp4gemm.linear, x, again), expected)


VIEWS = {
    "dense": lambda tensor: tensor,
    "strided": strided,
    "transposed": lambda tensor: tensor.transpose(0, -1).contiguous().transpose(0, -1),
    "padded": lambda tensor: torch.cat([tensor, tensor], -1)[..., : tensor.shape[-1]],
    "misaligned": lambda tensor: guarded(tensor, shift=1),
}


@on_routes("linear")
@settings(max_examples=12)
@given(
    leading=st.lists(st.integers(1, 2), max_size=3),
    x_view=st.sampled_from(list(VIEWS)),
    out_view=st.sampled_from(list(VIEWS)),
)
def test_any_leading_dimensions_and_strides(route, leading, x_view, out_view):
    torch.manual_seed(0)
    x, w = normal(*leading, K), random_weight(N, K)
    out = VIEWS[out_view](route.put(normal(*leading, N)))
    assert route.launch(fp4gemm.linear, VIEWS[x_view](route.put(x)), route.put(w), out=out) is out
    assert_accurate(out, exact_linear(x.view(-1, K), w).view(*leading, N))


@on_routes("linear", both_layouts=True)
@pytest.mark.parametrize("seed", range(3))
def test_random_shapes(route, seed):
    torch.manual_seed(seed)
    m, n, blocks = (int(torch.randint(1, limit, ())) for limit in (200, 400, 40))
    n, k = route.fit(n, 32 * blocks)
    check_linear(route, normal(m, k), random_weight(n, k))


@on_routes("linear", places=["gpu"], without=["hip_asm"])
@pytest.mark.parametrize(("n", "k"), [(1024, 32), (32, 1024)], ids=["out", "x"])
@pytest.mark.usefixtures("gives_memory_back")
def test_more_than_2_to_the_31_elements(route, n, k):
    w = random_weight(n, k)
    x = torch.randn(2**21 + 77, k, dtype=torch.bfloat16, device="cuda")
    y = route.launch(fp4gemm.linear, x, route.put(w))
    for rows in slice(200), slice(2**20 - 100, 2**20 + 100), slice(-200, None):
        assert_accurate(y[rows], exact_linear(x[rows].cpu(), w))
