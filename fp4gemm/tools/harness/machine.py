"""What a measurement was made on."""

import torch

from fp4gemm.target import Target, target_of, triton_version


def default_device() -> torch.device:
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def gpu_target(command: str) -> Target:
    if not torch.cuda.is_available():
        raise ValueError(f"{command} times kernels on a GPU, and torch {torch.__version__} finds none here")
    return target_of(default_device())


def describe_machine() -> dict[str, str]:
    """The GPU and the versions, as a measured row holds them."""
    return {
        "gpu": torch.cuda.get_device_name(0).removeprefix("NVIDIA ").removeprefix("AMD Instinct "),
        "versions": f"torch {torch.__version__} triton {triton_version()}",
    }
