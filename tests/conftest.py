import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

os.environ.setdefault("FP4GEMM_AITER_KERNELS", str(Path(__file__).parents[1] / ".cache" / "aiter"))
os.environ.pop("FP4GEMM_ROUTES", None)
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--true-size", action="store_true", help="also simulate MoE layers at their true size")


def pytest_configure(config):
    config.addinivalue_line("markers", "true_size: takes up to minutes, and is skipped without --true-size")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("true_size") and not config.getoption("--true-size"):
            item.add_marker(pytest.mark.skip(reason="needs --true-size, as in `make test-true-size`"))
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
