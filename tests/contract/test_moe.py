"""`moe`: routing, options, ragged sizes and hard values."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fp4gemm
from fp4gemm import MXFP4Tensor, Rounding, SwiGLU
from tests.contract.cases import (
    EXPERTS,
    HIDDEN,
    INTER,
    MANY_ROWS,
    TOP_K,
    Layer,
    M,
    assert_accurate,
    check_moe,
    exact_moe,
    normal,
    random_layer,
    random_routing,
    scaled_blocks,
    scaled_weight,
    spread,
)
from tests.contract.probes import Allocations, guarded, guards_are_intact, same_bits, strided
from tests.contract.routes import on_routes
from tests.support import excess_error

GPT_OSS = SwiGLU(alpha=1.702, limit=2.0, up_offset=1.0)  # with a limit that this data reaches
on_every_route = on_routes("moe", precisions=True)


@on_every_route
def test_invalid_ids_add_nothing(route, precision):
    ids = torch.tensor([[0, -1], [-1, -1], [8, 3], [2**31 - 1, -(2**31)], [256 + 2, 2]], dtype=torch.int32)
    weights = torch.where((ids >= 0) & (ids < EXPERTS), 0.5, torch.nan)
    layer = random_layer(len(ids))._replace(topk_weights=weights, topk_ids=ids.clone())
    placed = layer.on(route)
    with Allocations(0xFF):
        y = route.launch(fp4gemm.moe, *placed, precision=precision)
    assert_accurate(y, exact_moe(layer, precision=precision))
    assert not y[[1, 3]].any()
    assert torch.equal(placed.topk_ids.cpu(), ids)


@on_routes("moe")
@pytest.mark.parametrize("tokens", [4, 37])
def test_an_id_one_past_the_expert_map_adds_nothing(route, tokens):
    """The memory after the map names a real expert, so a read of it would show."""
    longer = route.put(torch.tensor([1, 0, 2, 3, 3], dtype=torch.int32))
    ids = torch.tensor([[0, 3]], dtype=torch.int32).repeat(tokens, 1)
    layer = random_layer(tokens)._replace(topk_ids=ids, topk_weights=torch.full(ids.shape, 0.5))
    y = route.launch(fp4gemm.moe, *layer.on(route), expert_map=longer[:3])
    assert_accurate(y, exact_moe(layer, expert_map=longer[:3].cpu()))


@on_routes("moe")
def test_no_valid_id_at_all(route):
    layer = random_layer()
    placed = layer._replace(topk_ids=torch.full_like(layer.topk_ids, -1)).on(route)
    with Allocations(0xFF):
        y = route.launch(fp4gemm.moe, *placed)
    assert not y.any()


@on_routes("moe")
def test_repeated_ids_add_up(route):
    ids = torch.full((64, 4), 3, dtype=torch.int32)
    layer = random_layer(64)._replace(topk_weights=torch.full((64, 4), 0.25), topk_ids=ids)
    top_1 = layer._replace(topk_weights=torch.ones(64, 1), topk_ids=ids[:, :1])
    assert_accurate(route.moe(*layer), exact_moe(top_1))


@on_routes("moe")
def test_an_idle_rank(route):
    assert route.moe(*random_layer(0)).shape == (0, HIDDEN)


@on_routes("moe", both_layouts=True, precisions=True)
def test_scratch_may_hold_any_bytes(route, precision):
    layer = random_layer(experts=3, hidden=96, inter=1440)
    placed = layer.on(route)
    results = []
    for junk in 0x00, 0xFF:
        with Allocations(junk):
            results.append(route.launch(fp4gemm.moe, *placed, precision=precision))
    assert_accurate(results[0], exact_moe(layer, precision=precision))
    assert same_bits(*results)


@on_routes("moe")
def test_the_limit_is_applied(route):
    x = torch.zeros(M, HIDDEN, dtype=torch.bfloat16)
    x[:, 0] = 20
    gate_up = fp4gemm.quantize(torch.ones(EXPERTS, 2 * INTER, HIDDEN))
    down = fp4gemm.quantize(torch.full((EXPERTS, HIDDEN, INTER), 1 / INTER))
    routing = torch.full((M, TOP_K), 1 / TOP_K), random_routing(M)["topk_ids"]
    y = route.moe(x, gate_up, down, *routing, precision="a16w4", activation=SwiGLU(limit=10))
    assert y.unique().tolist() == [100]


def every_option(dtype, bias_dtype, id_dtype, weight_dtype):
    """A ragged layer that holds 5 of 11 experts, and its options."""
    layer = random_layer(37, experts=5, hidden=160, inter=96, top_k=3, dtype=dtype)
    ids = torch.randint(-1, 13, (37, 3), dtype=id_dtype)
    if id_dtype == torch.int64:
        ids[0, 0] = 2**32 + 1  # not expert 1
    options = {
        "activation": GPT_OSS,
        "gate_up_bias": normal(5, 2 * 96, dtype=bias_dtype),
        "down_bias": normal(5, 160, dtype=bias_dtype),
        "expert_map": torch.tensor([-1, 4, 0, -1, -1, 2, 3, -1, 5, -1, 1], dtype=id_dtype),  # 5 is no expert
    }
    return layer._replace(topk_weights=layer.topk_weights.to(weight_dtype), topk_ids=ids), options


@on_routes("moe", both_layouts=True, precisions=True)
def test_memcheck_ragged_moe(route, precision):
    layer, options = every_option(torch.bfloat16, torch.bfloat16, torch.int64, torch.bfloat16)
    check_moe(route, layer, precision=precision, **options)


@on_every_route
def test_fp16_with_fp32_biases_between_guards(route, precision):
    layer, options = every_option(torch.float16, torch.float32, torch.int32, torch.float32)
    options |= {"precision": precision, "rounding": Rounding(scale="rceil")}
    placed = {
        name: guarded(route.put(v)) if isinstance(v, torch.Tensor) else v for name, v in options.items()
    }
    out = guarded(route.put(torch.full_like(layer.x, torch.nan)))
    assert route.launch(fp4gemm.moe, *map(guarded, layer.on(route)), **placed, out=out) is out
    assert_accurate(out, exact_moe(layer, **options))
    assert guards_are_intact(out)


@on_routes("moe")
@pytest.mark.parametrize(
    "view", [strided, lambda tensor: guarded(tensor, shift=1)], ids=["strided", "misaligned"]
)
def test_leading_dimensions_and_strides(route, view):
    layer = random_layer(6).on(route)
    x, weights, ids = (view(t.unflatten(0, (2, 3))) for t in (layer.x, layer.topk_weights, layer.topk_ids))
    y = route.launch(fp4gemm.moe, x, layer.gate_up, layer.down, weights, ids, out=view(torch.empty_like(x)))
    assert same_bits(y, route.launch(fp4gemm.moe, *layer).unflatten(0, (2, 3)))


@on_routes("moe", both_layouts=True, precisions=True)
def test_a_shared_expert_beside_quiet_and_empty_ones(route, precision):
    layer = random_layer(MANY_ROWS)
    layer.topk_ids[:, 0] = torch.tensor([200.0, 0, 1, 4, 30, 0, 65]).multinomial(MANY_ROWS, replacement=True)
    layer.topk_ids[:, 1], layer.topk_weights[:, 1] = EXPERTS - 1, 1
    check_moe(route, layer, precision=precision)


@on_every_route
@pytest.mark.parametrize("span", [20, 28, 40, 100])
@pytest.mark.parametrize("stage", [1, 2])
def test_large_blocks_meet_small_ones(route, precision, span, stage):
    layer, exponents = random_layer(), spread(HIDDEN // 32, span)
    if stage == 1:
        wide = {"x": scaled_blocks(layer.x, exponents), "gate_up": scaled_weight(layer.gate_up, -exponents)}
    else:
        rows = torch.cat([torch.zeros(INTER, dtype=torch.long), exponents.repeat_interleave(32)])
        wide = {
            "gate_up": scaled_weight(layer.gate_up, rows[:, None]),
            "down": scaled_weight(layer.down, -exponents),
        }
    check_moe(route, layer._replace(**wide), precision=precision)


@on_every_route
@pytest.mark.parametrize("tokens", [M, MANY_ROWS])
def test_tokens_of_very_different_sizes(route, precision, tokens):
    layer = random_layer(tokens)
    weights = layer.topk_weights * 2.0 ** spread(tokens, 40)[:, None]
    x = scaled_blocks(layer.x, spread(tokens, 60)[:, None])
    check_moe(route, layer._replace(x=x, topk_weights=weights), precision=precision)


@on_every_route
def test_outlier_channels(route, precision):
    layer = random_layer()
    layer.x[:, torch.randperm(HIDDEN)[:8]] *= 100
    y, exact = route.moe(*layer, precision=precision), exact_moe(layer, precision=precision)
    errors = torch.tensor([excess_error(*rows) for rows in zip(y, exact, strict=True)])
    # The promise holds stage by stage, and requantising can turn FP8's allowed error into a whole code.
    assert (errors.median() if route.uses_fp8(precision) else errors.max()) <= 1e-3


@on_every_route
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_non_finite_token_touches_no_other(route, precision, poison):
    layer = random_layer()
    layer.x[[0, 4]] = 0
    clean = check_moe(route, layer, precision=precision)
    layer.x[0, -1] = layer.x[4] = poison
    y = route.moe(*layer, precision=precision)
    assert not y[[0, 4]].isfinite().any()
    assert same_bits(y[[1, 2, 3, 5, 6]], clean[[1, 2, 3, 5, 6]])


@on_every_route
def test_the_limit_hides_no_nan(route, precision):
    layer, options = every_option(torch.bfloat16, torch.bfloat16, torch.int64, torch.bfloat16)
    layer.x[3, 5], layer.topk_ids[3] = torch.nan, 2
    y = route.moe(*layer, precision=precision, **options)
    assert (~y.isfinite()).sum(1).tolist() == [160 * (token == 3) for token in range(37)]


@on_every_route
def test_a_nan_in_an_expert_reaches_only_its_tokens(route, precision):
    layer = random_layer()
    expert = int(layer.topk_ids[0, 0])
    reached, clean = (layer.topk_ids == expert).any(1), exact_moe(layer, precision=precision)
    data, scales = layer.gate_up.to_packed()
    scales[expert, 7, 1] = 255
    y = route.moe(*layer._replace(gate_up=MXFP4Tensor.from_packed(data, scales)), precision=precision)
    assert not y[reached].isfinite().any()
    assert_accurate(y[~reached], clean[~reached])


@on_routes("moe")
@settings(max_examples=8)
@given(
    seed=st.integers(0, 2**16),
    ids=st.lists(
        st.lists(st.integers(-2, EXPERTS + 1), min_size=TOP_K, max_size=TOP_K), min_size=1, max_size=M
    ),
)
def test_random_routing(route, seed, ids):
    torch.manual_seed(seed)
    x, gate_up, down, _, _ = random_layer(len(ids))
    weights = torch.randn(len(ids), TOP_K)
    check_moe(route, Layer(x, gate_up, down, weights, torch.tensor(ids, dtype=torch.int32)))


@on_routes("moe", both_layouts=True)
@pytest.mark.parametrize("seed", range(2))
def test_random_sizes(route, seed):
    torch.manual_seed(seed)
    tokens, experts, hidden, inter = (int(torch.randint(1, limit, ())) for limit in (90, 20, 12, 12))
    top_k = int(torch.randint(1, experts + 1, ()))
    layer = random_layer(tokens, experts, 32 * hidden, 32 * inter, top_k)
    check_moe(route, layer, rounding=Rounding(scale=("floor", "even")[seed], ties="away"))
