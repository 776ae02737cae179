"""Which architecture runs a device's tensors."""

import functools
import importlib.util
import sys
from dataclasses import dataclass, replace
from importlib import metadata
from typing import Any

import torch


@dataclass(frozen=True)
class Target:
    """`arch` is "cpu", an AMD name such as "gfx950", or an NVIDIA one such as "sm_90"."""

    arch: str
    compute_units: int = 1
    shared_bytes: int = 0  # for one block, or 0 for whatever the architecture usually has
    # (name, why) of each dependency known to be missing. One counts as present until a route needs it.
    missing: tuple[tuple[str, str], ...] = ()

    def lacking(self, dependency: str, why: str) -> "Target":
        return replace(self, missing=(*self.missing, (dependency, why)))


@functools.cache
def has_triton() -> bool:
    """sm_90's own routes run without it."""
    return importlib.util.find_spec("triton") is not None


def installed_version(*distributions: str) -> str | None:
    """The version of the first of these that is installed."""
    for name in distributions:
        for found in metadata.distributions(name=name):
            return found.version
    return None


@functools.cache
def triton_version() -> str | None:
    """Without importing it."""
    return installed_version("triton", "triton-rocm", "pytorch-triton-rocm", "pytorch-triton")


def active_triton_driver() -> Any:
    """Triton's driver if it has one already. Asking Triton to make one raises where there is no GPU."""
    module = sys.modules.get("triton.runtime.driver")
    return getattr(getattr(module, "driver", None), "_active", None)


def target_of(device: torch.device) -> Target:
    if device.type == "cuda":
        return _gpu_target(torch.cuda.current_device() if device.index is None else device.index)
    driver = active_triton_driver()
    if driver is not None and driver.get_active_torch_device() == device:
        claimed = driver.get_current_target()
        if claimed.backend == "hip":
            chip = driver.utils.get_device_properties(driver.get_current_device())
            return Target(claimed.arch, chip["multiprocessor_count"])
    return Target("cpu")


@functools.cache
def _gpu_target(index: int) -> Target:
    gpu: Any = torch.cuda.get_device_properties(index)
    arch = gpu.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    shared_bytes = gpu.shared_memory_per_block if torch.version.hip else gpu.shared_memory_per_block_optin
    return Target(arch, gpu.multi_processor_count, shared_bytes)
