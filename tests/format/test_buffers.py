"""What an engine does with a weight: it keeps the buffers, wraps them for each call, and refills them."""

import pytest
import torch

import fp4gemm
from fp4gemm import MXFP4Tensor
from fp4gemm.format.layouts import LAYOUTS


def weight(*shape, **options):
    return fp4gemm.quantize(torch.randn(shape or (48, 192)), **options)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_buffers_are_wrapped_with_no_copy(layout):
    w = weight(3, 40, 96, rotation=32).with_layout(layout)
    data, scales = (torch.nn.Parameter(part, requires_grad=False) for part in (w.data, w.scales))
    wrapped = MXFP4Tensor.from_buffers(data, scales, w.spec)
    assert wrapped.data is data and wrapped.scales is scales
    assert torch.equal(wrapped.dequantize(), w.dequantize())


def test_wrapping_traces():
    w, x = weight().prepare(), torch.randn(3, 192).bfloat16()
    spec = w.spec

    @torch.compile(fullgraph=True, backend="eager")
    def layer(x, data, scales):
        return fp4gemm.linear(x, MXFP4Tensor.from_buffers(data, scales, spec))

    assert torch.equal(layer(x, w.data, w.scales), fp4gemm.linear(x, w))


def test_buffers_that_kernels_would_misread_are_refused():
    plain = weight()
    w = plain.with_layout("hopper")
    with pytest.raises(
        ValueError, match=r"data is a torch.uint8 tensor of shape \[48, 96\]; this spec needs"
    ):
        MXFP4Tensor.from_buffers(plain.data, plain.scales, w.spec)
    with pytest.raises(ValueError, match=r"scales is a torch\.int8"):
        MXFP4Tensor.from_buffers(w.data, w.scales.view(torch.int8), w.spec)
    with pytest.raises(ValueError, match="data must be contiguous"):
        MXFP4Tensor.from_buffers(w.data.new_empty(w.data.numel() + 1)[1:].view_as(w.data), w.scales, w.spec)
    with pytest.raises(ValueError, match="must be together"):
        MXFP4Tensor.from_buffers(w.data, w.scales.to("meta"), w.spec)
    with pytest.raises(TypeError, match="spec is 'hopper'"):
        MXFP4Tensor.from_buffers(w.data, w.scales, "hopper")


@pytest.mark.parametrize("source_layout", LAYOUTS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_weight_is_refilled_in_place(layout, source_layout):
    w, new = weight(3, 40, 96).with_layout(layout), weight(3, 40, 96).with_layout(source_layout)
    addresses = w.data.data_ptr(), w.scales.data_ptr()
    assert w.copy_(new) is w
    assert (w.data.data_ptr(), w.scales.data_ptr()) == addresses
    assert torch.equal(w.dequantize(), new.dequantize())


def test_aiters_scales_are_refilled_whatever_their_padding():
    data, scales = weight().to_aiter()
    short, long = MXFP4Tensor.from_aiter(data, scales[:64].clone()), weight().with_layout("aiter")
    for w in short, long:
        new = MXFP4Tensor.from_aiter(data.flip(0), scales[:96].roll(1))
        assert torch.equal(w.copy_(new).dequantize(), new.dequantize())


@pytest.mark.parametrize("other", [{"shape": (48, 96)}, {"shape": (1, 48, 192)}, {"rotation": 32}])
def test_another_kind_of_weight_is_refused_and_changes_nothing(other):
    w = weight()
    before = w.dequantize()
    with pytest.raises(ValueError, match="must have the shape and rotation of"):
        w.copy_(weight(*other.get("shape", ()), rotation=other.get("rotation")))
    with pytest.raises(TypeError, match="must be an MXFP4Tensor"):
        w.copy_(before)
    assert torch.equal(w.dequantize(), before)


@pytest.mark.gpu
def test_a_captured_graph_sees_the_refilled_weight():
    w, new, x = weight().to("cuda").prepare(), weight(), torch.randn(4, 192).bfloat16().cuda()
    expected = fp4gemm.linear(x, new.to("cuda").prepare())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = fp4gemm.linear(x, w)
    w.copy_(new)
    graph.replay()
    assert torch.equal(y, expected)
