"""A layer's weight reads as its values, and a write by any path is exact or raises."""

import copy
import ctypes
import io
import operator
import random
from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import fp4gemm
from fp4gemm.nn import MXFP4Experts, MXFP4Linear, convert
from tests.nn.layers import half, inputs_for, random_experts, random_linear, relative
from tests.nn.tiny_models import convert_with_twin, tiny


def noise(t):
    return torch.randn(t.shape).to(t.dtype)


def assign(name):
    return lambda t: setattr(t, name, noise(t))


def add_to_data(t):
    t.data += noise(t)


# Each takes a tensor. Those that return one may return an alias of it, which later steps then use.
OPERATIONS = {
    "data": lambda t: t.data,
    "detach": lambda t: t.detach(),
    "mT": lambda t: t.mT,
    "row": lambda t: t[1],
    "columns": lambda t: t[..., 3::2],
    "view": lambda t: t.view(-1),
    "reshape": lambda t: t.reshape(2, -1),
    "flatten": lambda t: t.flatten(),
    "contiguous": lambda t: t.contiguous(),
    "chunk": lambda t: t.chunk(2)[1],
    "unbind": lambda t: t.unbind(-1)[2],
    "diagonal": lambda t: t.diagonal(),
    "expand": lambda t: t[None].expand(2, *t.shape)[1],
    "as_strided": lambda t: t.as_strided((4, 2), (3, 1)),
    "bits": lambda t: t.view(torch.int16).bitwise_xor_(1).view(t.dtype),
    "same dtype": lambda t: t.to(t.dtype),
    "cpu": lambda t: t.cpu(),
    "parameter": lambda t: nn.Parameter(t, False),
    "clone": lambda t: t.clone(),
    "deepcopy": copy.deepcopy,
    "float": lambda t: t.float(),
    "gather": lambda t: t[[0, 1]],
    "arithmetic": lambda t: 2 * t - t.abs(),
    "cat": lambda t: torch.cat([t, t]),
    "product": lambda t: t @ noise(t).mT,
    "list": lambda t: torch.tensor(t.tolist()),
    "numpy": lambda t: t.view(torch.int16).numpy().fill(0),
    "dlpack": lambda t: torch.from_dlpack(t).zero_().sum(),
    "zero_": lambda t: t.zero_(),
    "halve": lambda t: t.div_(2),
    "neg_": lambda t: t.neg_(),
    "mul_": lambda t: t.mul_(1.1),
    "+=": lambda t: operator.iadd(t, noise(t)),
    "data +=": add_to_data,
    "data =": assign("data"),
    "cast data": lambda t: setattr(t, "data", t.data.half()),
    "setitem": lambda t: operator.setitem(t, 0, 0.3),
    "masked": lambda t: operator.setitem(t, t > 0.1, 0),
    "copy_": lambda t: t.copy_(noise(t)),
    "from itself": lambda t: t[0].copy_(t[1]),
    "out=": lambda t: torch.add(noise(t), 1, out=t),
    "foreach": lambda t: torch._foreach_mul_([t], 3),
    "init": nn.init.normal_,
    "clamp_": lambda t: t.clamp_(-0.05, 0.05),
    "index_add_": lambda t: t.index_add_(0, torch.tensor([1]), noise(t[:1])),
    "transpose_": lambda t: t.transpose_(0, -1),
    "as data": lambda t: (setattr(other := torch.empty(0), "data", t.data), other.clone())[1],
    "itself as data": lambda t: (setattr(other := torch.empty(0), "data", t), other.clone())[1],
    "set_": lambda t: t.set_(noise(t)),
}
MAY_RAISE = {"numpy", "dlpack", "transpose_", "set_", "itself as data"}


def makes_sense(operation, tensor):
    try:
        operation(copy.deepcopy(tensor))
    except (RuntimeError, IndexError, TypeError, ValueError):
        return False
    return True


def layer_and_twin(kind):
    if kind == "experts":
        pair = convert_with_twin(tiny("gpt_oss", num_hidden_layers=1))
        return *(each.model.layers[0].mlp.experts for each in pair), "gate_up_proj"
    layer, twin = random_linear(8, 64, rotation=32 if kind == "rotated" else None), nn.Linear(64, 8)
    twin.weight, twin.bias = nn.Parameter(layer.weight.dequantize(torch.bfloat16)), layer.bias
    return layer, twin, "weight"


