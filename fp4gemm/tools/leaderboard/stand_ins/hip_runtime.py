"""The runner has ROCm, and torch's own launch keeps to the server's rules."""

from typing import Any

import torch


def launcher_of(kernel: Any, device: torch.device) -> Any:
    return kernel
