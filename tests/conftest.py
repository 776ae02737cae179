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


# Tests with these marks take minutes. Each is skipped without its option, which `make test-OPTION` passes.
OPT_IN = {"true_size": "simulates MoE layers at their true size", "rocm": "builds with ROCm's own packages"}


def pytest_addoption(parser):
    for mark, meaning in OPT_IN.items():
        parser.addoption(f"--{mark.replace('_', '-')}", action="store_true", help=f"also run what {meaning}")


def pytest_configure(config):
    for mark, meaning in OPT_IN.items():
        config.addinivalue_line("markers", f"{mark}: {meaning}")


def pytest_collection_modifyitems(config, items):
    for item in items:
        for mark in OPT_IN:
            if item.get_closest_marker(mark) and not config.getoption(mark):
                item.add_marker(pytest.mark.skip(reason=f"needs --{mark.replace('_', '-')}"))
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
