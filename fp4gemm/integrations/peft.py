"""PEFT's LoRA on an `MXFP4Linear`. Its own layer does everything but merge, which must quantise again."""

import copy
import warnings
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import check_adapters_to_merge, check_target_module_exists

from fp4gemm.format.tensor import MXFP4Tensor, quantize
from fp4gemm.nn.modules import MXFP4Experts, MXFP4Linear

# What float models call their experts' weights, fused or one to a module.
_PROJECTIONS = ("gate_up_proj", "gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")


def adapt(wrapper: torch.nn.Module, child: torch.nn.Module) -> None:
    """Called when a module of PEFT's takes a child."""
    if type(wrapper) is lora.Linear and isinstance(child, MXFP4Linear):
        wrapper.__class__ = MXFP4LoraLinear
    elif type(wrapper) is lora.LoraModel and _experts_in(child):
        wrapper.__class__ = MXFP4LoraModel


def _experts_in(model: torch.nn.Module) -> list[str]:
    return [name for name, module in model.named_modules() if isinstance(module, MXFP4Experts)]


class MXFP4LoraModel(lora.LoraModel):
    """PEFT finds no parameter in MXFP4 experts, and would pass over them in silence."""

    def inject_adapter(self, model: torch.nn.Module, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        config = self.peft_config[adapter_name]
        if missed := [name for name in _experts_in(model) if _targets_experts(config, name)]:
            warnings.warn(
                f"the adapter {adapter_name!r} targets routed experts, such as {missed[0]}, and "
                "MXFP4 experts take no adapter: it will change nothing in them. To adapt them, leave them in "
                "floats with fp4gemm's exclude=",
                stacklevel=1,
            )
        super().inject_adapter(model, adapter_name, *args, **kwargs)


def _targets_experts(config: Any, experts: str) -> bool:
    keys = [f"{owner}.{name}" for owner in (experts, f"{experts}.0") for name in _PROJECTIONS]
    if any(f".{key}".endswith(f".{target}") for key in keys for target in config.target_parameters or ()):
        return True
    if config.target_modules == "all-linear":
        config = copy.copy(config)
        config.target_modules = set(_PROJECTIONS)
    return bool(config.target_modules) and any(check_target_module_exists(config, key) for key in keys)


class MXFP4LoraLinear(lora.Linear):
    def update_layer(self, adapter_name: str, r: int, lora_alpha: int, config: Any, **options: Any) -> None:
        changes_weight = (
            str(config.init_lora_weights).lower().startswith(("pissa", "olora", "corda", "loftq", "lora_ga"))
        )
        if config.use_dora or changes_weight:
            option = "use_dora=True" if config.use_dora else f"init_lora_weights={config.init_lora_weights!r}"
            raise ValueError(f"{option} needs a float weight, and this layer's is MXFP4; use plain LoRA")
        super().update_layer(adapter_name, r, lora_alpha, config, **options)

    @torch.no_grad()
    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        names = [name for name in check_adapters_to_merge(self, adapter_names) if name in self.lora_A]
        if not names:
            return
        layer: Any = self.get_base_layer()
        values, bias = layer.weight.dequantize(), None if layer.bias is None else layer.bias.clone()
        for name in names:
            if name in self.lora_variant:
                raise ValueError(
                    f"the adapter {name!r} is a variant of LoRA that cannot be merged into MXFP4"
                )
            down: Any = self.lora_A[name]
            up: Any = self.lora_B[name]
            scaling = self.scaling[name]
            values.addmm_(up.weight.float(), down.weight.float(), alpha=scaling)
            if up.bias is not None:
                if bias is None:
                    raise ValueError(
                        f"the adapter {name!r} has a bias, and its layer has none to merge it into"
                    )
                bias += up.bias * scaling
        if safe_merge and not values.isfinite().all():
            raise ValueError(f"merging {', '.join(names)} gives weights that are not finite")
        warnings.warn(
            "merging LoRA into MXFP4 layers requantises their weights, which rounds away any change that is "
            "small beside MXFP4's steps. Leave the adapter unmerged to keep its results exactly",
            stacklevel=1,
        )
        # Subtracting the change again would not undo the rounding.
        if not self.merged:
            self._unmerged: tuple[Any, Any] = (
                layer.held("weight"),
                None if layer.bias is None else layer.bias.clone(),
            )
        self._set(quantize(values, rounding=layer.rounding, rotation=layer.rotation), bias)
        self.merged_adapters += names

    @torch.no_grad()
    def unmerge(self) -> None:
        if not self.merged:
            super().unmerge()
            return
        self._set(*self._unmerged)
        del self._unmerged
        self.merged_adapters.clear()

    def _set(self, weight: MXFP4Tensor, bias: torch.Tensor | None) -> None:
        layer: Any = self.get_base_layer()
        layer.weight = weight.to(layer.weight.device)
        if bias is not None:
            layer.bias.copy_(bias)
