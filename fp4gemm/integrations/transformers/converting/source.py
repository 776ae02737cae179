"""A checkpoint's tensors as floats, whether its files hold them so or in FP8 or NVFP4."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from fp4gemm.format.rounding import BLOCK, decode_blocks
from fp4gemm.format.tensor import QUANTIZABLE_DTYPES, describe
from fp4gemm.integrations.transformers.checkpoints.folders import INDEX, WEIGHTS, read_json, read_tensors
from fp4gemm.integrations.transformers.checkpoints.stored_layers import StoredMatrix
from fp4gemm.integrations.transformers.converting.source_schemes import ACCEPTED, Fp8Blocks

_NVFP4_BLOCK = 16
_FLOATS = (*QUANTIZABLE_DTYPES, torch.float64)
# They describe the source's activations and KV cache, and the result has its own precision.
_ACTIVATION_SCALE = re.compile(
    r"[._](input|output|activation|[qkv]|kv|prob_output)(_global|_quantizer)?[._](scale(_ub)?|zero_point)$"
)
_UNREADABLE = re.compile(r"\.(weight_packed|weight_g_idx|g_idx|qweight|pre_quant_scale|weight_zero_point)$")


def outlines_in(path: Path) -> dict[str, Tensor]:
    """Meta tensors, from the file's header. To map a tensor would bring some of it into memory."""
    with safe_open(path, "pt") as file:
        parts = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        by_size = sorted(parts, key=lambda key: -math.prod(parts[key].get_shape()))
        smallest = {parts[key].get_dtype(): key for key in by_size}
        dtypes = {name: file.get_tensor(key).dtype for name, key in smallest.items()}
        return {
            key: torch.empty(each.get_shape(), dtype=dtypes[each.get_dtype()], device="meta")
            for key, each in parts.items()
        }


