"""The golden files as the boards' input tuples."""

import torch

from fp4gemm import MXFP4Tensor
from tests.support import golden

GOLDEN_FILES = {"gemm": ("gemm0", "gemm1", "gemm2"), "moe": ("moe0", "moe1")}
CODES, SCALES = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu


def golden_trial(name):
    """A board's tuple, and what aiter made of it."""
    arrays = golden(name)
    return (
        (_gemm_tuple(arrays), arrays["C"]) if "C" in arrays else (_moe_tuple(arrays), arrays["out_contest"])
    )


def _gemm_tuple(arrays):
    scales = arrays["B_scale_sh"].masked_fill(arrays["B_scale_sh_valid"] == 0, 255)
    return (
        arrays["A"],
        arrays.get("B"),
        arrays["B_q"].view(CODES),
        arrays["B_shuffle"].view(CODES),
        scales.view(SCALES),
    )


def _moe_tuple(arrays):
    banks = ("gate_up_weight", "down_weight")
    for bank in banks:
        if f"{bank}_shuffled" not in arrays:
            scales = arrays[f"{bank}_scale"].view(*arrays[bank].shape[:2], -1)
            arrays[f"{bank}_shuffled"] = MXFP4Tensor.from_packed(arrays[bank], scales).to_aiter()[0]
    forms = (("", CODES), ("_scale", SCALES), ("_shuffled", CODES), ("_scale_shuffled", SCALES))
    weights = [arrays[bank + suffix].view(dtype) for suffix, dtype in forms for bank in banks]
    config = {key.removeprefix("config__"): int(arrays[key]) for key in arrays if key.startswith("config__")}
    return arrays["hidden_states"], *weights, arrays["topk_weights"], arrays["topk_ids"], config
