from contextlib import nullcontext

import pytest

import fp4gemm


@pytest.fixture(
    params=[pytest.param("cpu", marks=pytest.mark.sim), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def device(request):
    """On the CPU, the kernels are compiled for gfx950 and run in the simulator."""
    return request.param


@pytest.fixture
def running(device):
    return fp4gemm.sim.gfx950 if device == "cpu" else nullcontext
