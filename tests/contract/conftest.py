import gc

import pytest
import torch


@pytest.fixture
def route(request):
    """One of tests.contract.routes.RUNNERS, inside the simulator if that is where it runs."""
    with request.param.running():
        yield request.param


@pytest.fixture
def gives_memory_back():
    """For tests that take gigabytes of a GPU that other test processes share."""
    yield
    gc.collect()
    torch.cuda.empty_cache()
