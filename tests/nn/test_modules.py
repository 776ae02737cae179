import copy
import io

import pytest
import torch

import fp4gemm
from fp4gemm.format.layouts import PREPARED_LAYOUTS
from fp4gemm.nn import MXFP4Experts, MXFP4Linear
from tests.nn.layers import GPT_OSS, addresses, half, inputs_for, random_experts, random_linear, random_weight
from tests.support import exact_values, excess_error

either_layer = pytest.mark.parametrize("make", [random_linear, random_experts])


def test_linear_computes_its_dequantised_weight(layout):
    source = torch.nn.Linear(96, 40, dtype=torch.bfloat16)
    layer, x = MXFP4Linear.from_linear(source), half(2, 3, 96)
    exact = x.double() @ exact_values(*fp4gemm.quantize(source.weight).to_packed()).T + source.bias.double()
    assert layer.weight.layout == layout
    assert excess_error(layer(x), exact) < 1e-5


def test_modules_pass_on_their_options():
    options = {"precision": "a4w4", "rounding": fp4gemm.Rounding(scale="floor")}
    layer, experts = random_linear(**options), random_experts(**options)
    x, ids, weights = inputs_for(experts)
    assert torch.equal(layer(x), fp4gemm.linear(x, layer.weight, layer.bias, **options))
    options |= {"gate_up_bias": experts.gate_up_bias, "down_bias": experts.down_bias, "activation": GPT_OSS}
    expected = fp4gemm.moe(x, experts.gate_up, experts.down, weights, ids, **options)
    assert torch.equal(experts(x, ids, weights), expected)


def test_state_dict_is_plain_while_memory_holds_one_prepared_copy(layout):
    weight = random_weight(40, 96)
    layer = MXFP4Linear(weight, half(40))
    state = layer.state_dict()
    assert list(state) == ["weight_blocks", "weight_scales", "bias"]
    assert torch.equal(state["weight_blocks"], weight.data)
    assert torch.equal(state["weight_scales"], weight.scales)
    assert sum(buffer.nbytes for buffer in layer.buffers()) == weight.with_layout(layout).nbytes


@either_layer
def test_loading_keeps_addresses_whichever_vendor_saved(make, layout, monkeypatch):
    layer = make()
    monkeypatch.setitem(PREPARED_LAYOUTS, "cpu", "aiter" if layout == "hopper" else "hopper")
    other, before, inputs = make(), addresses(layer), inputs_for(layer)
    layer.load_state_dict(other.state_dict())
    assert addresses(layer) == before
    assert torch.equal(layer(*inputs), other(*inputs))


def test_stale_graph_traced_once_sees_new_weights(layout):
    layer, x = random_linear(bias=False), half(4, 96)
    captured = layer.weight
    graph = torch.fx.experimental.proxy_tensor.make_fx(
        lambda x: fp4gemm.linear(x, captured, precision="a16w4"),
        tracing_mode="fake",
        _allow_non_fake_inputs=True,
    )(x)
    first, state = graph(x), copy.deepcopy(layer.state_dict())
    layer.load_state_dict({**state, "weight_scales": state["weight_scales"] + 1})
    assert torch.equal(graph(x), 2 * first)

    state["weight_scales"].random_(90, 160)
    layer.load_state_dict(state)
    assert excess_error(graph(x), x.double() @ exact_values(*state.values()).T) < 1e-5


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda state: state.pop("weight_scales"), "loaded together"),
        (
            lambda state: state.update(weight_blocks=state["weight_blocks"][:1]),
            r"weight_blocks is .* \[1, 48\]",
        ),
        (
            lambda state: state.update(weight_scales=state["weight_scales"].float()),
            "weight_scales is .*float32",
        ),
    ],
)
def test_a_bad_state_dict_is_named_and_changes_nothing(change, message):
    layer, x = random_linear(bias=False), half(2, 96)
    before, state = layer(x), random_linear(bias=False).state_dict()
    change(state)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state, strict=False)
    assert torch.equal(layer(x), before)


