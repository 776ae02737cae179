"""What the linear and the experts' method share: a weight's way from the checkpoint to its kernels."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed import get_world_group
from vllm.model_executor.model_loader.reload.direct import direct_reload_enabled
from vllm.model_executor.utils import replace_parameter, set_weight_attrs

import fp4gemm
from fp4gemm.format.rounding import BLOCK, NAN_SCALE, Rounding
from fp4gemm.format.tensor import MXFP4Tensor, WeightSpec
from fp4gemm.integrations.vllm import VARIABLE, logger
from fp4gemm.nn.calibration.smoothed import SMOOTHED_KEY, WHY_NO_ADAPTERS


class Settings(NamedTuple):
    """How a checkpoint stores one layer, and how it is to run."""

    codes_key: str
    precision: str
    rounding: Rounding
    rotation: int | None
    has_input_scales: bool
    # They may come as float8_e8m0fnu or wider, and not as bytes.
    has_float_scales: bool = False


class Startup:
    """What one process has done for one model's layers."""

    def __init__(self) -> None:
        self.unreported: dict[str, Settings] = {}
        self.warmed: set[Hashable] = set()

    def report(self) -> None:
        """One line, in which the layers that differ only by a number are counted."""
        kinds = defaultdict[str, Counter[str]](Counter)
        for name, settings in self.unreported.items():
            pattern = ".".join("*" if part.isdigit() else part for part in name.split("."))
            kinds[settings.precision + ", rotated" * bool(settings.rotation)][pattern] += 1
        listed = "; ".join(
            f"in {kind}: " + ", ".join(f"{count} x {pattern}" for pattern, count in patterns.items())
            for kind, patterns in kinds.items()
        )
        if listed:
            logger.info("fp4gemm runs %d MXFP4 layers, %s", len(self.unreported), listed)
        self.unreported.clear()


def refusal(name: str, cause: str) -> ValueError:
    return ValueError(f"fp4gemm cannot run {name}: {cause}. With {VARIABLE} unset, vLLM uses its own kernels")


class Method:
    """One layer's quantisation method. Its parameters keep the checkpoint's names, for vLLM's loaders."""

    def __init__(self, name: str, settings: Settings, startup: Startup) -> None:
        self.name, self.settings, self.startup = name, settings, startup
        self.specs: dict[str, WeightSpec] = {}
        config = get_current_vllm_config()
        self.dtype, self.max_tokens = (
            config.model_config.dtype,
            config.scheduler_config.max_num_batched_tokens,
        )
        # The keywords of `linear` and `moe`.
        self.options: dict[str, Any] = {
            "precision": settings.precision,
            "rounding": settings.rounding,
            "batch_invariant": bool(envs.VLLM_BATCH_INVARIANT),
        }
        self.reloads_directly = direct_reload_enabled()
        if self.dtype not in (torch.bfloat16, torch.float16):
            raise refusal(name, f"the model's dtype is {self.dtype}; pass --dtype bfloat16 or float16")
        if config.lora_config and getattr(config.model_config.hf_config, SMOOTHED_KEY, False):
            raise ValueError(f"fp4gemm cannot serve with --enable-lora: {WHY_NO_ADAPTERS}")
        startup.unreported[name] = settings

    def keys(self, bank: str) -> tuple[str, str]:
        return bank + self.settings.codes_key, bank + "weight_scale"

    def create_bank(self, layer: Any, bank: str, shape: tuple[int, ...], **attributes: Any) -> Tensor:
        """Registers a [..., N, K] weight's codes and scales. The scales, returned, are NaN until loaded."""
        *rows, k = shape
        codes = torch.zeros(*rows, k // 2, dtype=torch.uint8)
        scales = torch.full((*rows, k // BLOCK), NAN_SCALE, dtype=torch.uint8)
        for key, tensor in zip(self.keys(bank), (codes, scales), strict=True):
            add_parameter(layer, key, tensor, **attributes)
        if self.settings.has_input_scales:  # a8w4 finds its scales as it runs
            add_parameter(layer, bank + "input_scale", torch.empty(0), weight_loader=_discard)
        return scales

    def prepare_bank(self, layer: Any, bank: str, reorder: Callable[[Tensor], Tensor] | None = None) -> None:
        """Replaces the loaded bytes by prepared ones. vLLM calls for this again after each reload."""
        keys = self.keys(bank)
        codes, scales = (getattr(layer, key).data for key in keys)
        if scales.max() == NAN_SCALE:
            raise ValueError(
                f"{self.name}.{keys[1]} holds NaN scales. Either the checkpoint has them, "
                "or it lacks part of this layer, or it names that part in a way that vLLM does not load"
            )
        if reorder:
            codes, scales = reorder(codes), reorder(scales)
        weight = MXFP4Tensor.from_packed(codes, scales, rotation=self.settings.rotation).prepare()
        if weight.layout == "aiter" and len(weight.shape) == 3:
            # vLLM moves an expert as an equal share of each parameter, so no padding may follow the last.
            weight = replace(weight, scales=weight.scales[: weight.shape[0] * weight.shape[1]])
        self.specs[bank] = weight.spec
        for key, buffer in zip(keys, (weight.data, weight.scales), strict=True):
            # A direct reload needs the loaded storage kept, though a layout may use little of it.
            if self.reloads_directly:
                replace_parameter(layer, key, buffer)
            else:
                getattr(layer, key).data = buffer

    def weight(self, layer: Any, bank: str) -> MXFP4Tensor:
        codes_key, scales_key = self.keys(bank)
        return MXFP4Tensor.from_buffers(
            getattr(layer, codes_key), getattr(layer, scales_key), self.specs[bank]
        )

    def warm_up(self, example: Callable[[], object], *options: Hashable, max_tokens: int) -> None:
        """Layer by layer, since only now is an offloaded one on its device. Layers alike are warmed once."""
        self.startup.report()
        kind = self.settings, *self.specs.values(), *options
        if kind not in self.startup.warmed:
            self.startup.warmed.add(kind)
            fp4gemm.warm_up(example, max_tokens=max_tokens, progress=get_world_group().is_first_rank)


def add_parameter(layer: Any, key: str, tensor: Tensor, **attributes: Any) -> None:
    parameter = torch.nn.Parameter(tensor, requires_grad=False)
    set_weight_attrs(parameter, attributes)
    layer.register_parameter(key, parameter)


def _discard(*args: Any, **kwargs: Any) -> bool:
    return True
