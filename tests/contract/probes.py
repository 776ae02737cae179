"""Ways to watch a call from outside: what it allocates and compiles, and what lies round its buffers."""

import sys
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch.overrides import TorchFunctionMode

from fp4gemm import MXFP4Tensor
from fp4gemm.backends.gfx950.kernels.hip_quantizer import _load_hip_quantizer

GUARD_BYTES = 4096


class Allocations(TorchFunctionMode):
    """Records the size of each new tensor, and fills the uninitialised ones with `junk`."""

    def __init__(self, junk=None):
        super().__init__()
        self.junk = junk
        self.sizes = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            storage = result.untyped_storage()
            if not any(isinstance(arg, torch.Tensor) and arg.untyped_storage() is storage for arg in args):
                self.sizes.append(storage.nbytes())
                if self.junk is not None and "empty" in func.__name__:
                    storage.fill_(self.junk)
        return result


@contextmanager
def forbid_compiling():
    from triton import knobs

    def misses():
        hopper = sys.modules.get("fp4gemm.backends.sm90.compiler")
        return _load_hip_quantizer.cache_info().misses, hopper and hopper.compile_cubin.cache_info().misses

    def refuse(*, src, **_):
        raise AssertionError(f"Triton was asked for a new kernel: {src.name}")

    before = misses()
    with knobs.compilation.scope():
        knobs.compilation.listener = refuse
        yield
    assert misses() == before, "NVRTC or hiprtc was asked for a new kernel"


def guarded(value, shift=0):
    """A copy in the middle of a buffer of 0xFF, which is NaN in every format here, `shift` items off line."""
    if isinstance(value, MXFP4Tensor):
        return replace(value, data=guarded(value.data), scales=guarded(value.scales))
    start = GUARD_BYTES + shift * value.itemsize
    buffer = torch.full((start + value.nbytes + GUARD_BYTES,), 0xFF, dtype=torch.uint8, device=value.device)
    return buffer[start:-GUARD_BYTES].view(value.dtype).view(value.shape).copy_(value)


def guards_are_intact(tensor):
    buffer = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    return bool((buffer[:GUARD_BYTES] == 0xFF).all() and (buffer[-GUARD_BYTES:] == 0xFF).all())


def strided(tensor):
    """The same values in every other element of a buffer."""
    return torch.stack([tensor, torch.full_like(tensor, -1)], -1)[..., 0]


def same_bits(first, second):
    first, second = (tensor.cpu().contiguous().view(torch.uint8) for tensor in (first, second))
    return torch.equal(first, second)


def captured(call):
    """A graph of `call`, warmed up as torch asks, and the tensor that each replay writes."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        call()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result