@pytest.mark.parametrize("kind, runs", [("plain", 250), ("rotated", 100), ("experts", 25)])
@torch.no_grad()
def test_random_operations_agree_with_a_float_twin_or_raise(kind, runs):
    *originals, name = layer_and_twin(kind)
    inputs, agreed, still_packed = inputs_for(originals[0]), Counter(), 0
    if kind == "experts":
        inputs[1:] = inputs[1].clamp(0, 3), inputs[2].bfloat16()
    for seed in range(runs):
        chance, (layer, twin) = random.Random(seed), copy.deepcopy(originals)
        pairs, history = [(getattr(layer, name), getattr(twin.requires_grad_(False), name))], [seed]
        for step in range(6):
            label, index = chance.choice(list(OPERATIONS)), chance.randrange(len(pairs))
            history.append((label, index))
            ours, theirs = pairs[index]
            if label == "cast data" and kind == "rotated":
                continue  # its values are irrational, so a cast rounds them afresh and not from bf16
            if not makes_sense(OPERATIONS[label], theirs):
                continue
            try:
                torch.manual_seed(step)
                result = OPERATIONS[label](ours)
            except (RuntimeError, BufferError, ValueError):
                assert label in MAY_RAISE, history
                expected = None  # and nothing may have changed
            else:
                torch.manual_seed(step)
                expected = OPERATIONS[label](theirs)
            agreed[label] += 1
            if isinstance(expected, torch.Tensor):
                pairs.append((result, expected))
            for mine, other in [*pairs, (getattr(layer, name), getattr(twin, name))]:
                exactly = {"rtol": 0, "atol": 0, "equal_nan": True, "msg": str(history)}
                torch.testing.assert_close(torch.clone(mine), other, **exactly)
        still_packed += isinstance(layer, MXFP4Linear | MXFP4Experts)
        if getattr(twin, name).dtype == torch.bfloat16 and getattr(twin, name).is_contiguous():
            ours, theirs = layer(*inputs).float(), twin(*inputs).float()
            assert (ours - theirs).norm() <= 0.02 * theirs.norm(), history
    assert 0 < still_packed < runs
    assert kind != "plain" or agreed.keys() >= OPERATIONS.keys() - MAY_RAISE


@pytest.mark.parametrize("rotation", [None, 32])
def test_a_write_that_mxfp4_holds_keeps_the_layer_and_its_addresses(rotation, layout):
    layer = random_linear(rotation=rotation)
    expected, addresses = layer.weight.dequantize(), [each.data_ptr() for each in layer.buffers()]
    layer.weight[0].zero_()
    layer.weight.data.mul_(2)
    expected[0] = 0
    assert torch.equal(layer.weight.dequantize(), 2 * expected)
    assert type(layer) is MXFP4Linear and [each.data_ptr() for each in layer.buffers()] == addresses


def test_any_other_write_leaves_an_ordinary_layer_with_its_hooks():
    layer, x, calls = random_linear(), half(3, 96), []
    layer.register_forward_hook(lambda *_: calls.append(1))
    expected = layer.weight * 1.1
    layer.weight.mul_(1.1)
    assert (type(layer), type(layer.weight), layer.in_features) == (nn.Linear, nn.Parameter, 96)
    assert list(layer.state_dict()) == ["weight", "bias"] and not list(layer.buffers())
    assert torch.equal(layer(x), nn.functional.linear(x, expected, layer.bias)) and calls


def test_a_layer_that_cannot_be_floats_refuses_and_stays_as_it_was():
    experts, sharded = random_experts(), random_linear()
    sharded.collective = lambda compute, x: compute(x)
    for layer, weight in (experts, experts.down_proj), (sharded, sharded.weight):
        before = weight * 1
        for change in lambda w: w.mul_(1.1), assign("data"), lambda w: w.requires_grad_():
            with pytest.raises(RuntimeError, match="cannot turn to floats"):
                change(weight)
        assert torch.equal(weight, before) and weight._store.layer is layer


@pytest.mark.parametrize(
    "ask", [nn.Module.requires_grad_, lambda m: setattr(m[0].weight, "requires_grad", True)]
)
def test_a_weight_that_is_asked_to_train_does(ask):
    model, x = nn.Sequential(random_linear()), half(3, 96)
    optimizer, before = torch.optim.SGD(model.parameters(), lr=0.1), model[0].weight * 1
    ask(model)
    model(x).sum().backward()
    optimizer.step()
    torch.testing.assert_close(model[0].weight, before - 0.1 * x.sum(0), rtol=0.02, atol=0.01)


