"""How each format names and arranges the tensors of one layer, in both directions."""

from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from fp4gemm.format.rounding import BLOCK
from fp4gemm.format.tensor import MXFP4Tensor, describe
from fp4gemm.nn.fused_experts import deinterleave, interleave
from fp4gemm.nn.modules import MXFP4Experts, MXFP4Linear

CODES_KEY = {"compressed-tensors": "weight_packed", "quark": "weight"}
# One expert's projections: those that make up gate_up, then down. Mixtral's family numbers them.
SEPARATE, NUMBERED, FUSED = (
    ("gate_proj", "up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("gate_up_proj", "down_proj"),
)


class Parts(NamedTuple):
    """A matrix or a bank, with rows along the dimension that its bias has last."""

    data: Tensor
    scales: Tensor
    bias: Tensor | None

    def weight(self, device: torch.device) -> MXFP4Tensor:
        return MXFP4Tensor.from_packed(self.data.to(device), self.scales.to(device))

    def each(self, change: Callable[[Tensor], Tensor]) -> "Parts":
        return Parts(change(self.data), change(self.scales), None if self.bias is None else change(self.bias))


class Reader:
    """Takes layers out of a checkpoint's tensors. What is left over is the rest of the model."""

    def __init__(self, format: str, tensors: dict[str, Tensor], stored_keys: dict[str, str]) -> None:
        self.format, self.tensors, self.stored_keys = format, tensors, stored_keys

    def get(self, key: str) -> Tensor | None:
        return self.tensors.get(self.stored_keys.get(key, key))

    def holds(self, name: str) -> bool:
        """Whether the linear layer or projection with that name is stored in MXFP4, if only in part."""
        if self.format == "gpt-oss":
            return False
        codes = self.get(f"{name}.{CODES_KEY[self.format]}")
        return self.get(f"{name}.weight_scale") is not None or (
            codes is not None and codes.dtype == torch.uint8
        )

    def projections(self, name: str, experts: int) -> list[str]:
        """The names that these experts' MXFP4 projections are stored under; none if they are in floats."""
        if self.format == "gpt-oss":
            keys = [f"{name}.{projection}_{part}" for projection in FUSED for part in ("blocks", "scales")]
            return [name] if any(self.get(key) is not None for key in keys) else []
        for naming in (FUSED, NUMBERED, SEPARATE):
            telling = naming if naming is not FUSED else naming[:1]
            if any(self.holds(f"{name}.{e}.{each}") for e in range(experts) for each in telling):
                return projection_names(name, experts, naming)
        return []

    def linear(self, name: str, n: int, k: int, biased: bool) -> Parts:
        return Parts(
            self._take(f"{name}.{CODES_KEY[self.format]}", (n, k // 2), torch.float4_e2m1fn_x2),
            self._take(f"{name}.weight_scale", (n, k // BLOCK), torch.float8_e8m0fnu),
            self._take(f"{name}.bias", (n,)) if biased else None,
        )

    def experts(
        self, projections: list[str], down_shape: Sequence[int], biased: bool, interleaved: bool
    ) -> tuple[Parts, Parts]:
        """gate_up, with its gate rows first, and down. `interleaved` is the model's own order of the rows."""
        experts, hidden, inter = down_shape
        if self.format == "gpt-oss":
            gate_up = self._bank(f"{projections[0]}.gate_up_proj", (experts, 2 * inter, hidden), biased)
            down = self._bank(f"{projections[0]}.down_proj", (experts, hidden, inter), biased)
            return gate_up.each(deinterleave) if interleaved else gate_up, down
        fused = len(projections) == len(FUSED) * experts
        downs = projections[1::2] if fused else projections[2::3]
        rows, others = 2 * inter if fused else inter, [name for name in projections if name not in downs]
        gate_up = _join([self.linear(name, rows, hidden, biased) for name in others], experts)
        down = _join([self.linear(name, hidden, inter, biased) for name in downs], experts)
        return gate_up.each(deinterleave) if interleaved and fused else gate_up, down

    def _bank(self, name: str, shape: tuple[int, int, int], biased: bool) -> Parts:
        blocks = (*shape[:2], shape[2] // BLOCK)
        return Parts(
            self._take(f"{name}_blocks", (*blocks, BLOCK // 2), torch.float4_e2m1fn_x2).flatten(2),
            self._take(f"{name}_scales", blocks, torch.float8_e8m0fnu),
            self._take(f"{name}_bias", shape[:2]) if biased else None,
        )

    def _take(self, key: str, shape: tuple[int, ...], byte_dtype: torch.dtype | None = None) -> Tensor:
        key = self.stored_keys.get(key, key)
        if key not in self.tensors:
            raise ValueError(f"the tensor {key} is missing")
        tensor = self.tensors.pop(key)
        fits = tensor.dtype in (torch.uint8, byte_dtype) if byte_dtype else tensor.is_floating_point()
        if not fits or tensor.shape != shape:
            kind = "MXFP4 bytes" if byte_dtype else "floats"
            raise ValueError(f"{key} is {describe(tensor)}; this model needs {kind} of shape {list(shape)}")
        return tensor.view(torch.uint8) if byte_dtype else tensor


def projection_names(name: str, experts: int, naming: Sequence[str]) -> list[str]:
    return [f"{name}.{expert}.{projection}" for expert in range(experts) for projection in naming]


def _join(matrices: list[Parts], experts: int) -> Parts:
    data, scales, biases = zip(*matrices, strict=True)
    joined = Parts(torch.cat(data), torch.cat(scales), None if biases[0] is None else torch.cat(biases))
    return joined.each(lambda rows: rows.unflatten(0, (experts, -1)))


def stored_tensors(
    format: str, name: str, layer: MXFP4Linear | MXFP4Experts, naming: Sequence[str]
) -> Iterator[tuple[str, Tensor]]:
    """The layer's keys and tensors, on the CPU."""
    if isinstance(layer, MXFP4Linear):
        yield from _named(format, name, _on_cpu(layer.weight, layer.bias))
        return
    gate_up, down = _on_cpu(layer.gate_up, layer.gate_up_bias), _on_cpu(layer.down, layer.down_bias)
    if naming == FUSED:
        banks = [gate_up.each(interleave), down]
    else:
        banks = [
            gate_up.each(lambda part: part.chunk(2, 1)[0]),
            gate_up.each(lambda part: part.chunk(2, 1)[1]),
            down,
        ]
    for projection, bank in zip(naming, banks, strict=True):
        if format == "gpt-oss":
            yield from _named(
                format, f"{name}.{projection}", bank._replace(data=bank.data.unflatten(2, (-1, 16)))
            )
            continue
        for expert in range(len(bank.data)):
            yield from _named(format, f"{name}.{expert}.{projection}", bank.each(itemgetter(expert)))


def _on_cpu(weight: MXFP4Tensor, bias: Tensor | None) -> Parts:
    return Parts(*weight.to_packed(), bias).each(lambda part: part.detach().cpu())


def _named(format: str, name: str, parts: Parts) -> Iterator[tuple[str, Tensor]]:
    suffixes = (
        ("_blocks", "_scales", "_bias")
        if format == "gpt-oss"
        else (f".{CODES_KEY[format]}", ".weight_scale", ".bias")
    )
    # safetensors refuses tensors that share memory.
    return (
        (name + suffix, part.clone())
        for suffix, part in zip(suffixes, parts, strict=True)
        if part is not None
    )