def test_a_float_state_dict_is_not_taken_silently():
    with pytest.raises(RuntimeError, match="weight is floats, and this layer is MXFP4"):
        random_linear().load_state_dict(torch.nn.Linear(96, 40).state_dict(), strict=False)


def test_a_meta_model_is_filled_by_assignment(layout):
    source = torch.nn.Sequential(random_linear())
    model = fp4gemm.nn.convert(torch.nn.Sequential(torch.nn.Linear(96, 40, device="meta")))
    with pytest.raises(ValueError, match="assign=True"):
        model.load_state_dict(source.state_dict())
    model.load_state_dict(source.state_dict(), assign=True)
    x = half(3, 96)
    assert model[0].weight.layout == layout
    assert torch.equal(model(x), source(x))


@either_layer
def test_casts_leave_the_packed_bytes_alone(make, layout):
    layer = make()
    before = [(buffer.data_ptr(), buffer.clone()) for buffer in layer.buffers()]
    layer.float().type(torch.float64).to(torch.float16, memory_format=torch.channels_last)
    for (address, values), buffer in zip(before, layer.buffers(), strict=True):
        assert (buffer.data_ptr(), buffer.dtype) == (address, torch.uint8)
        assert buffer.is_contiguous() and torch.equal(buffer, values)
    x, *routing = inputs_for(layer)
    assert layer(x.half(), *routing).dtype == torch.float16


def test_moving_takes_the_new_devices_layout(layout):
    layer = torch.nn.Linear(96, 40, device="meta")
    assert MXFP4Linear.from_linear(layer).to_empty(device="cpu").weight.layout == layout


@either_layer
def test_float32_models_compute_in_bfloat16(make):
    layer = make()
    x, *routing = inputs_for(layer)
    expected = layer(x, *routing).float()
    assert torch.equal(layer.float()(x.float(), *routing), expected)


@either_layer
def test_copies_and_pickles_hold_no_private_layout(make, layout, monkeypatch):
    layer, file = make(), io.BytesIO()
    inputs, clone = inputs_for(layer), copy.deepcopy(layer)
    assert not set(addresses(clone)) & set(addresses(layer))
    torch.save(layer, file)
    monkeypatch.delitem(PREPARED_LAYOUTS, "cpu")
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert {weight.layout for weight in loaded.weights().values()} == {"plain"}
    assert torch.equal(clone(*inputs), layer(*inputs)) and torch.equal(loaded(*inputs), layer(*inputs))


@either_layer
def test_modules_compile_and_export_whole(make, monkeypatch):
    monkeypatch.setitem(PREPARED_LAYOUTS, "cpu", "hopper")
    layer = make()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    tokens = [{0: torch.export.Dim.DYNAMIC}] * len(inputs_for(layer))
    exported = torch.export.export(layer, tuple(inputs_for(layer)), dynamic_shapes=tokens).module()
    for count in (3, 19):
        inputs = inputs_for(layer, count)
        assert torch.equal(compiled(*inputs), layer(*inputs))
        assert torch.equal(exported(*inputs), layer(*inputs))


@pytest.mark.parametrize(
    "build, error, message",
    [
        (lambda: MXFP4Linear(torch.ones(8, 32)), TypeError, "must be an MXFP4Tensor"),
        (lambda: MXFP4Linear(random_weight(2, 8, 32)), ValueError, "one matrix"),
        (lambda: MXFP4Linear(random_weight(8, 32), half(9)), ValueError, r"bias has shape \[9\]"),
        (lambda: MXFP4Linear(random_weight(8, 32), True), TypeError, "bias is True"),
        (lambda: random_linear(precision="fp8"), ValueError, "precision is 'fp8'"),
        (lambda: MXFP4Experts(random_weight(2, 32, 32), random_weight(2, 32, 32)), ValueError, "gate_up has"),
    ],
)
def test_bad_arguments_are_named(build, error, message):
    with pytest.raises(error, match=message):
        build()