def test_it_has_the_members_of_an_mxfp4_tensor(layout):
    layer, other, x = random_linear(rotation=32), random_linear(rotation=32), half(3, 96)
    weight, packed = layer.weight, layer.weight.packed
    assert isinstance(weight, nn.Parameter) and dict(layer.named_parameters())["weight"] is weight
    assert (weight.layout, weight.rotation, weight.nbytes, weight.spec) == (
        layout,
        32,
        packed.nbytes,
        packed.spec,
    )
    assert all(map(torch.equal, weight.to_packed(), packed.to_packed()))
    file = io.BytesIO()
    torch.save(weight, file)
    saved = torch.load(io.BytesIO(file.getvalue()))
    for each in (
        weight,
        weight.clone(),
        weight.to("cpu"),
        weight.prepare(),
        weight.with_layout("plain"),
        saved,
    ):
        assert torch.equal(fp4gemm.linear(x, each), fp4gemm.linear(x, packed))
    assert weight.to("meta").packed.device.type == "meta"
    other.weight.copy_(packed)
    assert torch.equal(other.weight, weight) and torch.equal(MXFP4Linear(weight).weight, weight)


def test_whatever_takes_the_weights_place_is_used():
    class Doubled(nn.Module):
        def forward(self, weight):
            return 2 * weight

    layer, x = random_linear(bias=False), half(3, 96)
    before = layer(x)
    assert relative(torch.func.functional_call(layer, {"weight": 3 * layer.weight}, x), 3 * before) < 0.01
    parametrize.register_parametrization(layer, "weight", Doubled())
    assert relative(layer(x), 2 * before) < 0.01
    assert relative(torch.compile(layer, backend="eager")(x), 2 * before) < 0.01
    parametrize.remove_parametrizations(layer, "weight", leave_parametrized=False)
    assert type(layer) is MXFP4Linear and torch.equal(layer(x), before)
    assert not prune.l1_unstructured(layer, "weight", 1.0)(x).any()


def test_another_tensor_takes_its_values_as_data_or_refuses():
    other = nn.Parameter(half(40, 96))
    weight = random_linear().weight
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        other.data = weight
    for values in weight.data, weight.data[:], weight.clone():
        other.data = values
        assert torch.equal(other, weight)


@pytest.mark.parametrize("rotation", [None, 32])
def test_casting_every_parameter_keeps_it_packed(rotation):
    layer = random_linear(rotation=rotation)
    for parameter in layer.parameters():
        parameter.data = parameter.data.float()
    assert (type(layer), layer.weight.dtype) == (MXFP4Linear, torch.float32) and layer.runs_packed()


def test_accelerate_sets_and_moves_it():
    from accelerate.utils import set_module_tensor_to_device

    layer, values = random_linear(), half(40, 96)
    set_module_tensor_to_device(layer, "weight", "cpu", values)
    assert torch.equal(layer.state_dict()["weight"], values)
    layer = random_linear(bias=False)
    set_module_tensor_to_device(layer, "weight", "meta")
    assert layer.state_dict()["weight_blocks"].is_meta and all(each.is_meta for each in layer.buffers())


def test_data_parallel_finds_its_values_in_memory_and_runs_the_copy_packed():
    layer, x = random_linear(precision="a4w4"), half(3, 96)
    flat = torch._utils._flatten_dense_tensors([layer.weight])
    assert (
        ctypes.string_at(flat.data_ptr(), 2 * flat.numel())
        == (layer.weight * 1).view(torch.uint8).numpy().tobytes()
    )
    replica = layer._replicate_for_data_parallel()
    replica.weight, replica.bias = flat.view(40, 96) * 1, layer.bias * 1
    assert torch.equal(replica(x), layer(x))


def test_an_exported_model_that_reads_its_weight_is_saved_and_opened(tmp_path):
    class Reads(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = convert(nn.Linear(96, 40, dtype=torch.bfloat16))

        def forward(self, x):
            return self.layer(x.to(self.layer.weight.dtype)) + x @ self.layer.weight.T

    model, x = Reads(), half(3, 96)
    assert torch.equal(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))
    for each, strict in (model.layer, False), (model.layer, True), (model, False):
        torch.export.save(torch.export.export(each, (x,), strict=strict), tmp_path / "model.pt2")
        assert torch.equal(torch.export.load(tmp_path / "model.pt2").module()(x), each(x))
