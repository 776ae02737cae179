"""What a block's layers are given as it runs, and their weights rounded to suit."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fp4gemm.format.rounding import BLOCK, Rounding
from fp4gemm.format.tensor import MXFP4Tensor, quantize
from fp4gemm.nn.calibration.gptq import gptq
from fp4gemm.nn.float_layers import weights_of
from fp4gemm.nn.fused_experts import (
    activation_of,
    bank_names,
    deinterleave,
    is_fused_experts,
    is_interleaved,
    weighs_input,
)
from fp4gemm.reference import apply_activation

UNREACHED, NOT_FINITE = "no token reached it", "its inputs or weights are not finite"
# Experts are rounded together, as many as have Hessians and weights of this many values between them,
# or this share of a larger bank's. A batch's time is that of its launches.
_VALUES_AT_ONCE, _SHARE_AT_ONCE = 1 << 28, 8


@dataclass(eq=False)
class _Hessian:
    total: Tensor
    tokens: int = 0


class Observer:
    """Linear layers keep one Hessian for each distinct input: q, k and v share theirs, and their launches.

    Experts keep their tokens, as a Hessian for each could be larger than the GPU.
    """

    def __init__(self, rounding: Rounding, rotation: int | None, uncalibrated: dict[str, str]) -> None:
        self.rounding, self.rotation, self.uncalibrated = rounding, rotation, uncalibrated
        self._hessians: dict[str, _Hessian] = {}
        self._routed: dict[str, list[tuple[Tensor, Tensor]]] = {}
        self._last: tuple[Tensor, _Hessian] | None = None

    def see(self, name: str, layer: nn.Module, inputs: list[Any], real: Tensor | None) -> None:
        """`real` marks the batch's tokens among its padding."""
        given = inputs[0]
        x = given.reshape(-1, weights_of(layer)[0].shape[-1])
        real = None if real is None else real.to(x.device)
        if weighs_input(layer):
            experts = len(weights_of(layer)[0])
            ids = torch.arange(experts, device=x.device).repeat_interleave(len(x) // experts)[:, None]
            sent = x.any(1) if real is None else x.any(1) & real.repeat(experts)
            self._routed.setdefault(name, []).append((x[sent], ids[sent]))
            return
        rows = real if real is not None and len(real) == len(x) else slice(None)
        if is_fused_experts(layer):
            ids = inputs[1].reshape(len(x), -1)
            self._routed.setdefault(name, []).append((x[rows].clone(), ids[rows].clone()))
            return
        repeated = self._last[1] if self._last is not None and self._last[0] is given else None
        if name not in self._hessians:
            self._hessians[name] = repeated or _Hessian(x.new_zeros(2 * x.shape[1:], dtype=torch.float32))
        if (hessian := self._hessians[name]) is not repeated:
            x = self._weighed(x[rows].float())
            hessian.total.addmm_(x.T, x)
            hessian.tokens += len(x)
        self._last = given, hessian

    def _weighed(self, x: Tensor) -> Tensor:
        """With no rotation, rows are cut to their median length, or a few massive ones rule the Hessian.

        On SmolLM2-135M that lowers the KL divergence by 15%. With a rotation it would raise it by 10%.
        """
        if self.rotation:
            return x
        lengths = x.norm(dim=1, keepdim=True)
        ratios = lengths.where(lengths > 0, torch.nan).nanmedian() / lengths
        return x * ratios.where((ratios < 1) & lengths.isfinite(), 1.0)

    def divide_inputs(self, names: list[str], scales: Tensor) -> None:
        """As if each channel of these layers' inputs had been divided by its scale."""
        for hessian in {self._hessians[name] for name in names if name in self._hessians}:
            hessian.total.div_(scales).div_(scales[:, None])
        for name in self._routed.keys() & names:
            self._routed[name] = [((x / scales).to(x.dtype), ids) for x, ids in self._routed[name]]

    def rounded(self, model: nn.Module, names: list[str]) -> Iterator[tuple[str, list[MXFP4Tensor]]]:
        """Each layer's weights in MXFP4. A Hessian is freed once it is used."""
        self._last = None
        ready: dict[str, list[MXFP4Tensor]] = {}
        for name in names:
            if name in self._routed:
                ready[name] = self._round_experts(name, model.get_submodule(name))
            elif name in self._hessians:
                ready |= self._round_sharers(model, self._hessians[name])
            elif name not in ready:
                self.uncalibrated[name] = UNREACHED
                ready[name] = [self._nearest(each) for each in weights_of(model.get_submodule(name))]
            yield name, ready.pop(name)

    def _nearest(self, weight: Tensor) -> MXFP4Tensor:
        return quantize(weight, rounding=self.rounding, rotation=self.rotation)

    def _round_sharers(self, model: nn.Module, hessian: _Hessian) -> dict[str, list[MXFP4Tensor]]:
        names = [name for name, each in self._hessians.items() if each is hessian]
        self._hessians = {name: each for name, each in self._hessians.items() if each is not hessian}
        weights = [weights_of(model.get_submodule(name))[0] for name in names]
        data, scales = self._round([names], torch.cat(weights)[None], hessian.total[None], [hessian.tokens])
        sizes = [len(weight) for weight in weights]
        parts = zip(names, data[0].split(sizes), scales[0].split(sizes), strict=True)
        return {name: [self._tensor(data, scales).clone()] for name, data, scales in parts}

    @torch.no_grad()
    def _round_experts(self, name: str, layer: Any) -> list[MXFP4Tensor]:
        x, ids = map(torch.cat, zip(*self._routed.pop(name), strict=True))
        banks, activation = weights_of(layer), activation_of(layer)
        bias = getattr(layer, f"{bank_names(layer)[0]}_bias", None)
        assert activation is not None

        def inputs_of(bank: Tensor, expert: int) -> Tensor:
            tokens = x[(ids == expert).any(1)].float()
            if bank is banks[0]:
                return tokens
            gate_up = tokens @ banks[0][expert].float().T + (0 if bias is None else bias[expert])
            return apply_activation(deinterleave(gate_up) if is_interleaved(layer) else gate_up, activation)

        packed = []
        for bank in banks:
            (count, n, k), parts = bank.shape, []
            step = max(1, max(_VALUES_AT_ONCE, bank.numel() // _SHARE_AT_ONCE) // (k * (k + n)))
            for start in range(0, count, step):
                experts = range(start, min(start + step, count))
                hessians, tokens = bank.new_empty(len(experts), k, k, dtype=torch.float32), []
                for hessian, expert in zip(hessians, experts, strict=True):
                    seen = self._weighed(inputs_of(bank, expert))
                    torch.mm(seen.T, seen, out=hessian)
                    tokens.append(len(seen))
                labels = [[f"{name}.{expert}"] for expert in experts]
                parts.append(self._round(labels, bank[start : start + step], hessians, tokens))
            packed.append(self._tensor(*map(torch.cat, zip(*parts, strict=True))))
        return packed

    def _round(
        self, labels: list[list[str]], weights: Tensor, hessians: Tensor, tokens: list[int]
    ) -> tuple[Tensor, Tensor]:
        """GPTQ, but to nearest for any of the matrices that it has nothing to go on for."""
        # With room for the rotation's sums.
        sizes = hessians.diagonal(dim1=1, dim2=2).sum(1) * BLOCK**2
        finite = (sizes.isfinite() & weights.isfinite().all((1, 2))).tolist()
        unusable = [index for index, count in enumerate(tokens) if not (count and finite[index])]
        hessians[unusable] = 0
        counts = hessians.new_tensor(tokens)
        data, scales = gptq(
            weights.nan_to_num(0, 0, 0), hessians, counts, self.rounding, self.rotation
        ).to_packed()
        for index in unusable:
            self.uncalibrated |= dict.fromkeys(labels[index], NOT_FINITE if tokens[index] else UNREACHED)
            data[index], scales[index] = self._nearest(weights[index]).to_packed()
        return data, scales

    def _tensor(self, data: Tensor, scales: Tensor) -> MXFP4Tensor:
        return MXFP4Tensor.from_packed(data, scales, rotation=self.rotation)
