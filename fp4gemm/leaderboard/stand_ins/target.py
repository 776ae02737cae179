"""Which architecture runs a device's tensors."""

from typing import Any

import triton


def active_triton_driver() -> Any:
    # Not `driver.active`, which raises where there is no GPU.
    return triton.runtime.driver._active
