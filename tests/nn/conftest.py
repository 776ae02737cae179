import pytest

from fp4gemm.format.layouts import PREPARED_LAYOUTS


@pytest.fixture(params=["plain", "aiter", "hopper"])
def layout(request, monkeypatch):
    """Makes the CPU prepare weights as a GPU does. The torch route reads every layout."""
    monkeypatch.setitem(PREPARED_LAYOUTS, "cpu", request.param)
    return request.param
