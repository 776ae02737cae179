import gc
from contextlib import nullcontext

import pytest
import torch

import fp4gemm


@pytest.fixture
def route(request):
    """One of tests.contract.routes.RUNNERS, inside the simulator if that is where it runs."""
    with fp4gemm.sim.gfx950() if request.param.place == "sim" else nullcontext():
        yield request.param


@pytest.fixture
def gives_memory_back():
    """For tests that take gigabytes of a GPU that other test processes share."""
    yield
    gc.collect()
    torch.cuda.empty_cache()