class TensorFiles:
    """A mapped page stays in the process until its file is closed, so each read maps the files anew."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.outlines = read_tensors(folder, outlines_in)
        if (folder / WEIGHTS).is_file():
            self.file_of = dict.fromkeys(self.outlines, WEIGHTS)
        else:
            self.file_of = read_json(folder / INDEX)["weight_map"]
            self.outlines = {key: self.outlines[key] for key in self.file_of}

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        opened = cache(lambda name: safe_open(self.folder / name, "pt"))
        return {key: opened(self.file_of[key]).get_tensor(key) for key in keys}


class _Encoded(NamedTuple):
    codes: str
    scales: str
    overall: str | None = None  # NVFP4's scale for the whole tensor

    def parts(self) -> list[str]:
        return [key for key in self if key]


class Source:
    """`outlines` has each tensor as the float checkpoint would, on the meta device."""

    def __init__(
        self,
        files: TensorFiles,
        dtype: torch.dtype | None,
        fp8_blocks: Fp8Blocks | None = None,
        only: Iterable[str] | None = None,
    ) -> None:
        """`fp8_blocks` is None for a checkpoint in floats."""
        self.files, self._fp8_blocks = files, fp8_blocks
        stored = files.outlines if only is None else {key: files.outlines[key] for key in only}
        self._encoded = {} if fp8_blocks is None else dict(_find_encoded(stored))
        parts = {key for each in self._encoded.values() for key in each.parts()}
        self.outlines = {
            key: each
            for key, each in stored.items()
            if key not in parts and (fp8_blocks is None or not _ACTIVATION_SCALE.search(key))
        }
        for key, each in self.outlines.items():
            if _UNREADABLE.search(key) or (key.endswith(".weight") and each.dtype not in _FLOATS):
                raise ValueError(f"it has a tensor {key}, {describe(each)}; {ACCEPTED}")
        self.dtype = dtype if dtype in QUANTIZABLE_DTYPES else self._usual_dtype()
        for key, encoded in self._encoded.items():
            *rows, k = stored[encoded.codes].shape
            self.outlines[key] = torch.empty(
                *rows, 2 * k if encoded.overall else k, dtype=self.dtype, device="meta"
            )

    def _usual_dtype(self) -> torch.dtype:
        sizes = Counter({torch.bfloat16: 0})
        for each in self.outlines.values():
            sizes[each.dtype] += each.numel() if each.dtype in QUANTIZABLE_DTYPES else 0
        return sizes.most_common(1)[0][0]

    def read(self, keys: Iterable[str], device: torch.device | str = "cpu") -> Iterator[tuple[str, Tensor]]:
        """Each is decoded on that device, only when its turn comes."""
        wanted = {key: self._encoded[key].parts() if key in self._encoded else [key] for key in keys}
        stored = self.files.read(part for parts in wanted.values() for part in parts)
        for key, parts in wanted.items():
            tensors = {part: stored.pop(part).to(device) for part in parts}
            yield key, self._decoded(key, tensors) if key in self._encoded else tensors[key]

    def _decoded(self, key: str, tensors: dict[str, Tensor]) -> Tensor:
        encoded, outline = self._encoded[key], self.outlines[key]
        if outline.dim() == 2:
            return self._matrix(encoded, tensors).to(self.dtype)
        # A bank of experts, which in fp32 could be larger than all the rest of its block.
        bank = torch.empty_like(outline, device=tensors[encoded.codes].device)
        for index, matrix in enumerate(bank):
            own = {
                part: each[index] if each.numel() > 1 else each.reshape(()) for part, each in tensors.items()
            }
            matrix.copy_(self._matrix(encoded, own))
        return bank

    def _matrix(self, encoded: _Encoded, tensors: dict[str, Tensor]) -> Tensor:
        name = encoded.codes.rpartition(".")[0]
        if encoded.overall is None:
            assert self._fp8_blocks is not None
            matrix = StoredMatrix(name, encoded.codes, encoded.scales, is_fp8=True)
            return matrix.expanded(tensors, self._fp8_blocks(name))
        codes, scales, overall = (tensors[key] for key in encoded.parts())
        # compressed-tensors stores the reciprocal of ModelOpt's scale.
        divides = encoded.overall.endswith("global_scale")
        steps = (
            scales.float() / overall.float().reshape(())
            if divides
            else scales.float() * overall.float().reshape(())
        )
        return (_unscaled(codes).unflatten(1, (-1, _NVFP4_BLOCK)) * steps[..., None]).flatten(1)


def _unscaled(codes: Tensor) -> Tensor:
    """NVFP4's codes are MXFP4's, which the scale 127 leaves as they are."""
    whole = torch.nn.functional.pad(codes, (0, -codes.shape[1] % (BLOCK // 2)))
    ones = whole.new_full((len(whole), 2 * whole.shape[1] // BLOCK), 127)
    return decode_blocks(whole, ones, torch.float32)[:, : 2 * codes.shape[1]]


def _find_encoded(stored: Mapping[str, Tensor]) -> Iterator[tuple[str, _Encoded]]:
    """By the key that each would have in floats."""
    for key, codes in stored.items():
        weight = key.removesuffix("_packed")
        if codes.dim() not in (2, 3) or re.search(r"[._]scale(_inv)?$", key):
            continue
        if codes.is_floating_point() and codes.element_size() == 1:
            spellings = [f"{key}_{end}" for end in ("scale_inv", "scale", "weight_scale", "quantizer.scale")]
            spellings.append(f"{key.removesuffix('.weight')}.scale")
            scales = next((each for each in spellings if each in stored), None)
            if scales is None:
                raise ValueError(f"the tensor {spellings[0]} or {spellings[1]} is missing")
            yield key, _Encoded(key, scales)
        elif overall := next(
            (
                each
                for end in ("scale_2", "global_scale", "weight_scale_2")
                if (each := f"{weight}_{end}") in stored
            ),
            None,
        ):
            scales = overall.removesuffix("_2").replace("_global_scale", "_scale")
            _check_nvfp4(stored, encoded := _Encoded(key, scales, overall))
            yield weight, encoded


def _check_nvfp4(stored: Mapping[str, Any], encoded: _Encoded) -> None:
    if encoded.scales not in stored:
        raise ValueError(f"the tensor {encoded.scales} is missing")
    codes, scales, overall = (stored[key] for key in encoded.parts())
    if (
        (codes.dtype, scales.dtype) != (torch.uint8, torch.float8_e4m3fn)
        or scales.shape != (*codes.shape[:-1], 2 * codes.shape[-1] / _NVFP4_BLOCK)
        or overall.numel() not in (1, codes.shape[:-2].numel())
    ):
        raise ValueError(
            f"{encoded.codes} is {describe(codes)}, with scales that are {describe(scales)} and "
            f"{describe(overall)}; NVFP4 has an FP8 scale for each {_NVFP4_BLOCK} values, and one overall"
        )
