import pytest
import torch
import triton

import fp4gemm
from fp4gemm.nn import convert, warm_up
from tests.nn.layers import inputs_for, random_experts, random_linear
from tests.nn.tiny_models import tiny
from tests.support import excess_error


@pytest.fixture
def compiled(monkeypatch):
    """Each kernel that Triton has to make or fetch from its disk cache."""
    kernels, build = [], triton.JITFunction._do_compile

    def record(kernel, *arguments):
        kernels.append(kernel.__name__)
        return build(kernel, *arguments)

    monkeypatch.setattr(triton.JITFunction, "_do_compile", record)
    return kernels


# No other test has these K, so nothing is warm already.
@pytest.mark.sim
@pytest.mark.parametrize("make", [lambda: random_linear(56, 1376), lambda: random_experts(5, 416, 32)])
def test_no_size_compiles_after_a_warm_up(make, compiled):
    with fp4gemm.sim.gfx950(execute=False, aiter=False):
        layer = make()
        warm_up(layer, *inputs_for(layer, 1), max_tokens=96)
        during = len(compiled)
        for tokens in range(1, 97):
            layer(*inputs_for(layer, tokens))
    assert during > 1 and compiled[during:] == []


@pytest.mark.sim
def test_a_module_takes_the_layout_and_kernels_of_gfx950():
    source = random_linear(56, 352)
    (x,) = inputs_for(source)
    with fp4gemm.sim.gfx950(aiter=False) as run:
        layer = random_linear(56, 352)
        layer.load_state_dict(source.state_dict())
        y = layer(x)
    assert layer.weight.layout == "aiter" and run.launches
    assert excess_error(y, x.double() @ source.weight.dequantize(torch.float64).T + source.bias) < 1e-3


def test_a_transformers_model_is_its_own_example(monkeypatch):
    model, warmed = convert(tiny("deepseek_v3", torch.float16)), []
    experts = model.model.layers[1].mlp.experts
    compute = experts.compute
    monkeypatch.setattr(experts, "compute", lambda *inputs: warmed.append(inputs) or compute(*inputs))
    warm_up(model, max_tokens=4)
    example, replayed = ([(tensor.dtype, tensor.shape[1:]) for tensor in inputs] for inputs in warmed)
    assert replayed == example
    assert not experts._forward_pre_hooks


def test_only_experts_need_an_example():
    warm_up(torch.nn.Sequential(random_linear()).half(), max_tokens=2)
    with pytest.raises(ValueError, match="example inputs that reach 0"):
        warm_up(torch.nn.Sequential(random_experts()))
    with pytest.raises(ValueError, match="max_tokens is 0"):
        warm_up(random_linear(), max_tokens=0)
