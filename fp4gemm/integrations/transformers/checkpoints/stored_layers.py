"""How each format stores one matrix, and how it names each expert's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fp4gemm.format.layouts import ceil_div
from fp4gemm.format.rounding import BLOCK
from fp4gemm.format.tensor import describe
from fp4gemm.integrations.transformers.checkpoints.schemes import Setting
from fp4gemm.nn.fused_experts import EXPERT_NAMINGS

CODES_KEY = {"compressed-tensors": "weight_packed", "quark": "weight", "deepseek": "weight"}
_SCALES_KEYS = {
    "quark": ["weight_scale", "weight_quantizer.scale"],
    "deepseek": ["scale", "weight_scale_inv", "weight_scale"],
}
# One expert's projections: those that make up the first bank, then down.
SEPARATE, NUMBERED = EXPERT_NAMINGS[:2]
FUSED, UNGATED = ("gate_up_proj", "down_proj"), ("up_proj", "down_proj")

_CODES = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
_SCALES = (torch.uint8, torch.float8_e8m0fnu)
_FP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)


class Unused(NamedTuple):
    """What a checkpoint holds beyond the model's class, such as an MTP layer. It is saved again."""

    floats: dict[str, Tensor]
    matrices: dict[str, tuple[Setting, Tensor, Tensor]]  # with their codes and scales


@dataclass(frozen=True)
class StoredMatrix:
    """A quantised matrix, or one of GPT-OSS's banks: its name, and the keys that its tensors should have."""

    name: str
    codes: str
    scales: str
    is_fp8: bool = False

    def packed(
        self, tensors: Mapping[str, Tensor], shape: Sequence[int] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Plain codes and scales, checked against the [..., N, K] that the model needs, or each other."""
        for key in (self.codes, self.scales):
            if key not in tensors:
                raise ValueError(f"the tensor {key} is missing")
        codes, scales = tensors[self.codes], tensors[self.scales]
        *rows, k = shape or (*scales.shape[:-1], BLOCK * sum(scales.shape[-1:]))
        in_blocks = self.codes.endswith("_blocks")
        for key, dtypes, needed in (
            (self.scales, _SCALES, [*rows, k // BLOCK]),
            (self.codes, _CODES, [*rows, k // BLOCK, BLOCK // 2] if in_blocks else [*rows, k // 2]),
        ):
            if tensors[key].dtype not in dtypes or list(tensors[key].shape) != needed or k % BLOCK:
                raise ValueError(
                    f"{key} is {describe(tensors[key])}; this model needs MXFP4 bytes of shape {needed}"
                )
        return codes.view(torch.uint8).flatten(len(rows)), scales.view(torch.uint8)

    def expanded(self, tensors: Mapping[str, Tensor], block: Sequence[int] | None) -> Tensor:
        """An FP8 matrix in fp32. It may have a scale for all of it, for each row, or for each block."""
        values, scales = tensors[self.codes].float(), tensors[self.scales]
        scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
        scales = scales.reshape(-1, 1) if scales.dim() < 2 else scales
        counts = tuple(scales.shape[-2:])
        n, k = values.shape[-2:]
        # Blocks of many sizes give the same counts, so the size is never worked out from them.
        sizes = [*([block] if block else [(1, BLOCK)]), (n, k), (1, k)]
        fitting = next((each for each in sizes if tuple(map(ceil_div, (n, k), each)) == counts), None)
        if fitting is None:
            stated = f"blocks of {list(block)}" if block else "a config that states no block size"
            raise ValueError(
                f"{self.scales} has shape {list(counts)}, which does not fit {[n, k]} with {stated}"
            )
        for dim, size in zip((-2, -1), fitting, strict=True):
            scales = scales.repeat_interleave(size, dim).narrow(dim, 0, values.shape[dim])
        return values.mul_(scales)


def find_matrices(format: str, tensors: Mapping[str, Tensor]) -> dict[str, StoredMatrix]:
    """Every quantised matrix of which any part is there, by the key that it would have in floats."""
    found = {}
    for key, tensor in tensors.items():
        if format == "gpt-oss":
            name, _, part = key.rpartition("_")
            if part in ("blocks", "scales") and name.endswith(FUSED):
                found[name] = StoredMatrix(name.rpartition(".")[0], f"{name}_blocks", f"{name}_scales")
            continue
        name, _, part = key.rpartition(".")
        is_codes = part in ("weight", "weight_packed") and tensor.dtype in (*_CODES, *_FP8)
        if is_codes or part == "weight_scale":
            found[f"{name}.weight"] = matrix_named(format, name, tensors)
    return found


def matrix_named(format: str, name: str, tensors: Mapping[str, Tensor]) -> StoredMatrix:
    is_fp8 = f"{name}.weight" in tensors and tensors[f"{name}.weight"].dtype in _FP8
    scales = [f"{name}.{each}" for each in _SCALES_KEYS.get(format, ["weight_scale"])]
    codes = f"{name}.{'weight' if is_fp8 else CODES_KEY[format]}"
    return StoredMatrix(name, codes, next((key for key in scales if key in tensors), scales[0]), is_fp8)
