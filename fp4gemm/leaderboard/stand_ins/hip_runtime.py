"""The runner has ROCm, and torch's own launch keeps to the server's rules."""

from typing import Any

import torch


def why_hip_does_not_compile() -> str | None:
    return None


def launcher_of(kernel: Any, device: torch.device) -> Any:
    return kernel
