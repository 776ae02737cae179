"""The text of hip/quantize.hip."""

HIP_SOURCE = ""


def read_hip_source() -> str:
    return HIP_SOURCE
