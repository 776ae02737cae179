"""Ways to leave a call only part of the GPU, and a call of each route that would fill it."""

import functools
from contextlib import contextmanager

import torch
from cuda.bindings import driver

from fp4gemm import Choice, LinearProblem, MoeProblem
from fp4gemm.backends.sm90.compiler import _run_nvrtc, checked
from fp4gemm.backends.sm90.geometry.chip import shared_limit

CALLS = {
    "direct": (LinearProblem(32, 8192, 1024, layout="hopper"), "direct"),
    "split_k": (LinearProblem(16, 4096, 14336, layout="hopper"), "split_k"),
    "two_pass": (LinearProblem(2048, 4096, 4096, layout="hopper"), "two_pass"),
    "two_pass, K split": (LinearProblem(256, 4096, 14336, layout="hopper"), "two_pass"),
    "one_pass": (LinearProblem(2048, 4096, 4096, "a16w4", layout="hopper"), "one_pass"),
    "per_slot": (MoeProblem(1, 768, 2048, 32, 8, layout="hopper"), "per_slot"),
    "sums": (MoeProblem(64, 768, 2048, 32, 8, layout="hopper"), Choice("two_stage", {"down": "sums"})),
    "rows": (MoeProblem(1024, 2880, 2880, 32, 4, layout="hopper"), Choice("two_stage", {"down": "rows"})),
    # The shipped rows of these overlap their launches, and the second has joint sums.
    "overlap": (MoeProblem(512, 512, 7168, 33, 9, layout="hopper"), None),
    "joint sums": (MoeProblem(512, 2048, 7168, 33, 9, layout="hopper"), None),
}
# It spins, as a collective that waits for another GPU does. Polling host memory would slow every launch.
_HOLDER = b"""
extern "C" __global__ void hold(volatile int* flags, volatile int* released) {
  flags[1 + blockIdx.x] = 1;
  const long long began = clock64();
  while (!*released) {
    if (clock64() - began > 6000000000) { flags[0] = 1; return; }
  }
}
"""


@functools.cache
def _holder():
    module = checked(driver.cuModuleLoadData(_run_nvrtc("hold", _HOLDER, {"config.h": b""})))
    function = checked(driver.cuModuleGetFunction(module, b"hold"))
    most_shared = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(driver.cuFuncSetAttribute(function, most_shared, shared_limit(1)))
    return function


@contextmanager
def held_sms(count):
    """Another stream's kernel fills that many SMs until the block ends. It fails if that takes about 3 s.

    Nothing in the block may wait for the whole device, as loading a kernel does.
    """
    flags, stream = torch.zeros(1 + count, dtype=torch.int32, pin_memory=True), torch.cuda.Stream()
    released = torch.zeros(1, dtype=torch.int32, device="cuda")
    torch.cuda.synchronize()
    addresses = torch.tensor([flags.data_ptr(), released.data_ptr()])
    arguments = torch.tensor([each.data_ptr() for each in addresses])
    grid, block = (count, 1, 1), (32, 1, 1)
    checked(
        driver.cuLaunchKernel(
            _holder(), *grid, *block, shared_limit(1), stream.cuda_stream, arguments.data_ptr(), 0
        )
    )
    while not (flags[1:].all() or stream.query()):
        continue
    try:
        yield
    finally:
        released.copy_(torch.ones(1, dtype=torch.int32))
        stream.synchronize()
    assert not flags[0], "the work waited for the held SMs"


@contextmanager
def green_stream(sms):
    """A stream whose kernels get only that many SMs."""
    device, kind = (
        checked(driver.cuDeviceGet(torch.cuda.current_device())),
        driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM,
    )
    whole = checked(driver.cuDeviceGetDevResource(device, kind))
    parts, _, _ = checked(driver.cuDevSmResourceSplitByCount(1, whole, 0, sms))
    description = checked(driver.cuDevResourceGenerateDesc(parts[:1], 1))
    context = checked(
        driver.cuGreenCtxCreate(
            description, device, driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
        )
    )
    assert checked(driver.cuGreenCtxGetDevResource(context, kind)).sm.smCount == sms
    stream = checked(driver.cuGreenCtxStreamCreate(context, driver.CUstream_flags.CU_STREAM_NON_BLOCKING, 0))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.ExternalStream(int(stream))):
        yield
        torch.cuda.current_stream().synchronize()
